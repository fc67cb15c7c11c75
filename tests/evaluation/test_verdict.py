import json

import numpy as np
import pytest

from cdt_fast import Policy, judge, load_dataset
from cdt_fast.data.holdout import hold_out
from cdt_fast.data.spec import Space
from cdt_fast.evaluation import off_policy
from cdt_fast.evaluation.dynamics import DynamicsModel
from cdt_fast.evaluation.verdict import _interval
from tests.helpers import tiny_trainer


def play(gain, noise=0.0, count=1, steps=2_000, delay=0, edge=np.inf, seed=0):
    """Episodes of a level under a wandering load. Past an `edge` they end, and each step pays 1."""
    rng, rows = np.random.default_rng(seed), []
    (level, load), waiting = np.zeros((2, count)), [np.zeros(count)] * delay
    for _ in range(steps):
        readings = np.column_stack([level, load])
        action = (-gain * level + noise * rng.normal(size=count)).clip(-2, 2)
        reward = -(level**2) - 0.05 * action**2 if edge == np.inf else np.ones(count)
        waiting.append(action)
        level = 0.9 * level + 0.2 * waiting.pop(0) + 0.1 * load
        load = 0.8 * load + 0.6 * rng.normal(size=count)
        rows.append((readings, action[:, None], reward, np.abs(level) > edge))
    names = "observations", "actions", "rewards", "terminations"
    arrays = [np.stack(x, 1) for x in zip(*rows, strict=True)]
    lengths = np.where(arrays[3].any(1), arrays[3].argmax(1) + 1, steps)
    return [
        {name: x[i, :length] for name, x in zip(names, arrays, strict=True)}
        | {"truncations": np.arange(length) == steps - 1}
        for i, length in enumerate(lengths)
    ]


def mean_return(episodes):
    return np.mean([x["rewards"].sum() for x in episodes])


def controller(log, act):
    class Written(Policy):
        def act(self, observations):
            return act(observations)

    policy = tiny_trainer(log, variant="bc", holdout=0).policy()
    return Written(policy.contents, policy.runtime)


def judged(log, gain):
    return judge(controller(log, lambda x: (-gain * x[:, :1]).clip(-2, 2)), log)


def test_the_logged_actions_give_back_the_log():
    log = load_dataset(play(0.5, 0.5, count=10, steps=100))
    sample = off_policy.sample_of(log, log)
    actions = iter(log.actions.reshape(10, 100, 1).swapaxes(0, 1))
    model, places = DynamicsModel(log, sample, Space(1)), sample.starts[:-1]
    readings, past = model.readings[places], model.pasts[places]
    for time, action in enumerate(actions):
        assert readings == pytest.approx(log.observations[places + time], abs=1e-4)
        readings, past, rewards, *_ = model.step(places % 7, places + time, readings, past, action)
        assert rewards == pytest.approx(log.rewards[places + time], abs=1e-4)


@pytest.mark.parametrize(
    ("gain", "delay", "word"),
    [(2, 0, "better"), (0, 0, "worse"), (0.45, 0, "unclear"), (2, 6, "worse")],
)
def test_the_estimate_is_what_a_controller_really_earns(gain, delay, word):
    """The gain that is best with no dead time makes the plant swing with one."""
    log = load_dataset(play(0.5, 0.4, steps=4_000, delay=delay))
    facts = judged(log, gain)
    true = mean_return(play(gain, count=100, steps=500, delay=delay, seed=1)) / 500
    low, high = facts["estimated_reward_interval"]
    swings_past_the_log = delay > 0  # the model keeps to the logged range, so it is too kind
    assert facts["verdict"] == word and true < high and (low < true or swings_past_the_log)
    assert facts["estimated_reward_mean"] == pytest.approx(true, rel=0.25)
    assert facts["logged_reward_mean"] == pytest.approx(log.rewards.mean())
    best = np.sort(log.rewards.reshape(20, 200).mean(1))[-2:].mean()
    assert facts["logged_best_reward_mean"] == pytest.approx(best)


def test_an_interval_stays_under_the_best_reward_and_leans_toward_worse():
    assert _interval(-20, 25, ceiling=0) == pytest.approx((-69.8, -5.73), rel=1e-3)
    assert _interval(1, 0.01, ceiling=9) == pytest.approx((0.99, 1.01), rel=1e-4)
    assert _interval(-1e-9, 1, ceiling=0) == pytest.approx((-1, 0), abs=1e-6)


def test_a_policy_that_falls_sooner_is_worse_though_each_step_pays_the_same():
    episodes = play(0.5, 0.5, count=100, steps=60, edge=0.5)
    log = load_dataset(episodes)
    for gain, word in ((1.5, "better"), (-0.3, "worse")):
        facts, true = judged(log, gain), mean_return(play(gain, count=500, steps=60, edge=0.5))
        assert facts["verdict"] == word and facts["logged_reward_mean"] == 1
        assert facts["estimated_reward_mean"] == pytest.approx(true / mean_return(episodes), 0.15)


def test_a_swinging_pendulum_keeps_its_energy_in_the_model():
    log = load_dataset("builtin:pendulum", steps=6_000)
    facts = judge(controller(log, lambda x: np.zeros((len(x), 1))), log)
    assert facts["estimated_reward_mean"] == pytest.approx(log.rewards.mean(), rel=0.06)


def test_in_one_step_episodes_the_logged_action_is_no_history():
    readings, actions = np.random.default_rng(0).uniform(-1, 1, (2, 1_500, 1))
    arrays = {"observations": readings, "actions": actions, "terminals": np.ones(1_500, bool)}
    log = load_dataset(arrays | {"rewards": -((actions - readings) ** 2)}, one_step_episodes=True)
    assert judged(log, -0.5)["estimated_reward_mean"] == pytest.approx(-1 / 12, rel=0.1)


def test_units_and_constant_readings_change_nothing():
    (plain,) = play(0.5, 0.4)
    readings = np.column_stack([plain["observations"] * [1e3, 1e-4] + [5e3, 0], np.ones(2_000)])
    odd = load_dataset(plain | {"observations": readings, "rewards": 1e-6 * plain["rewards"]})
    facts = judge(controller(odd, lambda x: ((5e3 - x[:, :1]) / 1e3).clip(-2, 2)), odd)
    expected = judged(load_dataset(plain), 1)["estimated_reward_mean"]
    assert facts["estimated_reward_mean"] == pytest.approx(1e-6 * expected, rel=0.02)


def changed(**arrays):
    (log,) = play(0.5, 0.4)
    return log | {name: make(log) for name, make in arrays.items()}


def intricate():
    """Each reading follows from the last by a rule that is too fine for the model."""
    actions = np.random.default_rng(0).uniform(-1, 1, (2_000, 1))
    readings = np.zeros((2_000, 2))
    readings[1:, 0] = np.sin(30 * actions[:-1, 0])
    return [{"observations": readings, "actions": actions, "rewards": readings[:, 0]}]


def tripping():
    """Each step costs about 1, and the last before a trip costs most."""
    logs = play(0, 0.4, count=300, steps=100, edge=1.3)
    return [x | {"rewards": -1 - np.square(x["observations"][:, 0])} for x in logs]


def ending_by_chance():
    lengths = np.random.default_rng(0).integers(20, 60, 60)
    log = changed(terminations=lambda _: np.isin(np.arange(2_000), np.cumsum(lengths)))
    return log | {"truncations": np.arange(2_000) == 1_999}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: play(0.5, 0.4, steps=900), "only 900 step(s) in 1 episode(s)"),
        (lambda: play(0.5, 0.4, count=2, steps=900), "and it takes 1,000 in 3"),
        (lambda: play(0.5), "always has the same action"),
        (lambda: play(0.2, 0.01), "far from all that the log shows"),
        (lambda: changed(rewards=lambda _: np.ones(2_000)), "all equal"),
        (lambda: changed(rewards=lambda x: x["rewards"][::-1]), "explain only"),
        (lambda: changed(observations=lambda x: x["observations"].repeat(50, 1)), "101 readings"),
        (intricate, "too intricate"),
        (ending_by_chance, "cannot foresee when"),
        (tripping, "would favour failing"),
        (lambda: play(0, 0.4, count=8, steps=900, edge=1.3), "10 such ends"),
    ],
)
def test_a_log_that_cannot_support_an_estimate_gives_none_and_says_why(make, reason):
    facts = judged(load_dataset(make()), 2)
    assert reason in facts["verdict_reason"] and facts["verdict"] == "none"
    assert facts["estimated_reward_mean"] is facts["estimated_reward_interval"] is None


def test_a_sample_is_bounded_spread_out_and_only_of_held_out_steps():
    rows = np.arange(600_000.0)
    arrays = {"observations": rows[:, None], "actions": np.sin(rows)[:, None], "rewards": rows}
    log = load_dataset(arrays, episode_steps=10**6)
    split = hold_out(log, 0.1, 500)
    for part in (log, split):
        used = off_policy.sample_of(log, part).rows
        assert 20_000 <= len(used) <= 21_000 and np.diff([0, *used, 600_000]).max() < 90_000
    assert set(np.searchsorted(split.episode_starts, used, "right") - 1) <= set(split.held_out)


def write_csv(path, episode):
    table = np.column_stack([episode["observations"], episode["actions"], -episode["rewards"]])
    table = np.column_stack([np.arange(len(table)), table])
    np.savetxt(path, table, "%.6f", ",", header="at,level,load,valve,loss", comments="")


TRAIN = (
    "train --dataset may.csv --time-column at --observation-columns level load --action-columns "
    "valve --variant cdt-v --holdout 0.4 --steps 100 --width 16 --layers 1 --context 2 "
    "--batch-size 32 --learning-rate 0.01 --device cpu --critic-steps 1500"
)


def test_a_run_ends_with_its_verdict_and_new_logs_are_read_as_its_own(cli, tmp_path, no_plots):
    for seed, name in enumerate(("may", "june", "july")):
        write_csv(
            tmp_path / f"{name}.csv", *play(0.3, 0.7, steps=1_200 if seed else 4_000, seed=seed)
        )
    status, out, _ = cli(f"{TRAIN} --cost-column loss --out right")
    summary = json.loads((tmp_path / "right/summary.json").read_text())
    assert status == 0 and out.splitlines()[-2].startswith("Verdict: better than the log.")
    assert summary["estimated_reward_interval"][0] > summary["logged_reward_mean"]
    assert "1,600 held-out steps" in summary["verdict_reason"]

    facts = json.loads(cli("evaluate right --dataset june.csv july.csv --json")[1])
    assert (facts["verdict"], facts["trained_on_these_data"]) == ("better", False)
    assert "2,400 logged steps" in facts["verdict_reason"]
    assert judge("right/policy.safetensors", ["june.csv", "july.csv"]).items() <= facts.items()
    assert "the very data that the run trained on" in cli("evaluate right --dataset may.csv")[1]

    cli(f"{TRAIN} --reward-column loss --out wrong")
    assert "worse than the log" in cli("evaluate wrong --dataset june.csv --cost-column loss")[1]


def test_a_run_with_too_little_held_out_says_so_in_its_summary(logs, tmp_path, no_plots):
    for share, reason in ((0, "Nothing was held out"), (None, "Training held out only")):
        summary = tiny_trainer(logs, steps=1, holdout=share, out=tmp_path / str(share)).fit()
        assert summary["estimated_reward_mean"] is None and reason in summary["verdict_reason"]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--cost-column loss", "name the logs with --dataset"),
        ("--dataset a.csv --video a.mp4", "--video is for a simulator"),
        ("--dataset a.csv --target-returns 1 2", "one target at a time"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(cli, flags, error):
    status, _, said = cli(f"evaluate run {flags}")
    assert status == 2 and error in said
