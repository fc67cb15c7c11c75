import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cdt_fast import _C
from cdt_fast.engine import runtime
from cdt_fast.engine.parity import relative_error
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError, TrainingError
from cdt_fast.ops.cpu import matmul, tape
from cdt_fast.ops.cpu.kernels import CpuKernels
from cdt_fast.ops.cpu.trunk import TrunkKernels
from tests.helpers import VARIANTS, assert_same_tensors, tiny_trainer

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
X86 = pytest.mark.skipif(
    sys.platform != "linux" or "avx2" not in _C.SIMD_LEVELS, reason="needs Linux and AVX2"
)
QUICK = {"batch_size": 64, "context": 10, "width": 64, "heads": 1}


def trained(logs, steps, **changes):
    trainer = tiny_trainer(logs, **changes)
    for _ in range(steps):
        trainer.step()
    return trainer


def test_one_seed_gives_identical_weights_and_another_does_not(logs):
    a, b, c = (trained(logs, 5, **QUICK, dropout=0.1, seed=s).engine.snapshot() for s in (1, 1, 2))
    assert_same_tensors(a, b)
    assert not torch.equal(a["policy.head.weight"], c["policy.head.weight"])


def test_the_callers_default_dtype_does_not_reach_the_kernels(logs):
    expected = trained(logs, 2).engine.snapshot()
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_tensors(trained(logs, 2).engine.snapshot(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@LINUX
@pytest.mark.parametrize("limit", ["affinity", "OMP_NUM_THREADS"])
def test_a_limit_on_threads_is_respected(limit):
    env = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    code = "from cdt_fast.engine.runtime import choose_runtime as c; print(c('cpu').ops.shards)"
    if limit == "affinity":
        code = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {code}"
    else:
        env[limit] = "1"
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"1\n"


@LINUX
def test_a_steady_step_touches_no_new_memory(logs):
    trainer = trained(logs, 10, **QUICK)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        trainer.step()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert faults < 480  # the pages of one MLP activation; a step has dozens of buffers


@LINUX
def test_the_kernels_and_pytorch_share_one_openmp(logs):
    trained(logs, 1)
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len({path for path in mapped if "libgomp" in path or "libomp" in path}) == 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_replaying_the_tape_equals_running_the_step(variant, logs):
    flags = {"variant": variant, "dropout": 0.1, "steps": 10}
    replayed, direct = (tiny_trainer(logs, **flags).engine for _ in "ab")
    plain = tiny_trainer(logs, **flags, backend="reference").engine
    for name, tensor in plain.learner.fitted.items():  # each back end rounds a fit in its own way
        tensor.copy_(replayed.learner.fitted[name])
    assert_same_tensors(replayed.snapshot(), plain.snapshot())
    replayed.learner.step = None  # so that it cannot be what runs
    for _ in range(5):
        replayed.step()
        direct.step(replay=False)
    assert_same_tensors(replayed.snapshot(), direct.snapshot())


def test_a_tape_reuses_a_block_only_when_no_view_of_it_is_left():
    def function():
        view = tape.empty(10, 10)[3:, 1]
        first = view.untyped_storage().data_ptr()
        tape.run(torch.Tensor.fill_, view, 1)
        other = tape.empty(100)
        assert other.data_ptr() != first
        del view
        assert tape.empty(11, 11).data_ptr() == first

    tape.Tape().record(function)


@X86
def test_this_pytorch_has_every_library():
    assert matmul.libraries() == ["onednn", "mkl", "mm"]


def test_a_library_that_pytorch_lacks_or_has_switched_off_is_not_chosen(monkeypatch):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert "onednn" not in matmul.libraries()
    monkeypatch.setattr(matmul, "_addresses", lambda name: ())
    assert runtime.choose_runtime("cpu").matmul == "mm"
    with pytest.raises(InputError, match="--matmul onednn: this PyTorch has only mm"):
        runtime.choose_runtime("cpu", matmul="onednn")


@pytest.mark.parametrize("library", matmul.libraries())
@pytest.mark.parametrize("shards", [1, 2, 5])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 2, 2), (3, 1, 4), (251, 7, 1), (1999, 33, 515)]
)
def test_each_library_does_a_linear_layers_products(library, shards, rows, inputs, outputs):
    kernels = CpuKernels("portable", library, shards)
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 3, inputs), (outputs, inputs), (rows, outputs)
    tokens, weight, d_y = (torch.randn(shape, generator=generator) for shape in shapes)
    x = tokens[:, 1]  # with gaps between its rows
    for a, b in (x, weight.T), (d_y, weight), (d_y.T, x):
        out = torch.full((len(a), b.shape[1]), torch.nan)
        assert relative_error(kernels.matmul(a, b, out), a.double() @ b.double()) < 1e-5
    expected = tokens.clone()
    expected[:, 1] += d_y @ weight
    kernels.matmul(d_y, weight, x, add=True)
    assert relative_error(tokens, expected) < 1e-5


def test_bf16_is_near_fp32_and_is_checked_as_a_run_starts(logs, monkeypatch):
    metrics = []
    for precision in ("fp32", "bf16"):
        trainer = tiny_trainer(logs, precision=precision, batch_size=32)
        shake(trainer.engine.learner)
        for _ in range(10):
            trainer.step()
        metrics.append(trainer.metrics())
    assert metrics[1] != metrics[0] and trainer.policy().runtime.precision == "fp32"
    assert metrics[1] == pytest.approx(metrics[0], rel=0.02)

    right = TrunkKernels.pack
    monkeypatch.setattr(TrunkKernels, "pack", lambda *arguments: right(*arguments).neg_())
    with pytest.raises(TrainingError, match="self-check failed in op trunk"):
        tiny_trainer(logs, precision="bf16")


@pytest.mark.parametrize(
    ("has_bf16", "flags", "precision"),
    [
        (True, {}, "bf16"),
        (True, {"preset": "auto"}, "bf16"),
        (False, {}, "fp32"),
        (True, {"preset": "paper"}, "fp32"),
        (True, {"matmul": "mm"}, "fp32"),
        (True, {"backend": "reference"}, "fp32"),
    ],
)
def test_quick_alone_takes_bf16_by_default(has_bf16, flags, precision, logs, monkeypatch):
    monkeypatch.setattr(runtime, "has_bf16", lambda: has_bf16)
    assert tiny_trainer(logs, precision="auto", **flags).runtime.precision == precision


def test_a_run_in_bf16_goes_on_where_onednn_has_none_and_says_so(logs, tmp_path):
    flags = {"steps": 2, "out": tmp_path / "run", "eval_episodes": 0}
    tiny_trainer(logs, precision="bf16", **flags).fit()
    script = f"""
from tests.helpers import tiny_trainer
print(tiny_trainer({str(logs)!r}, precision="auto").runtime.precision)
again = tiny_trainer({str(logs)!r}, steps=4, out={str(flags["out"])!r}, resume=True)
again.step()
print(again.runtime.describe(), again.metrics()["action_error"] > 0)
"""
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    said = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert re.fullmatch(r"fp32\n.*bf16.*emulated.* True\n", said)
