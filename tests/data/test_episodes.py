import pickle

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.formats import split
from tests.data.logs import (
    ACTIONS,
    EPISODE,
    LAST,
    NEVER,
    OBS,
    REWARDS,
    ROW,
    STEP,
    THREE,
    VALUES,
    assert_is_the_log,
    lengths,
    save,
)
from tests.helpers import episodes, write_hdf5

IN_TURN = np.lexsort((EPISODE, STEP))  # the three episodes ran side by side
NAMES = np.array(["run c", "run a", "run b"])[EPISODE]
CLOCK = (np.datetime64("2024-03-01T08:00:00") + ROW).astype(str)


@pytest.fixture(params=["csv", "parquet", "npz", "h5", "pkl"])
def log(request, tmp_path):
    def log(rows=slice(None), **more):
        path = tmp_path / f"log.{request.param}"
        arrays = {name: x[rows] for name, x in (VALUES | more).items()}
        if request.param == "npz":
            np.savez(path, **arrays)
        elif request.param == "h5":
            write_hdf5(
                path, {k: x.astype("S") if x.dtype.kind == "U" else x for k, x in arrays.items()}
            )
        elif request.param == "pkl":
            path.write_bytes(pickle.dumps(arrays))
        else:
            save(path, rows, **more)
        return path

    return log


AGREEING = {
    "each flag has some ends": {"dones": ROW == 11, "timeouts": LAST & (ROW > 11)},
    "a flag that is never up": {"done": NEVER, "episode_id": NAMES},
    "a flag and a coarser episode": {"done": ROW == 11, "episode": ROW // 24},
    "a flag held to the end": {"next.done": STEP >= 10, "episode_index": EPISODE},
    "start flags": {"episode_starts": STEP == 0},
    "a count alone": {"timestep": STEP + 1},
    "time limits that only the count shows": {"terminals": ROW == 11, "step": STEP},
    "a count of the whole log": {"done": LAST, "step": ROW},
    "numbers used again": {"episode": EPISODE % 2, "step": STEP},
    "phases of a recipe": {"episode": EPISODE, "step": np.digitize(STEP, [2, 9])},
    "a change of shift": {"done": LAST, "step": STEP, "worker": ROW // 17},
    "a clock put back": {"done": LAST, "time": ROW - 5 * (ROW > 15)},
    "a reading called env": {"done": LAST, "env": 20.25 + ROW % 5},
    "a temperature": {"done": LAST, "T": -ROW},
}


@pytest.mark.parametrize("name", AGREEING)
def test_evidence_that_agrees_needs_no_flag(name, log):
    assert_is_the_log(log(**AGREEING[name]))


ORDERS = {
    "workers": (IN_TURN, {"env_id": EPISODE, "done": LAST}),
    "workers with one numbering": (IN_TURN, {"env_id": EPISODE, "episode": 0 * ROW}),
    "machines that count on": (IN_TURN, {"machine": NAMES, "step": STEP + 9, "done": LAST}),
    "episodes and flags": (IN_TURN, {"episode": NAMES, "done": LAST}),
    "episodes and a count": (IN_TURN, {"episode": EPISODE, "step": STEP}),
    "newest first": (ROW[::-1], {"step": STEP, "done": LAST}),
    "shuffled": (ROW * 7 % 36, {"episode": EPISODE, "step": STEP}),
}


@pytest.mark.parametrize("name", ORDERS)
def test_rows_are_put_in_order_and_that_is_said(name, log):
    rows, columns = ORDERS[name]
    data = assert_is_the_log(log(rows, **columns))
    assert any("put in order" in remark for remark in data.remarks())


def test_naming_the_flag_does_not_mix_parallel_episodes(log):
    assert_is_the_log(log(IN_TURN, episode=EPISODE, done=LAST), end_flags="done")


CONFLICTS = {
    "a goal flag": (
        ROW,
        {"terminals": STEP >= 8, "timeouts": LAST},
        "terminals: this flag leaves 9 of 12 episodes with one step.*--end-flags",
        {"end_flags": "timeouts"},
    ),
    "a flag a row late": (
        ROW,
        {"done": np.isin(ROW, [12, 24]), "episode": EPISODE},
        "done: this flag leaves 2 .*--episode-column episode",
        {"episode_column": "episode"},
    ),
    "starts called done": (ROW, {"done": STEP == 0}, "--start-flags done", {"start_flags": "done"}),
    "a flag in mid-count": (
        ROW,
        {"done": STEP == 5, "step": STEP},
        "by done, an episode begins here, but step counts on.*--end-flags none",
        {"end_flags": "none"},
    ),
    "a count within episodes": (
        ROW,
        {"episode": EPISODE, "step": STEP % 4},
        "episode stays the same.*--episode-column episode",
        {"episode_column": "episode"},
    ),
    "a number for each row": (
        ROW,
        {"episode": ROW, "done": LAST, "step": STEP},
        "episode: it changes on every row.*--end-flags",
        {"end_flags": "done"},
    ),
    "workers by another name": (
        IN_TURN,
        {"line": EPISODE, "done": LAST, "step": STEP},
        "step: the count repeats.*--worker-column",
        {"worker_column": "line"},
    ),
    "a worker who takes over": (
        ROW,
        {"episode": EPISODE, "worker": ROW // 17},
        "worker: it changes within an episode.*--worker-column none",
        {"worker_column": "none"},
    ),
    "episodes in turn": (
        IN_TURN,
        {"episode": EPISODE, "tick": STEP},
        "this episode began earlier.*--step-column",
        {"step_column": "tick"},
    ),
    "times that fall": (
        ROW[::-1],
        {"episode": EPISODE, "timestamp": 1.7e9 + ROW},
        "time runs backwards.*--step-column 'timestamp'",
        {"step_column": "timestamp"},
    ),
}


@pytest.mark.parametrize("name", CONFLICTS)
def test_a_conflict_is_named_and_its_advice_leads_to_the_episodes(name, log):
    rows, columns, message, advice = CONFLICTS[name]
    path = log(rows, **columns)
    with pytest.raises(InputError, match=rf"log\.\w+, (row|line) \d+.*{message}"):
        load_dataset(path)
    assert_is_the_log(path, **advice)


def test_dates_in_text_show_the_order(tmp_path):
    path = save(tmp_path / "log.csv", ROW[::-1], episode=EPISODE, time=CLOCK)
    with pytest.raises(InputError, match="line 3, column time: time runs backwards"):
        load_dataset(path)
    assert_is_the_log(path, step_column="time")
    frame = pytest.importorskip("pandas").read_csv(path)
    with pytest.raises(InputError, match="time runs backwards"):
        load_dataset(frame)
    assert_is_the_log(frame, step_column="time")


def test_start_flags_are_not_taken_as_ends_even_by_name():
    with pytest.raises(InputError, match="--start-flags"):
        load_dataset(VALUES | {"episode_starts": STEP == 0}, end_flags="episode_starts")


def test_a_count_with_a_gap_still_shows_a_wrong_order(log):
    columns = {"episode": EPISODE, "step": np.where(ROW == 5, np.nan, STEP)}
    assert_is_the_log(log(**columns))
    with pytest.raises(InputError, match="step: time runs backwards"):
        load_dataset(log(ROW[::-1], **columns))


def test_a_date_that_never_changes_does_not_vouch_for_shuffled_rows(log):
    with pytest.raises(InputError, match="this episode began earlier"):
        load_dataset(log(ROW * 7 % 36, episode=EPISODE, date=0 * ROW + 20240301))


def test_a_repeated_row_is_refused(log):
    with pytest.raises(InputError, match=r"(row 6|line 8).*step: the count repeats"):
        load_dataset(log(np.insert(ROW, 5, 5), episode=EPISODE, step=STEP))


def test_episodes_of_one_step_are_read_if_confirmed_or_among_other_short_ones():
    assert lengths(episodes([1] * 9)) == [1] * 9
    assert lengths(episodes([1, 1, 2, 1, 3, 1, 7])) == [1, 1, 2, 1, 3, 1, 7]
    odd = [1, 9, 1, 9, 1]
    assert lengths(episodes(odd) | {"episode": np.repeat(range(5), odd)}) == odd
    assert lengths(episodes(odd), one_step_episodes=True) == odd


def test_episode_steps_cuts_within_episodes(log):
    assert lengths(log(episode=EPISODE), episode_steps=5) == [5, 5, 2] * 3
    assert lengths(log(step=ROW), episode_steps=10) == [10, 10, 10, 6]
    with pytest.raises(InputError, match="nothing says where episodes end"):
        load_dataset(log(step=ROW))


@pytest.mark.parametrize(
    "listed",
    [
        {"index": [0, 12, 24]},
        {"episode_starts": [0, 12, 24]},
        {"meta/episode_ends": [12, 24, 36]},
        {"episode_ends": [11, 23, 35]},
        {"traj_lengths": THREE},
        {"indices": [12, 24], "terminal": [True, False, True]},
        {"indices": [12, 24], "observations": np.insert(OBS, [12, 24, 36], 7, 0)},
    ],
)
def test_offsets_and_lengths_give_the_episodes(listed):
    assert_is_the_log(VALUES | {"done": NEVER} | listed)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ({"episode_lengths": [12, 12]}, "episode_lengths does not divide the 36 steps"),
        ({"index": [0, 18], "done": LAST}, "by done, an episode begins here, but index has no end"),
        ({"index": [0, 18], "lengths": THREE}, "index and lengths give different episodes"),
    ],
)
def test_offsets_that_do_not_fit_are_refused(listed, message):
    with pytest.raises(InputError, match=message):
        load_dataset(VALUES | listed)


def test_a_flag_inside_a_listed_episode_is_a_conflict_unless_it_is_held_to_the_end():
    assert_is_the_log(split(VALUES | {"terminals": LAST, "dones": STEP > 7}))
    with pytest.raises(InputError, match=r"episode 0 .*row 12 .*--end-flags dones"):
        load_dataset([VALUES | {"dones": LAST}])
    assert_is_the_log([VALUES | {"dones": LAST}], end_flags="dones")


def shards(folder, cuts=(9, 18, 27), names="abcd", **columns):
    for name, rows in zip(names, np.split(ROW, cuts), strict=False):
        save(folder / f"{name}.csv", rows, **columns)
    return folder


@pytest.mark.parametrize("columns", [{"episode": NAMES}, {"step": STEP, "done": LAST}])
def test_an_episode_goes_on_in_the_next_file_if_a_column_says_so(columns, tmp_path):
    assert_is_the_log(shards(tmp_path / "log", **columns))


def test_flags_alone_leave_it_open_whether_an_episode_goes_on_in_the_next_file(tmp_path):
    folder = shards(tmp_path / "log", [18], done=LAST)
    with pytest.raises(InputError, match=r"b\.csv, line 2: .*--between-files join"):
        load_dataset(folder)
    assert_is_the_log(folder, between_files="join")
    assert lengths(folder, between_files="end") == [12, 6, 6, 12]


@pytest.mark.parametrize("columns", [{}, {"episode": 0 * ROW}, {"done": NEVER}, {"step": ROW}])
def test_a_file_for_each_episode_is_not_joined(columns, tmp_path):
    assert_is_the_log(shards(tmp_path / "log", [12, 24], **columns))


def test_files_may_each_number_their_own_episodes(tmp_path):
    assert lengths(shards(tmp_path / "log", [18], episode=ROW % 18 // 9)) == [9] * 4


def test_files_out_of_order_are_put_right_or_refused(tmp_path):
    assert_is_the_log(shards(tmp_path / "ids", names="cadb", episode=EPISODE, step=STEP))
    for name, columns in {"episode": {"episode": EPISODE}, "step": {"step": STEP}}.items():
        with pytest.raises(InputError, match=f"column {name}: "):
            load_dataset(shards(tmp_path / name, [18], "ba", **columns))


def with_closing_rows(path, at=(12, 24, 36), **columns):
    def padded(x, value):
        return np.insert(x.astype(object), at, value)

    table = {"obs_x": padded(OBS[:, 0], 0.5), "obs_y": padded(OBS[:, 1], 0.5)}
    table |= {"action": padded(ACTIONS[:, 0], None), "reward": padded(REWARDS, None)}
    return save(path, base=table, **{name: padded(*x) for name, x in columns.items()})


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
@pytest.mark.parametrize(
    "columns", [{"episode": (EPISODE, [0, 1, 2])}, {"done": (LAST, None)}, {"done": (NEVER, True)}]
)
def test_a_closing_observation_is_not_a_step_and_is_accounted_for(columns, name, tmp_path):
    data = assert_is_the_log(with_closing_rows(tmp_path / name, **columns))
    assert data.describe()["closing_rows"] == 3


@pytest.mark.parametrize(("at", "line"), [([5], 7), ([0], 2)])
def test_a_row_with_no_action_elsewhere_is_refused(at, line, tmp_path):
    with pytest.raises(InputError, match=f"line {line}, column action: the value is missing"):
        load_dataset(with_closing_rows(tmp_path / "log.csv", at, episode=(EPISODE, 0)))
