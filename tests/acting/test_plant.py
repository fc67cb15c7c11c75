"""Overrides, unfamiliar readings, levels, and logged steps seen as acting sees them."""

import dataclasses

import numpy as np
import pytest

from cdt_fast import Policy, load_dataset
from cdt_fast.acting.logged import logged_windows
from cdt_fast.acting.matching import matched
from cdt_fast.acting.policy_file import save_policy_file
from cdt_fast.acting.tensor_file import load_header
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.engine.selfcheck import shake
from cdt_fast.envs.tasks import PAPER_TASKS
from cdt_fast.errors import InputError
from cdt_fast.training.normalisation import fit_normalisation
from tests.helpers import episodes, tiny_trainer

SENSORS, MOTORS = ("heat", "level", "lid"), ("valve", "heater", "fan")
FAN = np.float32([0.1, 0.7, 2.3])


def plant_log(lengths=(9, 9, 9, 5, 9), seed=0):
    """A lid that never opens, a valve, an on/off heater and a fan with three speeds."""
    arrays, rng = episodes(lengths, 3, 3, seed), np.random.default_rng(seed)
    arrays["observations"] = arrays["observations"] * [5, 0.1, 0] + [70, 1, 0.3]
    arrays["actions"][:, 0] = 40 + 30 * arrays["actions"][:, 0]
    arrays["actions"][:, 1] = rng.integers(2, size=sum(lengths))
    arrays["actions"][:, 2] = rng.choice(FAN, sum(lengths))
    return arrays


def named(arrays, order=slice(None)):
    pairs = ("observations", SENSORS), ("actions", MOTORS)
    parts = {x: dict(zip(names, arrays[x].T, strict=True)) for x, names in pairs}
    layout = {f"{x[:-1]}_columns": [f"{x}/{name}" for name in names[order]] for x, names in pairs}
    return load_dataset(arrays | parts, **layout)


def shaken(**flags):
    trainer = tiny_trainer(named(plant_log()), **flags)
    shake(trainer.engine.learner)
    return trainer


@pytest.fixture
def policy():
    return shaken().policy()


class Watched:
    """Stands in for a policy's networks, and keeps the windows that its policy network reads."""

    def __init__(self, policy):
        self.actor, self.windows, policy._actor = policy._actor, [], self

    def __call__(self, role, window, steps, first_step):
        self.windows += [window[0, -steps:].copy()] * (role == "policy")
        return self.actor(role, window, steps, first_step)


@pytest.mark.parametrize("told", ["always", "of overrides"])
@pytest.mark.parametrize("variant", ["cdt", "dt"])
def test_with_a_third_overridden_the_history_is_that_of_the_log(variant, told):
    trainer, log = shaken(variant=variant), plant_log([9], seed=1)
    policy, applied = trainer.policy(), None
    watched, overrides = Watched(policy), np.float32([[900, 0.5, 0.7], [33, 1, -4], [50, 0, 0]])
    for t, observation in enumerate(log["observations"]):
        action = policy.act(observation, applied)
        log["actions"][t] = overrides[t // 3] if t % 3 == 1 else action
        applied = log["actions"][t] if t % 3 == 1 or told == "always" else None
        policy.observe(log["rewards"][t])

    data, contents = load_dataset(log, keep_extremes=True), policy.contents
    batch = empty_batch(contents.spec, dataclasses.replace(trainer.plan.settings, batch_size=200))
    HostSampler(data, contents.scaling, batch).fill(0, 0)
    rewards = data.rewards if variant == "dt" else policy.estimate_rewards(data)
    to_go = (policy.target_return - (rewards.cumsum() - rewards)) / contents.scaling.return_scale
    for t, window in enumerate(watched.windows):
        first, steps = max(t - 3, 0), len(window)
        drawn = batch.first_steps.tolist().index(first)
        assert np.array_equal(window[:, 1:4], batch.observations[drawn, :steps])
        assert np.array_equal(window[:-1, 4:], batch.actions[drawn, : steps - 1])
        np.testing.assert_allclose(window[:, 0], to_go[first : t + 1], atol=1e-5)


def test_a_logged_action_is_scored_by_the_reward_model_itself(policy):
    data = named(plant_log([4], seed=1))
    (windows,) = logged_windows(policy.contents, data, np.zeros(1, int))
    expected = policy.contents.scaling.user_rewards(policy._actor.predict(windows.batch)[1][0])
    np.testing.assert_allclose(policy.estimate_rewards(data), expected, atol=1e-4)


def test_episodes_side_by_side_take_labelled_overrides_like_single_ones(policy):
    log, alone = plant_log([18], seed=1), [shaken().policy() for _ in range(3)]
    steps = zip(*(log[x].reshape(6, 3, 3) for x in ("observations", "actions")), strict=True)
    for observations, applied in steps:
        labelled = dict(zip(MOTORS[::-1], applied.T[::-1], strict=True)) | {"note": "manual"}
        expected = [x.act(*row) for x, *row in zip(alone, observations, applied, strict=True)]
        np.testing.assert_allclose(policy.act(observations, labelled), expected, atol=1e-3)
    expected = [x.estimated_return for x in alone]
    np.testing.assert_allclose(policy.estimated_return, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("observation", "applied", "message"),
    [
        ([70, 1, 0.3], [1, 2], r"applied action has shape \(2,\); expected \(3,\)"),
        ([70, 1, 0.3], [1, np.inf, 2], r"applied\[1\] is inf"),
        ([70, 1, 0.3], {"valve": 1, "fan": 1}, "applied action has no 'heater'"),
        ([70, 1, 0.3], "open", "applied action must be an array of numbers"),
        ([70, 3e38, 0.3], [20, 1, 0.1], "overflow"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_refused_step_amends_nothing(observation, applied, message, policy):
    spared = shaken().policy()
    for good in plant_log()["observations"][:3]:
        assert np.array_equal(policy.act(good), spared.act(good))
        with pytest.raises(InputError, match=message):
            policy.act(observation, applied)
        assert policy.unfamiliar == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_readings_far_outside_the_data_are_named(has_ranges, policy, tmp_path):
    older = dataclasses.replace(policy.contents, observation_ranges=())
    save_policy_file(tmp_path / "policy", policy.contents if has_ranges else older)
    policy, logged = Policy.load(tmp_path / "policy"), plant_log()["observations"]
    assert policy.unfamiliar == []
    policy.act(logged)
    assert policy.unfamiliar == [[]] * len(logged)

    policy.reset()
    rounded = np.nextafter(np.float32(0.3), np.float32(1))
    readings = np.float32([[120, 1, 0.3], [70, 1, rounded], [70, 0, 0.3001]])
    policy.act(readings)
    readings[:] = 0  # the caller's buffer is its own again
    assert policy.unfamiliar == [["heat"], [], ["level", "lid"]]
    policy.keep([False, False, True])
    assert policy.unfamiliar == [["level", "lid"]]
    policy.reset()
    assert policy.unfamiliar == []
    policy.act({"lid": 0.3, "level": 1, "heat": 20})
    assert policy.unfamiliar == ["heat"]


def test_a_rare_reading_is_familiar():
    arrays = episodes([400])
    arrays["observations"][:, 2] = np.arange(400) % 200 == 7  # 14 deviations from the mean
    policy = tiny_trainer(arrays).policy()
    policy.act([[0, 0, 1, 0, 0], [0, 0, 1.3, 0, 0]])
    assert policy.unfamiliar == [[], ["observation[2]"]]


def test_an_actuator_gets_its_nearest_level(policy):
    assert policy.action_levels == ((), (0, 1), tuple(FAN.tolist()))
    spec = policy.contents.spec
    spec = spec._replace(action=dataclasses.replace(spec.action, levels=()))
    scaling = dataclasses.replace(policy.contents.scaling, spec=spec)
    free = Policy(dataclasses.replace(policy.contents, scaling=scaling), policy.runtime)
    free.contents.weights["policy.head.bias"].zero_()
    observations, given = plant_log([600], seed=1)["observations"].reshape(6, 100, 3), []
    for rows in observations:
        between = free.act(rows, given[-1] if given else None)
        given.append(policy.act(rows))
        fan = FAN[np.abs(between[:, 2:] - FAN).argmin(1)]
        assert np.array_equal(given[-1].T, [between[:, 0], between[:, 1].round(), fan])
    assert len(np.unique(np.array(given)[..., 2])) > 1


def test_levels_outlast_a_tasks_bounds_but_not_the_papers_tasks():
    data, papers = load_dataset(plant_log()), PAPER_TASKS["hopper"]
    own = dataclasses.replace(papers, target_return=None, action_high=(99, 9, 0.5))
    own, papers = (fit_normalisation(data, x).scaling.spec.action.levels for x in (own, papers))
    assert (own, papers) == (((), (0, 1), (FAN[0], 0.5)), ())


def test_a_release_that_knows_no_levels_refuses_the_file(policy, tmp_path):
    save_policy_file(tmp_path / "policy", policy.contents)
    with pytest.raises(InputError, match="Upgrade"):
        load_header(tmp_path / "policy", "policy", version=1)


def test_new_logs_are_matched_by_name(policy):
    log = plant_log(seed=1)
    usual, backwards = named(log), named(log, slice(None, None, -1))
    assert not np.array_equal(usual.observations, backwards.observations)
    for source in (backwards, log):
        assert np.array_equal(policy.estimate_rewards(source), policy.estimate_rewards(usual))
    assert matched(policy.contents, backwards).describe() == usual.describe()

    with pytest.raises(InputError, match=r"needs the observation\(s\) lid, and those read are"):
        policy.estimate_rewards(named(log, slice(2)))
    with pytest.raises(InputError, match="observations are 5, and the policy's are 3: heat"):
        policy.estimate_rewards(episodes([9]))
    with pytest.raises(InputError, match="dt policy has no reward model"):
        shaken(variant="dt").policy().estimate_rewards(usual)
