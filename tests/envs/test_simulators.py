import dataclasses

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.envs import simulators
from cdt_fast.envs.tasks import find_task, old_versions_allowed
from cdt_fast.errors import InputError
from tests.helpers import tiny_trainer
from tests.training.test_trainer import interrupted

gymnasium = pytest.importorskip("gymnasium")
pytest.importorskip("mujoco")
ONE = np.arange(1)


def state_seen(env_id, model, seen):
    """The positions and speeds behind a first observation."""
    if env_id.startswith("Reacher"):
        return np.r_[np.arctan2(seen[2:4], seen[:2]), seen[4:6]], np.r_[seen[6:8], 0, 0]
    if env_id.startswith("InvertedDouble"):
        return np.r_[seen[0], np.arctan2(seen[1:3], seen[3:5])], seen[5:8]
    unseen = np.zeros(model.nq + model.nv - len(seen))  # the place along the floor
    return np.split(np.r_[unseen, seen], [model.nq])


@pytest.mark.parametrize("env_id", simulators.SAME_IN_ENVPOOL)
def test_envpool_starts_steps_pays_and_ends_as_gymnasium_does(env_id):
    pytest.importorskip("envpool")
    task, rng = find_task(env_id), np.random.default_rng(0)
    assert simulators.simulator_name(task).startswith("EnvPool")
    with old_versions_allowed(), gymnasium.make(env_id) as env:
        with simulators.open_simulator(task, 1, 0) as pool:
            ours = np.array([pool.reset(ONE)[0] for _ in range(400)])
            for _ in range(4):
                env.reset(seed=0)
                inner = env.unwrapped
                inner.set_state(*state_seen(env_id, inner.model, pool.reset(ONE)[0]))
                # The cheetah never ends, and its rounding errors soon grow.
                for _ in range(15 if "Cheetah" in env_id else 60):
                    action = rng.uniform(task.action_low, task.action_high)
                    seen, reward, terminated, truncated, _ = env.step(action)
                    found = np.concatenate(pool.step(action[None], ONE), axis=None)
                    expected = np.r_[seen, reward, terminated or truncated]
                    np.testing.assert_allclose(found, expected, atol=1e-4)
                    if expected[-1]:
                        break
        theirs = np.array([env.reset()[0] for _ in range(400)])
    for figure in (np.mean, np.std):
        assert (abs(figure(ours, 0) - figure(theirs, 0)) <= 0.35 * theirs.std(0) + 1e-9).all()


def test_a_humanoid_feels_the_floor():
    with simulators.open_simulator(find_task("Humanoid-v4"), 1, 0) as simulator:
        simulator.reset(ONE)
        forces = [simulator.step(np.zeros((1, 17)), ONE)[0][0, -84:] for _ in range(20)]
    assert np.abs(forces).max() > 100


@pytest.mark.parametrize("env_id", ["Hopper-v4", "Swimmer-v5"])
@pytest.mark.parametrize("change", ["kwargs", "entry_point", "additional_wrappers"])
def test_a_users_task_under_a_known_id_is_the_one_that_runs(env_id, change, monkeypatch):
    usual = gymnasium.registry[env_id]
    wrapper = "ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": -9e9, "max_reward": -50}
    costly = {"ctrl_cost_weight": 100}
    make = gymnasium.envs.registration.load_env_creator(usual.entry_point)
    changes = {
        "kwargs": costly,
        "entry_point": lambda: make(**costly),
        "additional_wrappers": (gymnasium.envs.registration.WrapperSpec(*wrapper),),
    }
    own = dataclasses.replace(usual, **{change: changes[change]})
    monkeypatch.setitem(gymnasium.registry, env_id, own)
    task = find_task(env_id)
    assert task.reference_returns is None
    with simulators.open_simulator(task, 1, 0) as simulator:
        simulator.reset(ONE)
        assert simulator.step(np.ones((1, task.action_dim)), ONE)[1] <= -50


def test_a_loaded_built_in_set_knows_its_task():
    data = load_dataset("builtin:medium", env="walker2d", steps=50)
    with pytest.raises(InputError, match="recorded in Walker2d-v4, not HalfCheetah-v4"):
        tiny_trainer(data, env="halfcheetah")
    for env in (None, "walker2d"):
        assert tiny_trainer(data, env=env).plan.env_id == "Walker2d-v4"


def test_a_run_that_began_before_its_data_named_a_task_resumes_without_one(tmp_path):
    data = load_dataset("builtin:medium", env="hopper", steps=50)
    unnamed = dataclasses.replace(data, manifest=data.manifest | {"task": None})
    flags = {"steps": 4, "checkpoint_every": 2, "out": tmp_path / "run"}
    interrupted(unnamed, 3, **flags)
    assert tiny_trainer(data, resume=True, **flags).fit()["return_mean"] is None
