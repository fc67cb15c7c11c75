"""Tasks that users write: what they say of success, and those that only a function can make."""

import json

import numpy as np
import pytest

from cdt_fast import Policy, TrainConfig, Trainer, evaluate
from cdt_fast.errors import InputError
from cdt_fast.evaluation.rollout import describe_scores
from tests.envs.toy import Switchboard
from tests.helpers import episodes, tiny_trainer
from tests.training.test_repeating import assert_same_policy
from tests.training.test_trainer import interrupted

gymnasium = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.usefixtures("no_plots")


class Errand(gymnasium.Env):
    """Each copy is at its goal on its first step, and one in four is there on its last too."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, key="is_success"):
        self.key = key

    def reset(self, seed=None, options=None):
        self.copy, self.steps = self.copy if seed is None else seed % 4, 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        done = self.steps == 2 + self.copy
        info = {self.key: np.float32(self.steps == 1 or (done and self.copy == 1))}
        return np.zeros(2, np.float32), 1.0, done, False, {} if done and self.copy == 3 else info


@pytest.mark.parametrize(("key", "rate"), [("is_success", 0.25), ("success", 0.25), ("x", None)])
def test_an_episode_succeeds_if_its_last_step_does(key, rate, tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Errand-v0", Errand, kwargs={"key": key})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    flags = {"env": spec.id, "steps": 1, "eval_episodes": 4, "variant": "dt"}
    summary = tiny_trainer(episodes([9, 9], 2, 1), **flags, out=tmp_path / "run").fit()
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert summary["success_rate"] == row["success_rate"] == rate
    assert ("success rate 25%" in describe_scores(row)) == bool(rate)


def test_a_function_makes_the_task_and_a_stored_run_needs_it_again(tmp_path):
    def make():
        return gymnasium.wrappers.TimeLimit(Errand(), 3)

    data, run = episodes([9, 9], 2, 1), tmp_path / "run"
    flags = {"steps": 4, "eval_episodes": 4, "checkpoint_every": 2, "out": run}
    interrupted(data, 3, **flags, env=make)
    with pytest.raises(InputError, match=r"has --env a function whose actions run from \[-1"):
        tiny_trainer(data, **flags, resume=True).fit()
    summary = tiny_trainer(data, **flags, env=make, resume=True).fit()
    assert summary["return_mean"] == np.mean([2, 3, 3, 3])

    policy = Policy.load(run)
    assert policy.env is None
    assert evaluate(policy, make, episodes=4)["return_mean"] == summary["return_mean"]
    with pytest.raises(InputError, match="no task that has an id"):
        evaluate(policy)
    with pytest.raises(InputError, match="a task that a function made"):
        TrainConfig.from_file(run, dataset=data)
    Trainer(TrainConfig.from_file(run, dataset=data, env=make, out=tmp_path / "again")).fit()
    assert_same_policy(run, tmp_path / "again")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Errand(), "or a function that makes an environment"),
        (lambda env=Errand(): env, "a new environment each time"),  # noqa: B008
        (lambda: None, "gave None, not a gymnasium.Env"),
        (lambda seed: Errand(), "called with no arguments"),
        (lambda: Switchboard(gymnasium.spaces.Text(5)), "Supported are Discrete and"),
    ],
)
def test_what_makes_no_usable_task_is_refused(env, message):
    with pytest.raises(InputError, match=message):
        tiny_trainer(episodes([9, 9], 2, 1), env=env)
