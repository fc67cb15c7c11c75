"""What a policy aims for, and how it keeps its books, when the user sets nothing."""

import dataclasses

import numpy as np
import pytest
import torch

from cdt_fast import Policy, TrainConfig, Trainer, load_dataset
from cdt_fast.acting.policy_file import save_policy_file
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError
from cdt_fast.evaluation.rollout import evaluate
from cdt_fast.training.normalisation import fit_normalisation
from tests.helpers import assert_same_tensors, episodes, tiny_trainer
from tests.test_formats import V1


def onnx_player(policy, path):
    from cdt_fast.acting.export import export_onnx

    export_onnx(policy.contents, path)
    options = (onnxruntime := pytest.importorskip("onnxruntime")).SessionOptions()
    options.intra_op_num_threads = 1  # idle ones spin
    session = onnxruntime.InferenceSession(path, options)
    inputs = {"state": np.zeros(session.get_inputs()[1].shape)}
    inputs["target_return"] = np.float32([policy.target_return])

    def act(observation, last_reward):
        given = {"last_reward": np.float32([last_reward])} if policy.needs_rewards else {}
        given["observation"] = np.float32(observation)
        action, inputs["state"] = session.run(["action", "next_state"], inputs | given)
        return action

    return act


@pytest.mark.parametrize("kind", ["cdt", "dt", "released"])
def test_fifty_episode_lengths_without_a_reset_equal_those_with_resets(kind, tmp_path):
    if kind == "released":
        endless, with_resets = Policy.load(V1 / "run"), Policy.load(V1 / "run")
    else:
        trainer = tiny_trainer(episodes([6, 3], 3, 2), variant=kind, layers=1)
        shake(trainer.engine.learner)
        endless, with_resets = trainer.policy(), trainer.policy()
    length = 12 if kind == "released" else 6
    exported, state, reward, estimate = onnx_player(endless, tmp_path / "a.onnx"), np.ones(3), 0, 0
    for push in np.random.default_rng(0).standard_normal((50, length, 3)):
        with_resets.reset()
        for noise in push:
            action = with_resets.act(state)
            np.testing.assert_allclose(endless.act(state), action, atol=1e-5)
            np.testing.assert_allclose(exported(state, reward), action, atol=1e-4)
            state, reward = state / 2 + action.sum() + noise, -np.square(state).mean()
            for policy in (endless, with_resets):
                policy.observe(reward)
        estimate += with_resets.estimated_return or 0
    assert (endless.estimated_return or 0) == pytest.approx(estimate)


def test_a_lap_is_as_long_as_an_episode_that_outlasted_the_time_table(tmp_path):
    arrays = episodes([5_000, 9]) | {"rewards": np.full(5_009, -2.0)}
    contents = tiny_trainer(arrays).policy().contents
    save_policy_file(tmp_path / "older", dataclasses.replace(contents, longest_episode=0))
    unrecorded = Policy.load(tmp_path / "older")
    assert (contents.size.time_steps, contents.lap_steps, unrecorded.lap_steps) == (4096, 5e3, 5e3)


def cost_log(lengths, ends=True):
    arrays = episodes(lengths)
    arrays["rewards"] = -np.random.default_rng(0).uniform(1, 2, sum(lengths))
    arrays["terminals"][-1] = ends
    return arrays


@pytest.mark.parametrize(
    ("lengths", "ends", "whole"),
    [
        ([30] * 9 + [3], False, range(9)),
        ([30] * 9 + [3], True, range(9)),
        ([4] + [30] * 9, True, range(1, 10)),
        ([30, 30, 5, 30, 11, 30], True, [0, 1, 3, 5]),
        ([28, 35, 22, 31, 4], True, range(4)),
        ([28, 35, 3, 22, 31], True, [0, 1, 3, 4]),
        ([30, 4], True, [0]),
        ([30], False, [0]),
    ],
)
def test_the_default_target_is_no_fragments_return(lengths, ends, whole):
    data = load_dataset(cost_log(lengths, ends))
    assert fit_normalisation(data, None).target_return == data.episode_returns[list(whole)].max()


@pytest.mark.parametrize("cause", ["a gap", "a dropped row"])
def test_among_cut_pieces_of_a_cost_log_only_the_longest_set_the_target(cause):
    log, rows = cost_log([900]), np.arange(900)
    del log["terminals"]
    log["at"] = rows + 9 * np.searchsorted([200, 203, 260, 570], rows, "right") * (cause == "a gap")
    log["observations"][[200, 204, 260, 570]] *= 1 if cause == "a gap" else np.nan
    data = load_dataset(log, time_column="at", missing="drop")
    assert np.diff(data.episode_starts)[1] == 3
    assert fit_normalisation(data, None).target_return == data.episode_returns[3:].max()


def test_what_a_cut_leaves_of_the_way_to_a_goal_is_no_target():
    log = episodes([40, 25, 31, 56, 20, 47])
    log["rewards"], log["observations"][92] = log["terminals"] - 1.0, np.nan
    assert fit_normalisation(load_dataset(log, missing="drop"), None).target_return == -19


@pytest.mark.parametrize("lengths", [[90, 90, 12, 90, 90, 20, 90], [40, 25, 12, 31, 56, 20, 47]])
@pytest.mark.parametrize("last_reward", [-1, 0])
def test_an_episode_that_reached_its_goal_early_is_the_target(lengths, last_reward):
    arrays = episodes(lengths)
    arrays["rewards"] = np.where(arrays["terminals"], last_reward, -1.0)
    assert fit_normalisation(load_dataset(arrays), None).target_return == last_reward - 11


def test_a_run_says_its_target_and_when_it_can_only_imitate():
    def notes(rewards, **flags):
        return "\n".join(
            tiny_trainer(episodes([8, 8]) | {"rewards": rewards}, **flags).plan.notes()
        )

    assert "target return 92, that of the best whole episode" in notes(np.arange(16.0))
    assert notes(np.arange(16.0), target_return=7).endswith("target return 7")
    assert "imitate" not in notes(np.arange(16.0))
    assert "can only imitate" in notes(np.full(16, 0.1))


def test_equal_rewards_train_a_policy_that_imitates():
    arrays = episodes([20] * 20) | {"rewards": np.zeros(400)}
    trainer = tiny_trainer(arrays, steps=150, batch_size=16, learning_rate=1e-2)
    for _ in range(150):
        trainer.step()
    policy = trainer.policy()
    actions = [policy.act(x) for x in arrays["observations"][:20]]
    assert np.square(actions - arrays["actions"][:20]).mean() < arrays["actions"].var() / 5
    assert policy.estimated_return == 0


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        (lambda a: 100 * a, True),
        (lambda a: 5 * a, True),
        (lambda a: a * [1, 57, 1], True),
        (lambda a: a * [1, 100, 1] * (np.arange(300) % 20 == 0)[:, None], True),
        (lambda a: 1.3 * np.arctanh(0.999 * a), False),  # a Gaussian policy, before clipping
        (lambda a: 1.2 * np.sign(a), False),
    ],
)
def test_actions_in_other_units_than_the_tasks_are_refused(change, refused):
    arrays = episodes([300], 11, 3)
    arrays["actions"] = change(arrays["actions"])
    flags = {"env": "hopper", "eval_episodes": 0}
    if refused:
        with pytest.raises(InputError, match=r"action\[\d\] runs from .* takes -1 to 1"):
            tiny_trainer(arrays, **flags)
    else:
        assert tiny_trainer(arrays, **flags).plan.normalisation.clipped_actions > 300


def test_the_deployed_estimate_lacks_the_bias_of_the_trained_one():
    pytest.importorskip("gymnasium")
    flags = {
        "steps": 500,
        "batch_size": 16,
        "context": 4,
        "width": 32,
        "learning_rate": 3e-3,
    }
    config = TrainConfig(dataset="builtin:dosing", dataset_steps=5_000, device="cpu", **flags)
    trainer = Trainer(config)
    policies = []
    for steps in (499, 1):
        for _ in range(steps):
            trainer.step()
        policies.append(trainer.policy())
    trained = dataclasses.replace(policies[0].contents, weights=trainer.engine.learner.weights())
    policies.append(Policy(trained, trainer.runtime))
    scores = [evaluate(policy, trainer.plan.task, 10, 0, 25.0) for policy in policies]
    unfinished, finished, conservative = (
        x["return_mean"] - x["estimated_return_mean"] for x in scores
    )
    assert max(abs(unfinished), abs(finished)) < conservative / 2


@pytest.mark.parametrize(
    ("flags", "refitted"),
    [
        ({}, True),
        ({"variant": "dt-cr"}, True),
        ({"variant": "dt-r"}, False),
        ({"env": "hopper"}, False),
    ],
)
def test_only_a_hinge_outside_the_papers_tasks_is_undone(flags, refitted):
    trainer = tiny_trainer(episodes([20, 20], 11, 3), steps=5, eval_episodes=0, **flags)
    for _ in range(5):
        trainer.step()
    state, trained = trainer.engine.snapshot(), trainer.engine.learner.weights()
    deployed = trainer.policy().contents.weights
    changed = {x.split(".")[0] for x in trained if not torch.equal(trained[x], deployed[x])}
    assert changed == ({"reward"} if refitted else set())
    assert_same_tensors(trainer.engine.snapshot(), state)
