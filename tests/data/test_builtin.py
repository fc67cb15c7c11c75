import json

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data.cache import cache_folder
from cdt_fast.data.store import checksum
from cdt_fast.data.termination import Cause
from cdt_fast.errors import InputError

pytest.importorskip("mujoco")
maze = pytest.importorskip("cdt_fast.envs.maze")


@pytest.mark.parametrize(
    ("env", "d4rl_medium"), [("Hopper", 1422), ("HalfCheetah", 4770), ("Walker2d", 2852)]
)
def test_medium_data_has_the_size_asked_and_a_medium_return(env, d4rl_medium):
    data = load_dataset("builtin:medium", env, steps=20_001)
    assert len(data.rewards) == 20_001
    assert data.episode_returns[:-1].mean() == pytest.approx(d4rl_medium, rel=0.25)
    assert np.diff(data.episode_starts).max() <= 1000
    assert np.abs(data.actions).max() <= 1
    assert "not D4RL" in data.source


def test_rows_line_up_with_the_simulators_physics():
    """A row's reward belongs to its own action, and the next row's observation follows from it."""
    data = load_dataset("builtin:medium", "hopper", steps=5_000)
    inner = np.setdiff1d(np.arange(4_999), data.episode_starts - 1)
    speed = data.observations[:, 5]
    expected = 1 + (speed[inner] + speed[inner + 1]) / 2
    errors = [np.abs(data.rewards[inner + shift] - expected).mean() for shift in (-1, 0, 1)]
    assert errors[1] < 0.01
    assert errors[1] < min(errors[0], errors[2]) / 2
    assert np.abs(data.observations[data.episode_starts[:-1], 0] - 1.25).max() < 0.01  # standing


def test_recording_twice_gives_the_same_data(tmp_path, monkeypatch):
    first = load_dataset("builtin:medium", "walker2d", steps=3_000)
    monkeypatch.setenv("CDT_FAST_CACHE", str(tmp_path / "another"))
    assert load_dataset("builtin:medium", "walker2d", steps=3_000).fingerprint == first.fingerprint


@pytest.mark.parametrize("env", [None, "Walker2d-v5", "Pendulum-v1"])
def test_other_tasks_have_no_built_in_data(env):
    with pytest.raises(InputError, match="needs --env to be one of"):
        load_dataset("builtin:medium", env)


def test_medium_expert_is_medium_and_then_as_many_better_steps():
    medium = load_dataset("builtin:medium", "halfcheetah", steps=2_500)
    data = load_dataset("builtin:medium-expert", "halfcheetah", steps=5_000)
    assert np.array_equal(data.observations[:2_500], medium.observations)
    assert data.episode_starts.tolist() == [0, 1_000, 2_000, 2_500, 3_500, 4_500, 5_000]
    assert data.rewards[2_500:].mean() > 1.5 * medium.rewards.mean()


def test_medium_replay_improves_from_snapshot_to_snapshot():
    data = load_dataset("builtin:medium-replay", "halfcheetah", steps=7_000)
    assert len(data.episode_returns) == 7
    assert (
        data.episode_returns[0] < 500 < data.episode_returns[2:5].mean() < data.episode_returns[-1]
    )
    assert len(load_dataset("builtin:medium-replay", "halfcheetah", steps=3).rewards) == 3


def test_a_share_that_stops_mid_episode_is_no_fall():
    data = load_dataset("builtin:medium-replay", "hopper", steps=1_400)
    ends = data.episode_starts[1:]
    assert data.terminated.any()
    assert (data.terminated == (ends % 200 > 0)).all()


@pytest.mark.parametrize("name", ["medium", "pendulum", "process", "maze", "dosing"])
def test_a_recording_ends_on_the_observation_that_a_longer_one_has_next(name):
    short, longer = (load_dataset(f"builtin:{name}", "hopper", steps=x) for x in (510, 512))
    assert short.end_causes[-1] == Cause.CUT
    assert np.array_equal(short.final_observations[-1], longer.observations[510])
    assert np.isfinite(longer.final_observations).all()


def test_an_older_recording_in_the_cache_is_kept_and_gets_its_falls():
    data = load_dataset("builtin:medium-replay", "hopper", steps=1_400)
    (store,), causes = cache_folder().glob("stores/*/"), data.end_causes.tolist()
    manifest = data.manifest | {"version": 2, "true_ends_from": "inferred"}
    del manifest["task"], manifest["has_final_observations"], manifest["payouts"]
    np.save(store / "terminated.npy", np.ones(len(causes), bool))
    manifest["checksum"] = checksum(store, manifest)
    (store / "manifest.json").write_text(json.dumps(manifest))
    older = load_dataset("builtin:medium-replay", "hopper", steps=1_400)
    assert (older.end_causes.tolist(), older.final_observations) == (causes, None)
    assert older.describe()["env"] == data.describe()["env"]


def test_the_process_is_one_unbroken_log_of_operators_of_different_skill():
    data = load_dataset("builtin:process", steps=3 * 480 * 3)
    assert (len(data.episode_returns), data.terminated.any()) == (1, False)
    skilled, slow, restless = -data.rewards.reshape(3, 3, 480).mean((0, 2))
    assert skilled < restless < slow


def test_no_episode_of_the_maze_leads_from_the_start_to_the_goal():
    data = load_dataset("builtin:maze", steps=5_000)
    assert data.terminated.any()
    assert (data.terminated == (data.episode_returns == 1)).all()
    origins = data.observations[data.episode_starts[:-1][data.terminated], :2]
    assert np.abs(origins - maze.START).sum(1).min() > 4


def test_the_mazes_walls_hold_and_its_goal_can_be_reached():
    env, info = maze.Maze(), {}
    env.reset(seed=0)
    for _ in range(50):
        place, *_ = env.step(np.array([-1.0, -1.0]))
    assert np.round(place[:2]).tolist() == list(maze.START)
    for corner in [(1, 3), (3, 3), (3, 5), (5, 5), (5, 7), maze.GOAL]:
        for _ in range(20):
            place, _, _, _, info = env.step(2 * (corner - place[:2]))
    assert info["is_success"]


def test_the_cartpole_log_terminates_where_the_pole_falls():
    data = load_dataset("builtin:cartpole", steps=1_000)
    assert (len(data.rewards), data.categories("action")) == (1_000, {0: ()})
    assert np.array_equal(data.terminated, np.abs(data.final_observations[:, 2]) > np.radians(12))
    assert data.terminated[:-1].all()


def test_the_acrobot_log_times_out_unless_it_swings_up():
    data = load_dataset("builtin:acrobot", steps=3_000)
    lengths, is_up = np.diff(data.episode_starts), data.rewards[data.episode_starts[1:] - 1] == 0
    assert np.array_equal(data.terminated, is_up)
    assert np.array_equal(data.end_causes == Cause.TIMEOUT, (lengths == 500) & ~is_up)
    assert np.unique(data.actions).tolist() == [0, 1, 2]
