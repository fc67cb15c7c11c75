"""The function that a CUDA graph captures must be fit for capture. No GPU is needed to see that."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from cdt_fast import CDT
from cdt_fast.config import Settings
from cdt_fast.data.sampler import empty_batch
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.runtime import GPU_SHARDS, Runtime
from cdt_fast.method.cdt_v.least_squares import LeastSquares
from cdt_fast.method.preparation import Compute
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.whole import LayerOps
from tests.helpers import TRITON_DEVICE, VARIANTS, architecture, assert_same_tensors, tiny_trainer

pytestmark = pytest.mark.triton


class Launches(TorchDispatchMode):
    """Logs all that would reach a GPU, with each Python number that it is given."""

    def __init__(self):
        super().__init__()
        self.log = []

    def note(self, name, args):
        layout = lambda x: (x.shape, x.stride()) if isinstance(x, torch.Tensor) else x  # noqa: E731
        self.log.append((name, tree_map(layout, args)))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op is not torch.ops.aten.empty.memory_format:
            self.note(str(op), (args, kwargs))
        return op(*args, **(kwargs or {}))


@pytest.fixture
def traced_steps(logs, monkeypatch):
    """Runs `device_step` on meta tensors, which have no values: any read by the host raises."""
    from cdt_fast.ops.triton import TritonKernels

    def trace(variant, steps, tamper=None, precision="tf32", ops=LayerOps):
        meta, launches, trainer = torch.device("meta"), Launches(), tiny_trainer(logs)
        settings, kernels = Settings(variant=variant), TritonKernels(meta, precision, GPU_SHARDS)
        kernels.launch = lambda kernel, *args, **options: launches.note(kernel, (args, options))

        class Feed:
            batch = empty_batch(trainer.plan.normalisation.scaling.spec, settings, meta)

            def stage(self, step):
                pass

            def draw(self, clock):
                launches.note("sample_windows", clock)

        monkeypatch.setattr("cdt_fast.engine.engine.choose_feed", lambda *_: Feed())
        runtime = Runtime(meta, "triton", precision, ops(kernels))
        size = architecture(settings, time_steps=1000)
        engine = Engine(
            trainer.plan.data, trainer.plan.normalisation.scaling, size, settings, runtime
        )
        if tamper:
            tamper(engine)
        logs_by_step = []
        for _ in range(steps):
            with launches:
                engine.step()
            logs_by_step.append(launches.log)
            launches.log = []
        return logs_by_step

    return trace


@pytest.mark.parametrize("ops", [LayerOps, FusedOps])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_reads_nothing_back_and_no_python_number_changes(variant, ops, traced_steps):
    first, second, third = traced_steps(variant, 3, ops=ops)
    assert first == second == third


@pytest.mark.parametrize("actions", [0, 6])
def test_nor_does_a_step_of_a_critics_fit(actions):
    from cdt_fast.ops.triton import TritonKernels

    meta, traces = torch.device("meta"), [Launches(), Launches()]
    kernels = TritonKernels(meta, "tf32", GPU_SHARDS)
    compute = Compute(LayerOps(kernels), meta)
    fit = LeastSquares(17, actions, 10, Settings(), torch.Generator(), compute)
    for trace in traces:
        kernels.launch = lambda kernel, *args, to=trace, **options: to.note(kernel, (args, options))
        with trace:
            fit.step()
    assert traces[0].log == traces[1].log
    assert 20 < len(traces[0].log) < 30


def test_that_trace_would_catch_a_read_by_the_host(traced_steps):
    def tamper(engine):
        engine.feed.draw = lambda clock: clock[1].item()

    with pytest.raises(RuntimeError, match="meta"):
        traced_steps("cdt", 1, tamper)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize(
    ("variant", "count"), [("cdt", 41), ("dt-cr", 30), ("dt-r", 30), ("dt", 16), ("bc", 16)]
)
def test_a_paper_size_step_is_a_few_launches_of_our_own(variant, count, precision, traced_steps):
    (log,) = traced_steps(variant, 1, precision=precision)
    assert len(log) == count
    assert [name for name, _ in log if isinstance(name, str)] == ["sample_windows"]


@pytest.mark.parametrize(
    ("variant", "most"), [("cdt", 199), ("dt-cr", 144), ("dt-r", 144), ("dt", 73)]
)
def test_by_parts_it_is_more_and_uses_cublas(variant, most, traced_steps):
    (log,) = traced_steps(variant, 1, ops=FusedOps)
    assert most - 20 < len(log) <= most
    assert {name for name, _ in log if isinstance(name, str)} <= {
        "sample_windows",
        "aten.mm.default",
        "aten.mm.out",
        "aten.addmm_.default",
    }


def test_capturing_leaves_the_state_untrained(logs, monkeypatch):
    """With CUDA's calls mocked, all calls of the step really run, and must be undone."""
    untrained = tiny_trainer(logs, backend="reference").engine
    for name in ("Stream", "current_stream", "stream", "CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", mock.Mock(), raising=False)
    monkeypatch.setattr(Runtime, "graphed", True)
    learner = untrained.learner
    with mock.patch.object(
        Engine, "device_step", autospec=True, side_effect=Engine.device_step
    ) as step:
        engine = Engine(
            untrained.data, untrained.scaling, learner.size, learner.settings, untrained.runtime
        )
    assert step.call_count == 3 + 1
    assert_same_tensors(engine.snapshot(), untrained.snapshot())


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_a_step_leaves_no_autograd_graph_behind(backend, logs):
    """One that outlived its step would hold memory, and a stale stream."""

    class Watched(CDT):
        name = "watched"

        def step(self, learner, batch):
            metrics = super().step(learner, batch)
            outputs.extend(weakref.ref(loss.terms[0].shares) for loss in metrics.values())
            return metrics

    outputs, flags = [], {"width": 16, "heads": 1, "layers": 1, "batch_size": 1}
    device = TRITON_DEVICE if backend == "triton" else "cpu"
    engine = tiny_trainer(logs, variant=Watched(), backend=backend, device=device, **flags).engine
    outputs.clear()
    gc.disable()
    try:
        engine.step(replay=False)
        assert [output() for output in outputs] == [None] * 3
    finally:
        gc.enable()
