"""The code that only a GPU can run: capture, replay, the CUDA sampler, pinned copies."""

import numpy as np
import pytest
import torch

from cdt_fast import _C, CDT, Policy, TrainConfig, Trainer
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.engine.gpu_feeds import SLOTS, ResidentFeed, StreamingFeed
from tests.helpers import VARIANTS, assert_same_tensors, episodes, tiny_trainer, write_hdf5

pytestmark = pytest.mark.gpu
NEEDS_NVCC = pytest.mark.skipif(not _C.HAS_CUDA, reason="built without nvcc")


def gpu_trainer(logs, **changes):
    return tiny_trainer(logs, device="cuda", dropout=0.1, **changes)


def after(trainer, steps, replay=True):
    with trainer.runtime.active():
        for _ in range(steps):
            trainer.engine.step(replay)
    return trainer.engine.snapshot()


@pytest.mark.parametrize("resident", [pytest.param(True, marks=NEEDS_NVCC), False])
def test_gpu_feeds_give_the_cpp_samplers_batches(resident, logs):
    trainer = tiny_trainer(logs, batch_size=70, context=60, seed=5)
    args = (
        trainer.plan.data,
        trainer.plan.normalisation.scaling,
        trainer.settings,
        torch.device("cuda", 0),
    )
    feed = ResidentFeed(*args) if resident else StreamingFeed(*args, "testing")
    clock, seen = torch.tensor([5, 0], device="cuda"), []
    torch.cuda._sleep(200_000_000)  # lets the host run ahead, as far as the ring allows
    for step in range(4 * SLOTS):
        feed.stage(step)
        feed.draw(clock)
        clock[1:].add_(1)
        seen.append([field.clone() for field in feed.batch])
    host = HostSampler(*args[:2], empty_batch(args[1].spec, trainer.settings))
    for step, batch in enumerate(seen):
        host.fill(5, step)
        assert all(torch.equal(a.cpu(), b) for a, b in zip(batch, host.batch, strict=True))


def test_capture_and_the_self_check_do_not_train(logs):
    assert_same_tensors(gpu_trainer(logs).engine.snapshot(), tiny_trainer(logs).engine.snapshot())


@pytest.mark.parametrize("variant", VARIANTS)
def test_replays_equal_direct_steps(variant, logs):
    replayed = after(gpu_trainer(logs, variant=variant, steps=20), 20)
    assert_same_tensors(
        replayed, after(gpu_trainer(logs, variant=variant, steps=20), 20, replay=False)
    )


def test_a_variant_may_keep_a_tensor_with_its_history(logs):
    class Keeping(CDT):
        name = "keeping"

        def step(self, learner, batch):
            self.kept = super().step(learner, batch)
            return self.kept

    assert_same_tensors(after(gpu_trainer(logs, variant=Keeping()), 5), after(gpu_trainer(logs), 5))


@NEEDS_NVCC
def test_streaming_and_resident_data_train_alike(logs, monkeypatch):
    resident = after(gpu_trainer(logs), 3 * SLOTS)
    monkeypatch.setattr(_C, "HAS_CUDA", False)
    streaming = gpu_trainer(logs)
    assert isinstance(streaming.engine.feed, StreamingFeed)
    assert_same_tensors(after(streaming, 3 * SLOTS), resident)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_at_the_papers_size_one_seed_gives_one_result(precision, tmp_path):
    logs = write_hdf5(tmp_path / "logs.hdf5", episodes([1000] * 5, 17, 6))
    config = TrainConfig(dataset=logs, device="cuda", precision=precision)
    assert_same_tensors(after(Trainer(config), 50), after(Trainer(config), 50))


def test_a_step_never_waits_for_the_gpu(logs):
    trainer = gpu_trainer(logs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.metrics()["action_error"] > 0


def test_the_callers_precision_is_left_alone(logs):
    before = torch.backends.cuda.matmul.fp32_precision
    gpu_trainer(logs).step()
    assert torch.backends.cuda.matmul.fp32_precision == before


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_acting_on_the_gpu_matches_the_cpu(backend, logs, tmp_path):
    gpu_trainer(logs, steps=50, out=tmp_path / "run", backend=backend).fit()
    policies = Policy.load(tmp_path / "run"), Policy.load(tmp_path / "run", "cuda", backend)
    count = 5
    for step, observations in enumerate(np.random.default_rng(0).standard_normal((12, 5, 5))):
        expected, got = (policy.act(observations[:count]) for policy in policies)
        np.testing.assert_allclose(got, expected, atol=1e-2)
        if step in (1, 7):
            for policy in policies:
                policy.keep(np.arange(count) != 1)
            count -= 1
