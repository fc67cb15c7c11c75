import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from cdt_fast import Policy
from cdt_fast.engine.runtime import Runtime
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError
from tests.helpers import BACKENDS, episodes, runtime_for, tiny_trainer, write_hdf5
from tests.method.oracle_bridge import oracle_like

OBSERVATIONS = np.random.default_rng(0).standard_normal((12, 5))


@pytest.fixture
def run(logs, tmp_path):
    tiny_trainer(logs, steps=3, out=tmp_path / "run").fit()
    return tmp_path / "run"


def shaken(logs, **changes):
    trainer = tiny_trainer(logs, **changes)
    shake(trainer.engine.learner)
    return trainer


@pytest.mark.parametrize("backend", BACKENDS)
def test_acting_is_the_oracles_networks_on_a_sliding_window(backend, tmp_path, monkeypatch):
    arrays = episodes([12, 5])
    arrays["observations"] = 7 + 3 * arrays["observations"]
    arrays["actions"] = 10 + 4 * arrays["actions"]
    trainer = shaken(write_hdf5(tmp_path / "logs.hdf5", arrays))
    oracle = oracle_like(trainer.engine.learner)
    policy = Policy(trainer.policy().contents, runtime_for(backend, monkeypatch))
    policy.reset(target_return=30)

    low, high = arrays["actions"].min(0), arrays["actions"].max(0)
    states = (7 + OBSERVATIONS - arrays["observations"].mean(0)) / arrays["observations"].std(0)
    history = {"returns": np.zeros(12), "states": states, "actions": np.zeros((12, 3))}
    to_go = 30.0
    for t in range(12):
        history["returns"][t] = to_go / trainer.plan.data.returns_to_go.max()
        first = max(0, t - 3)
        window = {name: torch.from_numpy(x[first : t + 1]) for name, x in history.items()}
        window["first_step"] = first
        history["actions"][t] = oracle.actions(window)[-1].detach()
        reward = oracle.rewards(window, window["actions"])[-1].item()
        to_go -= arrays["rewards"].mean() + arrays["rewards"].std() * reward

        expected = low + (history["actions"][t] + 1) / 2 * (high - low)
        np.testing.assert_allclose(policy.act(7 + OBSERVATIONS[t]), expected, atol=1e-4)
        assert policy.estimated_return == pytest.approx(30 - to_go, abs=1e-4)


def test_the_graphed_path_serves_fewer_and_more_episodes(logs, monkeypatch):
    """With a graph that simply calls the function, so this runs without a GPU."""
    trainer, results = shaken(logs), []
    monkeypatch.setattr("cdt_fast.engine.graph.capture", lambda function, device: function)
    for graphed in (False, True):
        monkeypatch.setattr(Runtime, "taped", not graphed)
        monkeypatch.setattr(Runtime, "graphed", graphed)
        policy, actions = trainer.policy(), []
        for count in (3, 5):
            policy.reset()
            for step in range(7):
                actions.append(policy.act(OBSERVATIONS[step : step + count]))
                if step == 4:
                    policy.keep(np.arange(count) != 0)
                    count -= 1
        results.append(np.concatenate(actions))
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("count", [1, 700])
def test_a_later_episode_is_played_like_the_first(count, logs):
    policy, played = shaken(logs).policy(), []
    for sign in (1, -1, 1):
        policy.reset()
        played.append([policy.act(np.tile(sign * x, (count, 1))) for x in OBSERVATIONS[:6]])
    assert np.array_equal(played[0], played[2]) and not np.allclose(played[0], played[1])


def test_a_saved_policy_acts_like_the_trainers(logs, tmp_path):
    trainer = shaken(logs, steps=2, out=tmp_path / "run")
    trainer.fit()
    alone = (tmp_path / "run/policy.safetensors").rename(tmp_path / "moved.safetensors")
    live, loaded = trainer.policy(), Policy.load(alone)
    for observation in OBSERVATIONS:
        assert np.array_equal(live.act(observation), loaded.act(observation))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(clone, logs):
    trainer = shaken(logs)
    original, twin = trainer.policy(), trainer.policy()
    for observation in OBSERVATIONS[:6]:
        original.act(observation)
        twin.act(observation)
    copied = clone(original)
    for observation in OBSERVATIONS[6:]:
        original.act(-observation)
        assert np.array_equal(copied.act(observation), twin.act(observation))


def test_a_dt_policy_asks_for_its_reward(logs):
    policy = shaken(logs, variant="dt").policy()
    with pytest.raises(InputError, match="after each"):
        policy.observe(1.0)
    policy.act(OBSERVATIONS[0])
    with pytest.raises(InputError, match=r"policy\.observe\(reward\)"):
        policy.act(OBSERVATIONS[1])
    with pytest.raises(InputError, match="finite"):
        policy.observe(np.nan)
    policy.observe(1.0)
    assert policy.act(OBSERVATIONS[1]).shape == (3,)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros(4), r"shape \(4,\); expected \(5,\)"),
        (np.zeros((2, 5)), r"2 observation\(s\) for 1 episode"),
        ([0, 0, np.nan, 0, 0], r"observation\[2\] is nan"),
        (np.full(5, 3e38), "overflow"),
        ({"position": 1}, "array of numbers"),
    ],
)
@pytest.mark.parametrize("variant", ["cdt", "bc"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_observation_is_refused_and_harms_nothing(bad, message, variant, logs):
    trainer = shaken(logs, variant=variant)
    harmed, spared = trainer.policy(), trainer.policy()
    for observation in OBSERVATIONS[:6]:
        assert np.array_equal(harmed.act(observation), spared.act(observation))
        with pytest.raises(InputError, match=message):
            harmed.act(bad)


def test_a_sensor_that_was_constant_is_ignored_when_it_moves(tmp_path):
    arrays = episodes([30])
    arrays["observations"][:, 0] = 0.1
    arrays["observations"][::2, 0] = np.nextafter(np.float32(0.1), np.float32(1))
    arrays["observations"][:, 1] *= 1e-9  # small, but not constant
    trainer = shaken(write_hdf5(tmp_path / "logs.hdf5", arrays))
    still, moved, nudged = (
        trainer.policy().act([a, b, 0, 0, 0]) for a, b in [(0.1, 0), (0.2, 0), (0.1, 1e-9)]
    )
    assert np.array_equal(still, moved)
    assert not np.allclose(still, nudged, atol=1e-3)


def test_deploying_needs_only_torch_numpy_and_safetensors(run):
    absent = "triton envpool gymnasium mujoco tyro rich h5py matplotlib filelock platformdirs"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        f"from cdt_fast import Policy; print(Policy.load({str(run)!r}).act([0] * 5).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(3,)\n"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, header: header.update(version=4), "format version 4.*Upgrade"),
        (lambda tensors, header: header.update(kind="checkpoint"), "not a cdt_fast policy"),
        (lambda tensors, header: header.update(action_levels=[[0, 1]]), "header is damaged"),
        (lambda tensors, header: header["architecture"].update(heads=5), "header is damaged"),
        (lambda tensors, header: header["architecture"].update(layers=10**9), "header is damaged"),
        (lambda tensors, header: header["architecture"].update(time_steps=99), "embed.time"),
        (lambda tensors, header: tensors.pop("reward.head.bias"), "reward.head.bias is missing"),
        (lambda tensors, header: tensors["policy.head.bias"].fill_(np.nan), "not finite"),
    ],
)
def test_a_damaged_policy_file_is_refused(edit, message, run):
    path = run / "policy.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["cdt_fast"])
    edit(tensors, header)
    safetensors.torch.save_file(tensors, path, {"cdt_fast": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        Policy.load(run)


def test_a_cut_off_or_pickled_file_is_refused(run):
    path = run / "policy.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    torch.save({}, run / "model.pt")
    for name in ("policy.safetensors", "model.pt"):
        with pytest.raises(InputError, match=f"{name}: this is not a whole safetensors file"):
            Policy.load(run / name)


@pytest.mark.parametrize("source", ["mean", "zero"])
def test_a_constant_reward_source_acts_like_being_told_that_reward(source, logs):
    trainer = tiny_trainer(logs)
    shake(trainer.engine.learner)
    constant, told = trainer.policy(source), trainer.policy("true")
    for observation in trainer.plan.data.observations[:9]:
        np.testing.assert_allclose(constant.act(observation), told.act(observation), atol=1e-6)
        told.observe(trainer.plan.data.rewards.mean() if source == "mean" else 0)
    with pytest.raises(InputError, match="has no reward model"):
        tiny_trainer(logs, variant="dt").policy("model")
