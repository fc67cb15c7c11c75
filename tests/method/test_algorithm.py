import math

import pytest
import torch

from cdt_fast.config import Settings
from cdt_fast.engine.parity import relative_error
from cdt_fast.engine.selfcheck import shake
from cdt_fast.method.learner import Learner
from cdt_fast.ops import reference
from tests.helpers import (
    BACKENDS,
    FAST_BACKENDS,
    ORACLE_VARIANTS,
    architecture,
    assert_same_tensors,
    backend_flags,
    episodes,
    random_batch,
    runtime_for,
    shape_for,
    tiny_trainer,
    with_choices,
    write_hdf5,
)
from tests.method.oracle_bridge import oracle_like, oracle_weights, oracle_windows

# Large enough that ten steps show a mistake in the schedule, the decay or α.
BRISK = {
    "steps": 10,
    "warmup_steps": 3,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "alpha_learning_rate": 0.05,
    "alpha_min": 0.3,
}


def small_learner(runtime, **changes):
    width = 16 if runtime.kernels == "layers" else 12
    settings = Settings(**{"batch_size": 4, "context": 5, "width": width, "layers": 2, **changes})
    learner = Learner(architecture(settings), settings, runtime.ops, runtime.device)
    shake(learner)
    return learner, random_batch(learner.size, settings.batch_size, device=runtime.device)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", [*ORACLE_VARIANTS, "cdt with choices"])
def test_ten_steps_match_the_oracle(variant, backend, logs, monkeypatch):
    """`Engine.step` runs `device_step`: directly on a CPU, as the captured graph on a GPU."""
    flags = backend_flags(backend, monkeypatch) | shape_for(backend)
    if flags["backend"] == "triton" and variant != "cdt":
        flags["layers"] = 1  # the interpreter is slow, and cdt has all of the others' passes
    variant, _, has_choices = variant.partition(" ")
    trainer = tiny_trainer(
        with_choices() if has_choices else logs, variant=variant, **BRISK, **flags
    )
    learner = trainer.engine.learner
    assert learner.size.choices == ((3, 2) if has_choices else ())
    shake(learner)
    start, oracle = trainer.engine.snapshot(), oracle_like(learner)
    for _ in range(10):
        trainer.step()
        expected = oracle.step(oracle_windows(trainer.engine.feed.batch))
        assert trainer.metrics() == pytest.approx(expected, rel=1e-4, abs=1e-6)

    for role in learner.optimizers:
        before, after = (oracle_weights(w, role, learner.size) for w in (start, learner.weights()))
        for name, expected in oracle.networks[role].state_dict().items():
            assert relative_error(after[name] - before[name], expected - before[name]) < 2e-3, name


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_with_dropout_a_fast_back_end_matches_the_reference(backend, logs, monkeypatch):
    options = BRISK | {"dropout": 0.2, "seed": 2**32 - 1, "width": 14} | shape_for(backend)
    fast = tiny_trainer(logs, **options, **backend_flags(backend, monkeypatch))
    plain = tiny_trainer(logs, **options, backend="reference")
    for trainer in (fast, plain):
        shake(trainer.engine.learner)
    start = plain.engine.snapshot()
    for _ in range(10):
        fast.step()
        plain.step()
        assert fast.metrics() == pytest.approx(plain.metrics(), rel=1e-4, abs=1e-6)
    got = fast.engine.learner.weights()
    for name, expected in plain.engine.learner.weights().items():
        assert relative_error(got[name].cpu() - start[name], expected - start[name]) < 2e-3, name


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_does_not_depend_on_padding(backend, monkeypatch):
    runtime, states = runtime_for(backend, monkeypatch), []
    for filler in (0.0, 37.0):
        learner, batch = small_learner(runtime)
        padding = torch.arange(5, device=runtime.device) >= batch.lengths[:, None]
        assert padding.any()
        for field in batch[:4]:
            field[padding] = filler
        learner.step(batch)
        states.append(learner.state())
    assert_same_tensors(*states)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prediction_sees_its_own_state_and_nothing_later(backend, monkeypatch):
    learner, batch = small_learner(runtime_for(backend, monkeypatch), dropout=0.0)

    def outputs():
        return [learner[role](batch).detach() for role in ("policy", "reward")]

    policy, reward = outputs()
    batch.actions[:, 2:] += 1
    batch.observations[:, 3:] += 1
    batch.returns_to_go[:, 3:] += 1
    new_policy, new_reward = outputs()
    assert torch.equal(new_policy[:, :3], policy[:, :3])
    assert torch.equal(new_reward[:, :2], reward[:, :2])
    assert not torch.allclose(new_reward[:, 2], reward[:, 2])

    batch.returns_to_go.add_(1)
    assert torch.equal(outputs()[1], new_reward)  # a return-to-go would give the reward away
    assert not torch.allclose(outputs()[0][:, 0], new_policy[:, 0])


@pytest.mark.parametrize("backend", ["reference", *FAST_BACKENDS[1:3]])
@pytest.mark.parametrize(
    ("threshold", "floor", "expected"),
    [(100.0, 0.3, 0.3), (100.0, 0.0, math.exp(-3)), (0.0, 0.3, 5.0)],
)
def test_alpha_stays_within_its_bounds(threshold, floor, expected, backend, monkeypatch):
    learner, batch = small_learner(
        runtime_for(backend, monkeypatch),
        layers=1,
        action_error_threshold=threshold,
        alpha_min=floor,
        alpha_max=5.0,
        alpha_learning_rate=1.0,
    )
    for _ in range(3):
        learner.step(batch)
    assert learner.take_metrics()["alpha"] == pytest.approx(expected, rel=1e-3)


def test_each_pass_and_step_has_its_own_dropout_masks(monkeypatch):
    masks, draw = [], reference.keep_mask
    monkeypatch.setattr(reference, "keep_mask", lambda *a: masks.append(draw(*a)) or masks[-1])
    learner, batch = small_learner(runtime_for("reference", monkeypatch), dropout=0.5)
    learner.step(batch)
    learner.step(batch)
    assert len(masks) == 2 * 3 * (1 + 3 * 2)  # steps × passes × sites
    halves = [half for mask in masks for half in mask.chunk(2)]  # logged and generated differ too
    assert len({tuple(half.flatten()[:64].tolist()) for half in halves}) == len(halves)


def test_the_reward_model_learns_the_reward(tmp_path):
    """A good return does not show this: a constant estimate often acts as well."""
    logs = write_hdf5(tmp_path / "logs.hdf5", episodes([50] * 20))
    trainer = tiny_trainer(logs, steps=400, batch_size=32, width=32, learning_rate=3e-3)
    for step in range(400):
        trainer.step()
        if step == 380:
            trainer.metrics()
    assert trainer.metrics()["reward_loss"] < 0.05  # predicting the mean gives 1
