from pathlib import Path

import h5py
import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data.store import Chunk, open_store
from cdt_fast.data.termination import Cause
from cdt_fast.data.writer import write_store
from tests.data.formats import VALUES, WRITERS, split, write_d3rlpy_2, write_minari
from tests.data.logs import EPISODE, LAST, NEVER, ROW, STEP, save
from tests.helpers import episodes

FELL, LATE = LAST & (EPISODE == 1), LAST & (EPISODE != 1)


def true_ends(source, **layout):
    data = load_dataset(source, **layout)
    return data.terminated.astype(int).tolist(), data.describe()["true_ends_from"]


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ({"terminals": FELL, "timeouts": LATE}, {}),
        ({"terminated": FELL, "truncated": LAST}, {}),
        ({"terminals": LAST, "timeouts": LATE}, {}),
        ({"done": LAST, "TimeLimit.truncated": LATE}, {}),
        ({"is_last": LAST, "is_terminal": FELL}, {}),
        ({"terminals": FELL, "episode_terminals": LAST}, {}),
        ({"episode": EPISODE, "terminated": FELL}, {}),
        ({"lot": EPISODE, "terminated": FELL, "done": STEP}, {"episode_column": "lot"}),
        ({"over": LAST, "truncated": LATE}, {"end_flags": "over"}),
    ],
)
def test_what_a_table_states_is_kept(flags, layout, name, tmp_path):
    assert true_ends(save(tmp_path / name, **flags), **layout) == ([0, 1, 0], "stated")


def test_ends_follow_their_episodes_into_another_order(tmp_path):
    flags = {"terminated": ROW == 11, "episode": EPISODE, "step": STEP}
    assert true_ends(save(tmp_path / "log.csv", ROW[::-1], **flags))[0] == [1, 0, 0]


def test_only_the_last_piece_of_a_cut_episode_can_truly_end(tmp_path):
    path = save(tmp_path / "log.csv", terminals=FELL, timeouts=LATE)
    assert true_ends(path, episode_steps=6)[0] == [0, 0, 0, 1, 0, 0]
    assert true_ends(save(path, done=NEVER), episode_steps=20, true_ends="all")[0] == [0, 0]


def test_formats_that_list_episodes_keep_their_flags(tmp_path):
    arrays = episodes([4, 4, 4])
    write_d3rlpy_2(path := tmp_path / "log.h5", arrays)
    with h5py.File(path, "r+") as file:
        file["terminated_1"][()] = True
    assert true_ends(path) == ([0, 1, 0], "stated")
    assert true_ends(write_minari(tmp_path / "minari", arrays)) == ([1, 1, 1], "stated")
    listed = split(arrays)
    listed[2]["terminals"] = np.zeros(4, bool)
    assert true_ends(listed) == ([1, 1, 0], "stated")


def unstated(lengths, by, rewards=1.0):
    arrays = episodes(lengths)
    ends = arrays.pop("terminals")
    arrays["rewards"] = np.where(ends, *np.broadcast_to(rewards, 2)).astype(float)
    return arrays | {by: np.cumsum(ends) - ends if by == "episode" else ends}


LIMITED, UNEVEN, AT_GOAL, COSTLY_END = [9, 5, 9, 7, 9], [6, 5, 9, 7, 8], -1.0, (-2.0, -1.0)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (unstated(LIMITED, "done"), [0, 1, 0, 1, 0]),
        (unstated(LIMITED, "episode"), [0, 1, 0, 1, 0]),
        (unstated(LIMITED, "terminals", COSTLY_END), [0, 1, 0, 1, 0]),
        (unstated(UNEVEN, "done"), [1, 1, 1, 1, 1]),
        (unstated(UNEVEN, "episode"), [0, 0, 0, 0, 0]),
        (unstated(LIMITED, "done", COSTLY_END), [0, 0, 0, 0, 0]),
        (unstated(LIMITED, "done", AT_GOAL), [0, 1, 0, 1, 0]),
        (unstated([9, 9, 9], "done"), [0, 0, 0]),
        (unstated([9, 9, 9, 4], "episode"), [0, 0, 0, 0]),
    ],
)
def test_the_rule_for_sources_that_do_not_say(log, expected):
    assert true_ends(log) == (expected, "inferred")


@pytest.mark.parametrize(
    ("choice", "expected"), [("all", [1] * 5), ("early", [1, 1, 0, 1, 1]), ("none", [0] * 5)]
)
def test_the_user_overrules_the_rule_and_the_fingerprint_stays(choice, expected):
    log = unstated(UNEVEN, "done", COSTLY_END)
    assert true_ends(log, true_ends=choice) == (expected, "--true-ends")
    assert load_dataset(log, true_ends=choice).fingerprint == load_dataset(log).fingerprint


def causes(source, **layout):
    return [Cause(x).name for x in load_dataset(source, **layout).end_causes]


def test_each_end_keeps_its_cause(tmp_path):
    path = save(tmp_path / "log.csv", terminals=FELL, timeouts=LAST & (EPISODE == 0))
    assert causes(path) == ["TIMEOUT", "HORIZON", "CUT"]
    assert causes(path, episode_steps=6)[:4] == ["CUT", "TIMEOUT", "CUT", "HORIZON"]
    assert causes(unstated(LIMITED, "done"))[:2] == ["TIMEOUT", "TERMINATED"]
    assert causes(unstated(LIMITED, "done", COSTLY_END))[:2] == ["TIMEOUT", "UNKNOWN"]
    assert causes(unstated(LIMITED, "done", COSTLY_END), ends_are="failures")[1] == "FAILURE"
    assert causes(unstated(LIMITED, "done", COSTLY_END), ends_are="goals")[1] == "TERMINATED"
    assert causes(unstated(LIMITED, "terminals", COSTLY_END))[:2] == ["TIMEOUT", "FAILURE"]
    assert causes(unstated(LIMITED, "terminals", AT_GOAL))[:2] == ["TIMEOUT", "TERMINATED"]
    assert causes(unstated(UNEVEN, "episode"))[:2] == ["EARLY", "EARLY"]


@pytest.mark.parametrize("by", ["terminals", "done", "episode"])
@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_one_step_is_no_time_limit(by, reward):
    log = unstated([1] * 30, by)
    log["rewards"] *= reward * np.linspace(1, 2, 30)
    data = load_dataset(log, one_step_episodes=True)
    assert data.terminated[:-1].all()
    assert data.terminated[-1] == (by != "episode")  # there the log just stops


def batches(lengths, paid):
    rng, log = np.random.default_rng(0), unstated(lengths, "episode")
    log["rewards"] = -rng.uniform(1, 2, sum(lengths))
    log["rewards"][np.cumsum(lengths) - 1] += paid * (rng.random(len(lengths)) < 0.5)
    return log


@pytest.mark.parametrize("lengths", [[20] * 60, [2] * 60, range(10, 70)])
@pytest.mark.parametrize("paid", [90, -9, 0])
def test_a_last_row_that_pays_for_its_episode_is_told_from_a_truncation(lengths, paid):
    data = load_dataset(batches(lengths, paid), keep_extremes=True)
    assert not data.terminated.any()
    last_rows = np.cumsum(lengths)[:-1] - 1  # but for the one at which the log stops
    assert data.payout_rows[:59].tolist() == last_rows.tolist() * bool(paid)
    assert any("pay out" in remark for remark in data.remarks()) == bool(paid)


def test_a_payout_counts_however_its_episode_is_ended():
    log = batches([20] * 60, 90)
    episode, last = log.pop("episode"), np.arange(19, 1_200, 20)
    for more, layout in (
        ({"timeouts": np.isin(np.arange(1_200), last)}, {}),
        ({"at": np.arange(1_200) + 50 * episode}, {"time_column": "at"}),
        ({}, {"episode_steps": 20}),
    ):
        data = load_dataset(log | more, keep_extremes=True, **layout)
        assert data.payout_rows.tolist() == last.tolist()


def test_a_recorder_may_state_its_ends(tmp_path):
    arrays = episodes([4, 4, 4])
    causes = [Cause.TIMEOUT, Cause.TERMINATED, Cause.TIMEOUT]
    write_store(tmp_path, "x", [Chunk(*(arrays[name] for name in VALUES), [4, 8, 12], causes)])
    data = open_store(tmp_path, "x")
    assert data.terminated.tolist() == [False, True, False]
    assert [chunk.causes[0] >= Cause.TERMINATED for chunk in data.episodes()] == [0, 1, 0]


def test_a_version_1_store_is_read_as_a_log_with_a_done_flag():
    data = open_store(Path(__file__).parents[1] / "formats/v1/store", "v1")
    done = np.isin(np.arange(len(data.rewards)) + 1, data.episode_starts)
    again = load_dataset({name: getattr(data, name) for name in VALUES} | {"done": done})
    assert again.fingerprint == data.fingerprint
    assert data.terminated.any()
    assert np.array_equal(data.terminated, again.terminated)
    assert data.action_levels == again.action_levels


@pytest.mark.parametrize("name", ["flat.hdf5", "plain.npz", "table.csv", "lists.parquet"])
def test_levels_are_the_same_in_every_format(name, tmp_path):
    arrays = episodes([20, 16])
    arrays["actions"] = np.stack([ROW // 30, ROW % 3 * 50, ROW * 7 % 100], 1)
    WRITERS[name](tmp_path / name, arrays)
    assert load_dataset(tmp_path / name).action_levels == ((0, 1), (0, 50, 100), ())
    assert load_dataset(tmp_path / name, continuous_actions=True).action_levels == ((), (), ())


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (ROW % 3 / 2, (0, 0.5, 1)),
        (np.array([20.0, 35.5, 20.0, 50.0])[ROW // 9], ()),
        (41 + ROW % 3, ()),
        (np.where(ROW == 7, 37.2, ROW % 2 * 100), (0, 100)),
        (0 * ROW, ()),
        (np.where(ROW % 2, "ON", "off"), (0, 1)),
        (np.where(ROW % 2, "Open", "Closed"), (0, 1)),
        (ROW % 2 == 0, (0, 1)),
    ],
)
def test_a_switch_has_levels_and_a_seldom_moved_valve_has_none(column, levels, tmp_path):
    for name in ("log.csv", "log.parquet"):
        path = save(tmp_path / name, action_b=column, done=LAST)
        assert load_dataset(path).action_levels == ((), levels)
    log = {"obs": ROW / 7, "action": column, "reward": ROW / 9, "done": LAST}
    assert load_dataset(log).action_levels == (levels,)
