import json

import numpy as np
import pytest

from cdt_fast import Policy, load_dataset
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError
from tests.helpers import episodes, tiny_trainer

gymnasium = pytest.importorskip("gymnasium")
CART = "tests.envs.toy:Cart-v0"


def cart_logs(**parts):
    arrays = episodes([6, 4], 3, 1)
    seen, arrays["actions"] = arrays["observations"], 15 + 5 * arrays["actions"]
    return arrays | {"observations": parts or {"place": seen[:, :2], "gear": seen[:, 2] + 3}}


@pytest.fixture
def cart_run(tmp_path):
    flags = {"observation_columns": ("place", "gear"), "steps": 2, "eval_episodes": 1}
    trainer = tiny_trainer(cart_logs(), env=CART, out=tmp_path / "run", **flags)
    shake(trainer.engine.learner)
    return trainer.fit()


def test_a_task_with_dictionaries_evaluates_as_a_users_loop_would(cart_run):
    policy, env, earned = Policy.load(cart_run["out"]), gymnasium.make("Cart-v0"), 0
    env.reset(seed=0)
    observation, _ = env.reset()
    for _ in range(6):  # the longest logged episode, for want of a time limit
        action = policy.act(observation)
        observation, reward, *_ = env.step(action)
        earned += reward
    assert 10 <= action[0] <= 20
    assert cart_run["return_mean"] == pytest.approx(earned)


def test_a_dictionary_acts_like_its_flat_vector_and_a_wrong_one_is_refused(cart_run):
    policy = Policy.load(cart_run["out"])
    for bad, message in [
        ({"gear": 1}, "no 'place'"),
        ({"gear": 1, "place": [1]}, "'place' has sh"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(bad)
    actions = policy.act({"gear": [3, 4], "place": [[1, 2], [5, 6]]})
    policy.reset()
    assert np.array_equal(actions, policy.act([[1, 2, 3], [5, 6, 4]]))


def test_data_whose_keys_differ_from_the_tasks_is_refused():
    with pytest.raises(InputError, match=r"'speed': 1.*but Cart-v0 has"):
        tiny_trainer(cart_logs(place=np.ones((10, 2)), speed=np.ones(10)), env=CART)


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_a_video_has_a_frame_for_each_step(name, cart_run, cli, tmp_path):
    import imageio.v2 as imageio

    status, out, err = cli(f"evaluate run --episodes 1 --device cpu --video {name} --json")
    assert status == 0, err
    assert json.loads(out)["video_return"] == pytest.approx(cart_run["return_mean"])
    with imageio.get_reader(tmp_path / name) as video:
        shades = [frame[..., :3].mean() for frame in video]
    assert shades == pytest.approx([0, 30, 60, 90, 120, 150], abs=4)


def test_the_camera_follows_a_robot_that_runs():
    pytest.importorskip("mujoco")
    from cdt_fast.evaluation.film import follow_the_robot

    runner, arm = (gymnasium.make(name).unwrapped for name in ("Walker2d-v5", "Reacher-v5"))
    follow_the_robot(runner)
    follow_the_robot(arm)
    assert runner.model.camera(runner.mujoco_renderer.camera_id).name == "track"
    assert arm.mujoco_renderer.camera_id == -1


def test_a_task_that_cannot_be_filmed_gets_one_error(cli, tmp_path):
    tiny_trainer("builtin:dosing", dataset_steps=100, steps=1, out="run", eval_episodes=0).fit()
    status, _, err = cli("evaluate run --episodes 1 --video a.gif")
    assert status == 1 and "could not be filmed" in err and "Traceback" not in err
    assert not list(tmp_path.glob("*.gif"))


def test_a_policy_file_cannot_name_a_module_to_import(cart_run):
    import dataclasses
    import sys

    from cdt_fast.training.task_choice import task_of_policy

    contents = dataclasses.replace(Policy.load(cart_run["out"]).contents, env="this:Cart-v0")
    with pytest.raises(InputError, match="no such task"):
        task_of_policy("run", contents, None)
    assert "this" not in sys.modules


def test_a_dosing_reward_is_its_own_rows_opening_times_strength():
    data = load_dataset("builtin:dosing", steps=5_020)
    np.testing.assert_allclose(data.rewards, data.actions[:, 0] * data.observations[:, 0], 1e-6)
    assert np.diff(data.episode_starts).tolist() == [50] * 100 + [20]
    by_episode = data.rewards[:5_000].reshape(100, 50)
    assert by_episode.mean(1).std() > 0.1 and by_episode.std(1).mean() > 0.1


def test_fewer_interim_episodes_leave_the_result_alone(tmp_path):
    flags = {"dataset_steps": 100, "steps": 2, "eval_every": 1, "eval_episodes": 3}
    results = []
    for count in (None, 1):
        out = tmp_path / str(count)
        results.append(
            tiny_trainer("builtin:dosing", interim_episodes=count, out=out, **flags).fit()
        )
        first = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
        assert (first["return_std"] == 0) == (count == 1)
    assert results[0]["return_mean"] == results[1]["return_mean"]
