import dataclasses

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data.holdout import held_out_episodes
from cdt_fast.engine.selfcheck import shake
from cdt_fast.evaluation.validation import validate
from tests.helpers import BACKENDS, assert_same_tensors, episodes, runtime_for, tiny_trainer


def held_out(lengths, share=0.1):
    return held_out_episodes(load_dataset(episodes(lengths)), share).tolist()


def test_held_out_episodes_spread_over_the_log_and_leave_most_of_it():
    chosen = held_out([2] * 200)
    assert len(chosen) == 20 and np.diff([0, *chosen, 200]).max() < 20
    assert len(set(np.mod(chosen, 2))) == 2
    assert held_out([1, 1000]) == [0] and held_out([1000, 1]) == [1]
    assert held_out([50]) == held_out([5, 5], share=0) == []


def test_training_draws_every_step_but_the_held_out_ones():
    arrays = episodes([3, 5, 2, 6, 4, 1, 7])
    arrays["observations"][:, 0] = np.arange(28)
    trainer, seen = tiny_trainer(arrays, holdout=0.4, batch_size=200), set()
    trainer.step()
    batch, data, scaling = (
        trainer.engine.feed.batch,
        trainer.plan.data,
        trainer.plan.normalisation.scaling,
    )
    rows = batch.observations[..., 0].numpy() * scaling.observation_std[0] + 13.5
    for window, first, length in zip(rows.round().astype(int), *batch[-2:], strict=True):
        assert window[0] - int(first) in data.episode_starts
        seen |= set(window[:length])
    episode_of_row = np.repeat(np.arange(7), np.diff(data.episode_starts))
    assert len(data.held_out) > 1
    assert seen == set(np.flatnonzero(~np.isin(episode_of_row, data.held_out)))


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_the_errors_are_those_of_the_deployed_policy(backend, monkeypatch):
    """One-step episodes, on which a logged history and the policy's own are the same."""
    arrays = episodes([1] * 12)
    trainer = tiny_trainer(arrays, holdout=0.25)
    shake(trainer.engine.learner)
    data, policy = trainer.plan.data, trainer.policy()
    held, errors, estimates = list(data.held_out), [], []
    half_range = np.ptp(arrays["actions"], axis=0) / 2
    acted = dataclasses.replace(data, actions=np.array(data.actions))
    for row in held:
        policy.reset(float(data.rewards[row]))
        acted.actions[row] = policy.act(data.observations[row])
        errors.append(np.square((acted.actions[row] - data.actions[row]) / half_range).sum())
        estimates.append(policy.estimated_return)

    runtime = runtime_for(backend, monkeypatch)
    metrics = validate(policy.contents, data, runtime).metrics
    assert metrics["heldout_action_error"] == pytest.approx(np.mean(errors), rel=1e-4)
    validation = validate(policy.contents, acted, runtime)
    assert validation.estimates["reward model"] == pytest.approx(estimates, rel=1e-4)
    root_mean_square = np.sqrt(np.mean(np.square(estimates - data.rewards[held])))
    assert validation.metrics["heldout_reward_error"] == pytest.approx(root_mean_square, rel=1e-3)


def test_the_trivial_predictors_know_only_the_training_episodes():
    actions = np.array([0.5] * 7 + [-1, -1, 1, 1, 1, 1])[:, None]
    arrays = episodes([7, 6]) | {"actions": actions, "rewards": np.array([2.0] * 7 + [5.0] * 6)}
    trainer = tiny_trainer(arrays)
    validation = validate(trainer.policy().contents, trainer.plan.data, trainer.runtime)
    assert validation.returns.tolist() == [30]
    assert validation.estimates["mean reward × steps"] == pytest.approx([12])
    assert validation.metrics["heldout_reward_error_of_mean"] == pytest.approx(3)
    assert validation.metrics["heldout_action_error_of_mean"] == pytest.approx((2 * 2.25 + 1) / 6)
    assert validation.metrics["heldout_action_error_of_repeat"] == pytest.approx((2.25 + 4) / 6)


def test_a_learnable_task_beats_the_trivial_predictors_and_noise_does_not(tmp_path):
    arrays, ratios = episodes([20] * 100), []
    noise = {"rewards": np.random.default_rng(1).standard_normal(2000)}
    for name, data in (("signal", arrays), ("noise", arrays | noise)):
        flags = {"steps": 200, "batch_size": 32, "width": 24, "learning_rate": 5e-3}
        summary = tiny_trainer(data, out=tmp_path / name, variant="dt-r", **flags).fit()
        assert summary["heldout_action_error"] < summary["heldout_action_error_of_mean"] / 3
        ratios.append(summary["heldout_reward_error"] / summary["heldout_reward_error_of_mean"])
    assert ratios[0] < 0.3 and ratios[1] > 0.95


def test_measuring_does_not_change_what_is_learned(logs, tmp_path):
    trainers = [tiny_trainer(logs, steps=6, eval_every=n, out=tmp_path / str(n)) for n in (1, 99)]
    for trainer in trainers:
        trainer.fit()
    assert_same_tensors(*(trainer.engine.learner.weights() for trainer in trainers))


def test_odd_data_trains_with_the_defaults(tmp_path):
    """Episodes of 1 and 100,000 steps, far-off bounds, a constant sensor and negative rewards."""
    arrays = episodes([1, 100_000, 1, 5_000])
    arrays["observations"][:, 1] = 7e6
    arrays["actions"] = arrays["actions"] * [1e-4, 0, 500] + [0, 3, -2e4]
    arrays["rewards"] = -1e-7 * arrays["rewards"] ** 2
    trainer = tiny_trainer(arrays, steps=20, out=tmp_path / "run")
    summary = trainer.fit()
    assert 0 < summary["heldout_reward_error"] < 1e-5
    assert trainer.plan.size.time_steps == 4096
    action = trainer.policy().act(arrays["observations"][0])
    assert abs(action[0]) <= 1e-4 and action[1] == 3 and -20_500 <= action[2] <= -19_500
