"""Each fast op against its plain twin: values, and the gradients of inputs and weights."""

import pytest
import torch

from cdt_fast.config import Settings
from cdt_fast.engine.parity import Recorder, differences, distinct
from cdt_fast.engine.runtime import triton_runtime
from cdt_fast.engine.selfcheck import shake, tolerance
from cdt_fast.method.learner import Learner
from cdt_fast.method.losses import FUSED, fastest, reward_loss
from cdt_fast.ops.interface import OPS, Head, Weight
from tests.helpers import (
    BACKENDS,
    FAST_BACKENDS,
    TRITON_DEVICE,
    architecture,
    random_batch,
    runtime_for,
)

# Settings, then observations, actions rows of the time table, and any choices among the actions.
SIZES = {
    "paper": ({"batch_size": 1}, 17, 6, 30),
    "odd": ({"batch_size": 5, "context": 7, "width": 39, "heads": 3}, 19, 17, 9),
    "smallest": ({"batch_size": 1, "context": 1, "width": 4, "heads": 4}, 1, 1, 1),
    "long": ({"batch_size": 2, "context": 67, "width": 10, "heads": 1}, 2, 1, 40),
    "wide": ({"batch_size": 2, "context": 2, "width": 150, "layers": 1}, 70, 33, 4),
    "many windows": ({"batch_size": 270, "context": 1, "width": 16, "layers": 1}, 3, 2, 3),
    "no dropout": ({"batch_size": 4, "context": 10, "width": 64, "dropout": 0.0}, 11, 3, 12),
    "choices": ({"batch_size": 3, "context": 7, "width": 9, "layers": 1}, 3, 27, 5, (2, 19, 1, 3)),
    "one choice": ({"batch_size": 3, "context": 3, "width": 8, "layers": 1}, 3, 2, 5, (2,)),
    "bc": ({"batch_size": 3, "context": 3, "width": 8, "variant": "bc"}, 3, 2, 5),
    "dt-r": ({"batch_size": 3, "context": 3, "width": 8, "variant": "dt-r"}, 3, 2, 5),
}
LAYER_SIZES = {
    "paper layers": ({"batch_size": 1, "layers": 3}, 17, 6, 30),
    "quick layers": ({"batch_size": 2, "context": 10, "width": 64, "dropout": 0.0}, 11, 3, 12),
    "longest": ({"batch_size": 2, "context": 21, "width": 32, "layers": 1}, 70, 33, 300),
    "shortest": ({"batch_size": 1, "context": 1, "width": 16, "layers": 1}, 1, 1, 1),
    "many sequences": ({"batch_size": 17, "context": 2, "width": 16, "layers": 1}, 3, 2, 3),
}
PARTS = {"embed", "attention", "mlp", "add_norm"}


def poison(ops, monkeypatch):
    """Outputs start as NaN, so that one left unwritten cannot pass."""
    empty = ops.kernels.empty
    monkeypatch.setattr(ops.kernels, "empty", lambda *a, **k: empty(*a, **k).fill_(torch.nan))


def check_every_op(runtime, size, monkeypatch, exact=True):
    changes, *dims = (SIZES | LAYER_SIZES)[size]
    settings = Settings(**{"layers": 2, "warmup_steps": 0, "learning_rate": 0.01, **changes})
    poison(runtime.ops, monkeypatch)
    recorder = Recorder(runtime.ops)
    with runtime.active():
        learner = Learner(architecture(settings, *dims), settings, recorder, runtime.device)
        shake(learner)
        learner.schedule.clock[1] = 7
        learner.step(random_batch(learner.size, settings.batch_size, device=runtime.device))
        for call in distinct(recorder.calls):
            errors = differences(call, runtime.ops)
            limit = 1e-4 if exact else tolerance(learner.size, runtime.precision, call.op)
            assert max(errors.values()) < limit, (call.op, errors)
    unused = {"dt-r": {"mean_reward"}, "bc": {"mean_reward", "reward_loss"}}.get(
        settings.variant, set()
    )
    unused |= PARTS if runtime.ops.runs_whole(learner.size.trunk) else {"trunk"}
    assert runtime.ops.runs_whole(learner.size.trunk) or size not in LAYER_SIZES
    assert {call.op for call in recorder.calls} == {*OPS, *FUSED} - unused


@pytest.mark.parametrize("backend", FAST_BACKENDS[1:])
@pytest.mark.parametrize("size", SIZES)
def test_every_op_matches_its_twin(size, backend, monkeypatch):
    if (size, backend) == ("many windows", "triton-parts") and not torch.cuda.is_available():
        monkeypatch.setitem(SIZES, size, (SIZES[size][0] | {"batch_size": 35}, *SIZES[size][1:]))
    check_every_op(runtime_for(backend, monkeypatch), size, monkeypatch)


@pytest.mark.triton
@pytest.mark.parametrize("size", ["paper", "long"])
@pytest.mark.slow
def test_the_larger_tiles_of_tf32_match_too(size, monkeypatch):
    """The interpreter does not round to TF32, so this checks the tiling exactly."""
    runtime = triton_runtime(torch.device(TRITON_DEVICE), "tf32", "parts")
    check_every_op(runtime, size, monkeypatch, exact=runtime.interpreted)


@pytest.mark.triton
@pytest.mark.parametrize("size", LAYER_SIZES)
def test_whole_layers_match_their_twin(size, monkeypatch):
    runtime = triton_runtime(torch.device(TRITON_DEVICE), "tf32", "layers")
    check_every_op(runtime, size, monkeypatch, exact=runtime.interpreted)


@pytest.mark.triton
@pytest.mark.parametrize("size", ["longest", "quick layers"])
@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.gpu)])
def test_whole_layers_match_in_16_bits(precision, size, monkeypatch):
    """Both run the same code, and the interpreter is right in fp16 alone."""
    runtime, types = triton_runtime(torch.device(TRITON_DEVICE), precision), set()
    launch = runtime.ops.kernels.launch

    def noting(kernel, grid, *args, **options):
        types.update([options["qkv"].dtype] if "qkv" in options else [])
        launch(kernel, grid, *args, **options)

    monkeypatch.setattr(runtime.ops.kernels, "launch", noting)
    check_every_op(runtime, size, monkeypatch, exact=False)
    assert types == {torch.float16 if precision == "fp16" else torch.bfloat16}


@pytest.mark.parametrize("backend", FAST_BACKENDS[1:3])
def test_more_shards_than_work_match_too(backend, monkeypatch):
    runtime = runtime_for(backend, monkeypatch)
    runtime.ops.shards = runtime.ops.kernels.shards = 11
    check_every_op(runtime, "dt-r", monkeypatch)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_hinge_has_no_gradient_at_a_tie(backend, monkeypatch):
    runtime = runtime_for(backend, monkeypatch)
    device = runtime.device
    batch = random_batch(architecture(Settings(context=4)), 3, device=device)
    x = torch.randn(3, 4, 8, device=device).repeat(2, 1, 1).requires_grad_()
    head = Head(Weight(torch.randn(1, 8, device=device)), Weight(torch.randn(1, device=device)))
    squared, hinge = fastest(reward_loss, runtime.ops)(x, head, batch)
    (squared + hinge).sum().backward()
    assert not hinge.any()
    assert not x.grad[3:].any()
    assert x.grad[:3].any()
