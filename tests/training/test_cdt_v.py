"""cdt-v as a whole: what its critic learns, and that its runs repeat and resume."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cdt_fast import BC, CDTV, Policy, TrainConfig, Trainer, evaluate
from cdt_fast.config import Settings
from cdt_fast.engine import host
from cdt_fast.engine.preparing import compute_on
from cdt_fast.errors import InputError
from cdt_fast.method.cdt_v.fitting import CriticFit
from cdt_fast.method.preparation import Context
from tests.helpers import assert_same_tensors, episodes, tiny_trainer
from tests.training.test_trainer import interrupted

pytestmark = pytest.mark.usefixtures("no_plots")
FLAGS = {"variant": "cdt-v", "steps": 4, "checkpoint_every": 2}


def cliff(reward, flag):
    """Random pushes, of which one above 0.6 ends the episode, in the way that `flag` names."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (4_000, 1))
    ends = {"terminals": np.zeros(4_000, bool), "timeouts": np.zeros(4_000, bool)}
    ends[flag] = actions[:, 0] > 0.6
    rewards = reward + 0.2 * actions[:, 0]
    arrays = {"observations": rng.standard_normal((4_000, 2)), "actions": actions}
    return arrays | ends | {"rewards": rewards}


@pytest.mark.parametrize(
    ("reward", "flag", "ends_are", "way"),
    [
        (1, "terminals", None, -1),
        (1, "timeouts", None, 1),
        (-1, "terminals", "goals", 1),
        (-1, "terminals", "failures", -1),
    ],
)
def test_the_policy_shuns_a_fall_ignores_a_time_out_and_seeks_a_goal(reward, flag, ends_are, way):
    flags = {"steps": 20, "batch_size": 16, "learning_rate": 0.02, "one_step_episodes": True}
    flags["ends_are"] = ends_are
    trainer = tiny_trainer(
        cliff(reward, flag), variant="cdt-v", holdout=0, critic_steps=300, **flags
    )
    critic = trainer.engine.learner.critic
    inputs = np.array([[0, 0, 0.3], [0, 0, 0.9]], np.float32)
    short, past = critic.network("advantage").answers(inputs)[:, 0]
    assert way * (past - short) > 0.3
    for _ in range(20):
        trainer.step()
    assert way * (trainer.policy().act(np.zeros(2))[0] - 0.6) > 0


def test_a_costly_termination_is_no_prize_and_an_ordinary_one_is_asked_about():
    flags = {"variant": "cdt-v", "steps": 20, "batch_size": 16, "learning_rate": 0.02}
    flags |= {"one_step_episodes": True, "critic_steps": 300}
    with pytest.raises(InputError, match="--ends-are goals or --ends-are failures"):
        tiny_trainer(log := cliff(-1, "terminals"), **flags)
    trainer = tiny_trainer(log | {"rewards": log["rewards"] - log["terminals"]}, **flags)
    for _ in range(20):
        trainer.step()
    assert trainer.policy().act(np.zeros(2))[0] < 0.6


def delayed():
    """A push costs a little at once, and pays two steps on."""
    pushes = np.random.default_rng(0).uniform(-1, 1, 4_002)
    arrays = {"observations": np.c_[pushes[:-2], pushes[1:-1]], "actions": pushes[2:, None]}
    return arrays | {"rewards": pushes[:-2] - 0.2 * pushes[2:]}


def test_an_action_gets_the_credit_for_a_later_reward():
    flags = {"steps": 20, "batch_size": 16, "learning_rate": 0.02, "episode_steps": 8}
    trainer = tiny_trainer(delayed(), variant="cdt-v", holdout=0, critic_steps=300, **flags)
    for _ in range(20):
        trainer.step()
    assert trainer.policy().act(np.zeros(2))[0] > 0.3


@pytest.mark.slow
def test_it_learns_to_swing_up_from_random_torques():
    sizes = {"context": 1, "width": 32, "layers": 1, "batch_size": 128, "learning_rate": 0.01}
    config = TrainConfig(
        dataset="builtin:pendulum", dataset_steps=20_000, variant="cdt-v", steps=400, **sizes
    )
    trainer = Trainer(config)
    for _ in range(400):
        trainer.step()
    assert evaluate(trainer.policy(), episodes=10)["return_mean"] > -500  # the log earns -1,200


@pytest.mark.parametrize(
    ("lengths", "flags", "falls"),
    [
        ([9, 31, 20], {"env": "hopper"}, 3),
        ([9, 31, 20], {}, 0),
        ([20, 20, 20], {"env": "hopper"}, 0),
        ([9, 31, 20], {"env": "hopper", "true_ends": "none"}, 0),
        ([9, 31, 20], {"env": "hopper", "episode_steps": 15}, 0),
    ],
)
def test_unmarked_episodes_that_stop_short_of_their_tasks_limit_fell(lengths, flags, falls):
    logs = [episodes([length], 11, 3) for length in lengths]
    logs = [{name: x for name, x in log.items() if name != "terminals"} for log in logs]
    assert tiny_trainer(logs, **flags).plan.data.terminated.sum() == falls


def test_the_critic_learns_from_a_yield_that_only_the_last_row_shows():
    rng, step = np.random.default_rng(0), np.arange(1_200) % 3
    feed = rng.uniform(-1, 1, (1_200, 1))
    log = {"observations": step[:, None] / 2, "actions": feed, "episode": np.arange(1_200) // 3}
    log["rewards"] = (step == 2) * (90 + 9 * feed[:, 0])
    advantage = tiny_trainer(log, **FLAGS, critic_steps=300).engine.learner.critic.network(
        "advantage"
    )
    feeds = np.linspace(-1, 1, 50)
    at_last_step = np.c_[np.full(50, 1.5**0.5), feeds].astype(np.float32)
    assert np.corrcoef(advantage.answers(at_last_step)[:, 0], feeds)[0, 1] > 0.9


def test_one_step_episodes_resume_though_their_run_took_them_for_timeouts(tmp_path):
    log, flags = episodes([1] * 30), FLAGS | {"one_step_episodes": True, "out": tmp_path / "run"}
    interrupted(log, 3, **flags, true_ends="none")
    assert tiny_trainer(log, **flags, resume=True).fit()["steps"] == FLAGS["steps"]


def test_held_out_episodes_reach_neither_the_critic_nor_the_policy():
    trainer = tiny_trainer(episodes([20] * 10), **FLAGS, holdout=0.3)
    data, plan = trainer.plan.data, trainer.plan
    held = np.isin(np.arange(200) // 20, data.held_out)
    assert held.any()
    for name in ("observations", "actions", "rewards"):
        vars(data)[name] = np.array(getattr(data, name))
        getattr(data, name)[held] = np.nan
    context = Context(data, plan.normalisation.scaling, plan.settings, compute_on(plan.runtime))
    with host.own_modes(1):
        tensors, _ = plan.variant.preparation().fit(context, None)
    assert_same_tensors(tensors, trainer.engine.learner.fitted)
    assert trainer.engine.data.held_out == data.held_out


def test_a_run_repeats_and_resumes_with_its_own_critic(logs, tmp_path, monkeypatch):
    whole, run = tmp_path / "whole", tmp_path / "run"
    tiny_trainer(logs, **FLAGS, out=whole).fit()
    again = Trainer(TrainConfig.from_file(whole / "config.json", out=tmp_path / "again"))
    again.fit()
    interrupted(logs, 3, **FLAGS, out=run)
    monkeypatch.setattr(CriticFit, "values", None)
    with pytest.raises(InputError, match="other episodes terminated"):
        tiny_trainer(logs, **FLAGS, out=run, resume=True, true_ends="none")
    tiny_trainer(logs, **FLAGS, out=run, resume=True).fit()
    for other in (run, again.out):
        assert_same_tensors(*(load_file(x / "checkpoint.safetensors") for x in (whole, other)))
    policy = Policy.load(run)
    assert (policy.lap_steps, policy.target_return, policy.needs_rewards) == (None, None, False)


@pytest.mark.parametrize(
    "changes",
    [
        {"rewards": np.zeros(40)},
        {"rewards": np.ones(40)},
        {"rewards": np.linspace(-1e25, 1e25, 40)},
        {"rewards": np.linspace(0, 1e-25, 40)},
        {"actions": np.full((40, 3), 0.25)},
        {"observations": np.ones((40, 5))},
        {"terminals": np.ones(40, bool)},
        {"terminals": np.zeros(40, bool), "timeouts": np.ones(40, bool)},
        {"terminals": np.arange(40) == 39},
    ],
)
def test_a_log_with_nothing_to_learn_gives_a_finite_policy(changes):
    trainer = tiny_trainer(
        episodes([9, 31]) | changes, **FLAGS | {"steps": 1}, one_step_episodes=True
    )
    trainer.step()
    assert all(torch.isfinite(x).all() for x in trainer.engine.snapshot().values())


def test_the_unit_of_the_reward_changes_nothing():
    arrays, fitted = episodes([9, 31, 20]), []
    for unit in (1, 2.0**-40, 2.0**40):
        trainer = tiny_trainer(
            arrays | {"rewards": arrays["rewards"] * unit}, **FLAGS | {"steps": 2}
        )
        fitted.append(trainer.engine.learner.critic.tensors["advantage.head.weight"])
    torch.testing.assert_close(fitted[1:], fitted[:1] * 2)


def critic_of(logs, **flags):
    return tiny_trainer(logs, **FLAGS | flags).engine.learner.fitted


def test_the_critic_depends_on_neither_the_runs_length_nor_its_threads(logs):
    """So a trial that is extended has the critic of a long run."""
    short = critic_of(logs, steps=1)
    assert_same_tensors(critic_of(logs, steps=5_000), short)
    with host.own_modes(1):
        assert_same_tensors(critic_of(logs), short)


@pytest.mark.parametrize("name", [x for x in vars(Settings()) if CDTV().takes(x) > BC().takes(x)])
def test_each_of_the_critics_flags_reaches_it(name, logs):
    usual = critic_of(logs, critic_steps=100)
    value = 50 if name == "critic_steps" else getattr(Settings(), name) / 2
    assert (
        critic_of(logs, **{"critic_steps": 100, name: value})["critic.gain"] != usual["critic.gain"]
    )


def test_a_short_discount_gives_up_a_later_reward():
    flags = {"steps": 20, "batch_size": 16, "learning_rate": 0.02, "episode_steps": 8}
    trainer = tiny_trainer(
        delayed(), variant="cdt-v", holdout=0, critic_steps=300, discount=0.1, **flags
    )
    for _ in range(20):
        trainer.step()
    assert trainer.policy().act(np.zeros(2))[0] < -0.3
