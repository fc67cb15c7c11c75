import numpy as np
import pytest

from cdt_fast.engine.selfcheck import shake
from cdt_fast.envs import simulators
from cdt_fast.envs.tasks import PAPER_TASKS, find_task
from cdt_fast.errors import InputError
from cdt_fast.evaluation.rollout import evaluate, rollout
from tests.helpers import VARIANTS, episodes, tiny_trainer, write_hdf5

pytest.importorskip("mujoco")
HOPPER = PAPER_TASKS["hopper"]


class Watched:
    """A simulator that logs the actions, and may replace the rewards with noise."""

    def __init__(self, simulator, scramble):
        self.reset, self._step = simulator.reset, simulator.step
        self.rng, self.actions = np.random.default_rng(0) if scramble else None, []

    def step(self, actions, envs):
        self.actions += actions.tolist()
        observations, rewards, done = self._step(actions, envs)
        return observations, self.rng.normal(0, 100, len(envs)) if self.rng else rewards, done


@pytest.fixture
def hopper_policy(tmp_path):
    def make(variant="cdt"):
        logs = write_hdf5(tmp_path / "hopper.hdf5", episodes([40, 40], 11, 3))
        trainer = tiny_trainer(logs, env="hopper", variant=variant, steps=5)
        shake(trainer.engine.learner)
        for part in ("weight", "bias"):  # gentle, so that it falls at a time that its start decides
            trainer.engine.learner.weights()[f"policy.head.{part}"].mul_(0.01)
        return trainer.policy()

    return make


@pytest.mark.parametrize("variant", VARIANTS)
def test_scrambling_rewards_changes_the_actions_of_dt_alone(variant, hopper_policy):
    policy, actions = hopper_policy(variant), []
    for scramble in (False, True):
        with simulators.open_simulator(HOPPER, 4, seed=0) as simulator:
            watched = Watched(simulator, scramble)
            rollout(policy, watched, 4)
        actions.append(watched.actions)
    assert len(actions[0]) > 20
    assert (actions[0] == actions[1]) == (variant != "dt")


@pytest.mark.parametrize("envpool", [True, False])
def test_side_by_side_episodes_equal_single_ones(envpool, hopper_policy, monkeypatch):
    """So each counts once, and nothing is added after it ends."""
    if envpool:
        pytest.importorskip("envpool")
    else:
        monkeypatch.setattr(simulators, "_in_envpool", lambda task: False)
    assert simulators.simulator_name(HOPPER).startswith("EnvPool" if envpool else "Gymnasium")
    policy = hopper_policy()
    with simulators.open_simulator(HOPPER, 8, seed=3) as simulator:
        together = rollout(policy, simulator, 8)
    assert len(set(together.lengths)) > 1
    for i in range(8):
        with simulators.open_simulator(HOPPER, 1, seed=3 + i) as simulator:
            alone = rollout(policy, simulator, 1)
        assert alone.lengths[0] == together.lengths[i]
        assert alone.returns[0] == pytest.approx(together.returns[i], abs=0.01)
        assert alone.estimated_returns[0] == pytest.approx(together.estimated_returns[i], abs=0.01)


def test_neighbouring_seeds_share_no_episode(hopper_policy, monkeypatch):
    seeds, real = [], simulators.open_simulator

    def spy(task, count, seed):
        seeds.append(seed)
        return real(task, count, seed)

    monkeypatch.setattr("cdt_fast.evaluation.rollout.open_simulator", spy)
    for seed in (0, 1, 2**32 - 1):
        evaluate(hopper_policy(), HOPPER, 2, seed)
    assert np.diff(sorted(seeds)).min() >= 1000


def test_scores_are_normalised_only_where_d4rl_has_references():
    assert find_task("WALKER2D").env_id == "Walker2d-v4"
    assert find_task("Walker2d-v4").normalized_score(4592.3) == pytest.approx(100)
    assert HOPPER.normalized_score(-20.272305) == 0
    assert find_task("Walker2d-v5").normalized_score(4592.3) is None


@pytest.mark.parametrize(
    ("name", "message"),
    [("walker", "no such task"), ("this:Task-v0", "no such task")],
)
def test_an_unusable_task_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        find_task(name)
