"""Before training, checks the fast path against the reference ops."""

import dataclasses
from typing import NoReturn, cast

import torch
from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.engine.engine import Engine, steps_in
from cdt_fast.engine.parity import Call, Recorder, differences, distinct, relative_error
from cdt_fast.engine.runtime import Runtime
from cdt_fast.errors import InputError, TrainingError
from cdt_fast.method.learner import Learner
from cdt_fast.method.losses import FUSED
from cdt_fast.method.networks import Architecture
from cdt_fast.method.variants import VARIANTS
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.interface import Batch, Ops
from cdt_fast.ops.reference import ReferenceOps

# Relative errors. Only these ops have products that the precision rounds; the rest err by 1e-6.
ROUNDED_OPS = ("trunk", "embed", "attention", "mlp", "perceptron")
# About three times what a paper-size trunk errs by.
TOLERANCE = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 3e-2}


def tolerance(size: Architecture, precision: str, op: str = "trunk") -> float:
    depth = max(size.layers / 3, 1) if op == "trunk" else 1
    narrowness = 100 if size.width < 8 else 1  # a LayerNorm of so few numbers magnifies rounding
    return TOLERANCE[precision if op in ROUNDED_OPS else "fp32"] * depth * narrowness


def self_check(engine: Engine) -> None:
    """Raises TrainingError on a mismatch. The engine must be untrained, and is left so."""
    start = engine.snapshot()
    engine.step(replay=False)
    _check_batch(engine, step=0)
    _check_ops_and_losses(engine)
    engine.restore(start)
    # The second replay shows a graph that froze its windows, masks or rates.
    if difference := _replays_differ(engine, steps=2):
        fail("the CUDA graph", difference)


def check_variant_replays(engine: Engine) -> None:
    """A user's step may keep state in Python in any way at all, so this goes by the results."""
    is_built_in = engine.learner.variant.name in VARIANTS
    if engine.runtime.replays and not is_built_in and (found := _replays_differ(engine, steps=8)):
        raise InputError(
            f"variant {engine.learner.variant}: {found}. A step is recorded once and replayed, so "
            "it must change its state in place, as with copy_ or lerp_, and count by "
            "learner.steps_done. --backend reference replays nothing."
        )


def _replays_differ(engine: Engine, steps: int) -> str | None:
    """How they differ from direct steps, if they do. The engine is left as it was."""
    start, ends = engine.snapshot(), []
    for replay in (True, False):
        for _ in range(steps):
            engine.step(replay)
        _check_batch(engine, steps_in(start) + steps - 1)
        ends.append(engine.snapshot())
        engine.restore(start)
    for part in sorted({name.partition(".")[0] for name in start} - {"buffers"}):
        error = relative_error(_joined(ends[0], part), _joined(ends[1], part))
        if error > TOLERANCE["fp32"]:
            return f"its state ({part}) is off by {error:.1e} after a replay, against direct steps"
    return None


def _joined(state: dict[str, Tensor], prefix: str) -> Tensor:
    return torch.cat([x.flatten() for name, x in state.items() if name.partition(".")[0] == prefix])


def _check_batch(engine: Engine, step: int) -> None:
    settings = engine.learner.settings
    expected = empty_batch(engine.scaling.spec, settings)
    HostSampler(engine.data, engine.scaling, expected).fill(settings.seed, step)
    for name, got, wanted in zip(Batch._fields, engine.feed.batch, expected, strict=True):
        if not torch.equal(got.cpu(), wanted):
            fail("the sampler", f"{name} differ from the C++ sampler's")


def shake(learner: Learner) -> None:
    """Fresh weights have zero biases, unit gains and flat attention, which hide mistakes."""
    generator, deviation = torch.Generator().manual_seed(1), max(learner.size.width, 25) ** -0.5
    for _, weight in sorted(learner.weights().items()):
        weight += deviation * torch.randn(weight.shape, generator=generator).to(weight.device)


def _one_step(engine: Engine, ops: Ops) -> Learner:
    # At the start of a warm-up, even a wrong update would be too small to see.
    settings = dataclasses.replace(engine.learner.settings, warmup_steps=0, learning_rate=0.01)
    learner = Learner(engine.learner.size, settings, ops, engine.runtime.device)
    shake(learner)
    learner.step(engine.feed.batch)
    return learner


def _check_calls(calls: list[Call], size: Architecture, runtime: Runtime) -> None:
    assert isinstance(runtime.ops, FusedOps)
    for call in distinct(calls):
        for result, error in differences(call, runtime.ops).items():
            if error > tolerance(size, runtime.precision, call.op):
                detail = f"its {result} is off by {error:.1e} from the reference"
                if call.op in FUSED:
                    detail += ". If you changed that function in losses.py, take its @fused off"
                fail(f"op {call.op}", detail)


def _check_ops_and_losses(engine: Engine) -> None:
    """Gradients are compared op by op, where rounding cannot flip a hinge."""
    size, precision, recorder = (
        engine.learner.size,
        engine.runtime.precision,
        Recorder(engine.runtime.ops),
    )
    fast = _one_step(engine, cast(Ops, recorder))
    _check_calls(recorder.calls, size, engine.runtime)
    error = relative_error(fast.totals, _one_step(engine, ReferenceOps()).totals)
    # A small batch's losses are those of a few numbers, whose errors do not average out.
    if error > 3 * tolerance(size, precision):
        fail("the whole step", f"its losses are off by {error:.1e} from the reference")


def check_fit(precision: str, place: str, got: Tensor, expected: Tensor) -> None:
    """For a variant's preparation. Looser than an op's, since rounding flips a few ReLUs."""
    if (error := relative_error(got, expected)) > 10 * TOLERANCE[precision]:
        fail(place, f"its gradients are off by {error:.1e} from the reference")


def check_equations(runtime: Runtime) -> None:
    """A function in `method/losses.py` may have been changed, while its kernel stayed.

    In bf16 the trunk is checked too, since each kind of processor gets products of its own.
    """
    if not runtime.taped:  # on a GPU `self_check` sees to it, at the run's own size
        return
    ops, width = ({*FUSED, "trunk"}, 72) if runtime.precision == "bf16" else ({*FUSED}, 8)
    size = Architecture(3, 5, context=4, width=width, layers=1, heads=1, time_steps=4, choices=(3,))
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 4), (4, 4, 3), (4, 4, 5), (4, 4)
    fields = [torch.randn(x, generator=generator, dtype=torch.float32) for x in shapes]
    counts = torch.arange(4, dtype=torch.int32)
    recorder = Recorder(runtime.ops)
    learner = Learner(size, Settings(steps=1), cast(Ops, recorder), runtime.device)
    shake(learner)
    learner.step(Batch._make([*fields, counts, counts + 1]))
    _check_calls([x for x in recorder.calls if x.op in ops], size, runtime)


def fail(place: str, detail: str) -> NoReturn:
    raise TrainingError(
        f"the self-check failed in {place}: {detail}. Nothing was trained. "
        "On this machine, use --precision fp32, or else --backend reference."
    )
