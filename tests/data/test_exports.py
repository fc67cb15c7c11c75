"""A historian's export, as it is, gives the store of the same data cleaned by hand."""

import json
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from examples import plant_export as plant
from tests.data.logs import (
    EPISODE,
    LAST,
    OBS,
    REWARDS,
    ROW,
    TABLE,
    assert_is_the_log,
    lengths,
    save,
)

SENSORS, ACTUATORS, COST = plant.HEADER[2:5], plant.HEADER[5:7], plant.HEADER[7]
COLUMNS = {
    "observation_columns": ("tank temp", "feed *"),
    "action_columns": ("steam valve", "booster"),
    "time_column": "timestamp",
}
FORMULA = "-0.1 * (Tank temp (°C) - 60)^2 - steam_valve / 200 - (`Booster` > 0)"


@pytest.fixture(scope="module")
def rows():
    rows = plant.export(300)
    for row, column, value in [(0, 2, "Bad"), (7, 2, None), (8, 2, "I/O Timeout"), (9, 3, "Bad")]:
        rows[row][column] = value
    rows[120][4] = None  # the first after the outage
    rows[50][6], rows[60][7], rows[70][3] = "Bad", None, -9999
    return rows


def write(path, rows):
    if path.suffix == ".jsonl":
        lines = (json.dumps(dict(zip(plant.HEADER, x, strict=True)), default=str) for x in rows)
        path.write_text("\n".join(lines))
    elif path.suffix == ".frame":
        return pd.DataFrame(rows, columns=plant.HEADER)
    else:
        plant.write(path, rows)
    return path


def by_hand(rows, missing, reward):
    log = pd.DataFrame(rows, columns=plant.HEADER).set_index("Timestamp")
    log["Booster"] = log["Booster"].map({"ON": 1, "OFF": 0})
    log = log[plant.HEADER[2:8]].apply(pd.to_numeric, errors="coerce").replace(-9999, np.nan)

    def stretches(log):
        return (log.index.to_series().diff() != timedelta(minutes=1)).cumsum()

    log = log.groupby(stretches(log)).ffill() if missing == "hold" else log
    log = log[~reward(log).isna() & log[SENSORS + ACTUATORS].notna().all(axis=1)]
    arrays = {"observations": log[SENSORS], "actions": log[ACTUATORS], "rewards": reward(log)}
    return load_dataset(arrays | {"episode": stretches(log)})


def formula(log):
    return -0.1 * (log[SENSORS[0]] - 60) ** 2 - log[ACTUATORS[0]] / 200 - (log["Booster"] > 0)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "jsonl", "frame"])
@pytest.mark.parametrize("missing", ["hold", "drop"])
def test_the_store_is_that_of_the_log_cleaned_by_hand(rows, missing, suffix, tmp_path):
    mixed = [rows[i] for i in np.random.default_rng(0).permutation([*range(300), 5, 7, 200])]
    source = write(tmp_path / f"plant.{suffix}", mixed)
    for score, reward in [
        ({"cost_column": "cost"}, lambda log: -log[COST]),
        ({"reward_formula": FORMULA}, formula),
        ({"reward_formula": formula}, formula),
    ]:
        data = load_dataset(source, **COLUMNS, **score, missing=missing)
        assert data.fingerprint == by_hand(rows, missing, reward).fingerprint
        assert not data.terminated.any()
        assert data.action_levels == ((), (0, 1))
        json.dumps(data.origin)


def test_describe_counts_all_that_was_mended(rows, cli, tmp_path):
    write(tmp_path / "plant.csv", [*rows, rows[-1]])
    line = "describe plant.csv --time-column timestamp --observation-columns tank* feed* "
    line += "--action-columns steam* booster --reward-formula -cost"
    status, _, error = cli(line)
    assert status == 2
    assert "line 2, column Tank temp (°C): 'Bad' is not a number. To mend" in error
    status, out, _ = cli(f"{line} --missing hold")
    for text in ("60 s apart", "1 gap(s)", "1 row(s) repeat", "3 in Tank temp", "2 row(s) with"):
        assert text in out


def stamps(start, seconds=60):
    """Three stretches of twelve rows."""
    return [start + timedelta(seconds=int(seconds * x)) for x in ROW + 5 * EPISODE]


NIGHT = stamps(datetime(2024, 3, 1, 23, 55))
ZONES = [timezone(timedelta(minutes=x)) for x in (120, -210)]


@pytest.mark.parametrize(
    "spell",
    [
        *(
            lambda x, form=form: x.strftime(form)
            for form in (
                *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M:%S.%f", "%d/%m/%y %H:%M"),
                *("%-m/%-d/%Y %-I:%M:%S %p", "%d-%b-%y %H:%M:%S", '"%a, %B %d, %Y %H:%M CET"'),
                *("%y-%m-%d %H:%M", "%Y%m%dT%H%M%S", "%Y%m%d%H%M%S", '"%Y-%m-%d %H:%M:%S,000"'),
            )
        ),
        lambda x: x.astimezone(ZONES[x.minute % 2]).isoformat(),
        lambda x: x.astimezone(ZONES[x.minute % 2]).strftime("%d/%m/%Y %H:%M UTC%z"),
        lambda x: int(x.timestamp() * 1_000),
        lambda x: x.timestamp() + 9 * np.sin(x.minute**2),
        lambda x: round((x - datetime(1899, 12, 30)) / timedelta(days=1), 6),
    ],
)
def test_any_spelling_of_time_gives_the_same_episodes(spell, tmp_path):
    order = np.random.default_rng(0).permutation(36)
    path = save(tmp_path / "log.csv", order, when=list(map(spell, NIGHT)))
    assert_is_the_log(path, time_column="when")


def test_a_date_and_a_time_of_day_may_be_apart(tmp_path):
    day, clock = ([x.strftime(form) for x in NIGHT] for form in ("%d/%m/%Y", "%H:%M:%S"))
    path = save(tmp_path / "log.csv", ROW[::-1], Date=day, Time=clock)
    assert_is_the_log(path, time_column="Date,Time")
    assert_is_the_log(path, time_column="Time")
    with pytest.raises(InputError, match="34 rows repeat a time"):
        load_dataset(path, time_column="Date")
    with pytest.raises(InputError, match=r"line 26, column Time: .*nothing tells its date"):
        load_dataset(save(path, np.roll(ROW, 24), Time=clock), time_column="Time")


def test_one_impossible_date_does_not_turn_the_others_round(tmp_path):
    when = [x.strftime("%d/%m/%y %H:%M") for x in stamps(datetime(2024, 2, 14, 23, 55))]
    when[30] = "31/02/24 00:35"
    with pytest.raises(InputError, match="line 32, column when: other dates are in the order dmy"):
        load_dataset(save(tmp_path / "log.csv", when=when), time_column="when")


def test_dates_that_nothing_settles_are_refused(tmp_path):
    days = np.array(["03/01", "01/02", "02/03"])[EPISODE]
    path = save(tmp_path / "log.csv", when=[f"{x}/2024 08:{i:02}" for i, x in enumerate(days)])
    with pytest.raises(InputError, match=r"line 2, column when: .*--date-order dmy"):
        load_dataset(path, time_column="when")
    assert_is_the_log(path, time_column="when", date_order="dmy")
    assert load_dataset(path, time_column="when", date_order="mdy").rewards[0] == REWARDS[12]


@pytest.mark.parametrize("minutes", [10, 60])
@pytest.mark.parametrize("order", [ROW, ROW[::-1]])
def test_a_log_goes_on_through_the_hour_that_comes_twice(order, minutes, tmp_path):
    times = pd.date_range("2024-10-26 23:00", periods=36, freq=f"{minutes}min", tz="Europe/Paris")
    path = save(tmp_path / "log.csv", order, when=times.strftime("%d.%m.%Y %H:%M"))
    data = load_dataset(path, time_column="when")
    assert data.episode_starts.tolist() == [0, 36]
    assert np.array_equal(data.observations, OBS)


def test_that_hour_is_left_out_if_sorting_has_mixed_it(tmp_path):
    times = pd.date_range("2024-10-26 23:00", periods=36, freq="10min", tz="Europe/Paris")
    times = times.tz_localize(None)
    path = save(tmp_path / "log.csv", times.argsort(), when=times.astype(str))
    assert lengths(path, time_column="when") == [18, 6]


def test_rows_that_clash_need_a_decision(tmp_path):
    path = save(tmp_path / "log.csv", when=np.where(ROW > 9, ROW - 1, ROW))
    with pytest.raises(InputError, match="line 12, column when: line 11 has the same time"):
        load_dataset(path, time_column="when")
    assert lengths(path, time_column="when", missing="hold") == [35]
    assert lengths(path, time_column="when", missing="drop") == [9, 25]


def test_flags_and_units_still_part_a_timed_log(tmp_path):
    path = save(tmp_path / "log.csv", ROW[::-1], when=ROW, terminated=ROW == 11, truncated=LAST)
    assert assert_is_the_log(path, time_column="when").terminated.tolist() == [True, False, False]
    path = save(path, np.argsort(ROW % 12, stable=True), when=ROW % 12, unit=EPISODE)
    assert_is_the_log(path, time_column="when", worker_column="unit")


def test_an_uneven_log_needs_its_longest_step(tmp_path):
    path = save(tmp_path / "log.csv", when=np.cumsum(1 + 2 * (ROW % 4 == 0)) + 9 * EPISODE)
    with pytest.raises(InputError, match=r"mostly 1 apart.*--max-gap"):
        load_dataset(path, time_column="when")
    assert_is_the_log(path, time_column="when", max_gap=3)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "frame"])
def test_a_row_of_units_is_not_a_step(suffix, tmp_path):
    units = {"obs_x": "°C", "obs_y": "1/min", "action_a": "on/off", "reward": "1", "done": ""}
    table = {x: [units[x], *column.astype(str)] for x, column in (TABLE | {"done": LAST}).items()}
    source = (
        pd.DataFrame(table) if suffix == "frame" else save(tmp_path / f"a.{suffix}", base=table)
    )
    assert assert_is_the_log(source).describe()["unit_rows"] == 1


def test_mending_needs_no_time_column_and_no_drop_is_a_true_end(tmp_path):
    blank = {name: np.where(np.isin(ROW, (5, 12, 35)), np.nan, x) for name, x in TABLE.items()}
    path = save(tmp_path / "log.csv", base=blank, episode=EPISODE, terminated=LAST)
    dropped, held = (load_dataset(path, missing=x) for x in ("drop", "hold"))
    assert dropped.episode_starts.tolist() == [0, 5, 11, 22, 33]
    assert dropped.terminated[:3].tolist() == [False, True, True]
    assert np.array_equal(held.rewards, REWARDS[[*range(5), 4, *range(6, 12), *range(13, 35)]])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.where(ROW == 3, '"1,5"', "2.5"), "line 5, column obs_z: '1,5' .*--decimal-comma"),
        (np.array(["0", "Low", "On"])[ROW % 3], "line 3, column obs_z: 'Low' .*--categorical-col"),
        (np.where(ROW == 3, "−1.5", "2.5"), "line 5, column obs_z: '−1.5' is not a number"),
        (np.where(ROW == 3, "\uff17", "2.5"), "line 5, column obs_z: '\uff17' is not a number"),
        (np.full(36, "Bad"), "obs_z: no row of this column has a number"),
    ],
)
def test_mending_hides_no_misreading(column, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(save(tmp_path / "log.csv", obs_z=column, done=LAST), missing="hold")


def test_open_is_not_one_beside_percentages(tmp_path):
    path = save(tmp_path / "log.csv", action_b=np.where(ROW == 3, "Open", "37.5"), done=LAST)
    with pytest.raises(InputError, match="line 5, column action_b: 'Open' is not a number"):
        load_dataset(path)


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os').getcwd()", "abs(obs_x)", "import os", "obs_x.real", "obs_x[0]"),
        *("(lambda: 1)()", "obs_x if 1 else 2", "obs_x; obs_y", "obs_x +", "3", "obs_x << 2"),
        *("f'{obs_x}'", "(" * 500 + "obs_x" + ")" * 500, "-" * 1_900 + "obs_x", "obs_x * 1j"),
    ],
)
def test_a_formula_is_arithmetic_and_nothing_else(text, tmp_path):
    with pytest.raises(InputError, match=r"--reward-formula .* is not arithmetic on columns"):
        load_dataset(save(tmp_path / "log.csv", done=LAST), reward_formula=text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_formula": "obs_x + 9**9**9**9"}, "line 2: --reward-formula gives inf"),
        ({"reward_formula": "obs_x / (1 - done)"}, "line 13: --reward-formula gives -?inf"),
        ({"reward_formula": "obs_q"}, "no column named obs_q.*--reward-formula"),
        ({"reward_formula": " "}, "--reward-formula is empty"),
        ({"reward_formula": "<function f>"}, "came from a Python function"),
        ({"reward_formula": lambda log: max(log["obs_x"], 0)}, "function failed .*whole columns"),
        ({"reward_formula": lambda log: log["obs_x"].sum()}, "a number for each of the 36 steps"),
        ({"reward_formula": "obs_x", "cost_column": "reward"}, "Give only one"),
        ({"cost_column": "price"}, "no column named price.*--cost-column"),
        ({"time_column": "when"}, "no column named when.*--time-column"),
        ({"time_column": "note"}, "line 2, column note: '31/02/2024 08:00' is not a time"),
        ({"time_column": "note", "step_column": "t"}, "Give only one"),
        ({"missing": "fill"}, "--missing must be one of refuse, hold, drop"),
        ({"max_gap": 5}, "--max-gap needs --time-column"),
        ({"max_gap": -1, "time_column": "note"}, "--max-gap must be a number from"),
    ],
)
def test_a_bad_flag_gets_one_clear_error(flags, message, tmp_path):
    path = save(tmp_path / "log.csv", done=LAST, note=["31/02/2024 08:00"] * 36)
    with pytest.raises(InputError, match=message):
        load_dataset(path, **flags)


def test_a_tag_stands_in_a_formula_as_it_is_written(tmp_path):
    tags = {"TI-101.PV": ROW, "21FC7 [kg/h]": ROW % 5, "a": ROW % 3, "b": ROW % 2, "a-b": 0 * ROW}
    path = save(tmp_path / "log.csv", done=LAST, **tags)
    data = load_dataset(path, reward_formula="−ti-101.pv² + 1e1×21FC7 + a-b")
    assert np.array_equal(data.rewards, -(ROW**2) + 10 * (ROW % 5) + ROW % 3 - ROW % 2)


def test_a_function_sees_whole_columns_in_order_and_is_never_cached(logs, tmp_path):
    path = save(tmp_path / "log.csv", ROW[::-1], when=ROW, level=ROW)
    for weight in (1, 2):
        score = lambda log: weight * np.cumsum(log["level"])  # noqa: B023, E731
        data = load_dataset(path, time_column="when", reward_formula=score)
        assert np.array_equal(data.rewards, weight * np.cumsum(ROW))
    data = load_dataset(logs, reward_formula=lambda log: log["observations"][:, 4])
    assert np.array_equal(data.rewards, data.observations[:, 4])


def test_a_workbooks_sheet_is_found_or_chosen(tmp_path):
    log = pd.DataFrame(TABLE | {"when": NIGHT}).rename(columns={"obs_y": "obs_y\n(m)"})
    with pd.ExcelWriter(path := tmp_path / "log.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"about": ["a plant"]}).to_excel(book, sheet_name="Notes")
        log[:20].to_excel(book, sheet_name="Week 1", startrow=2, startcol=1, index=False)
        log[20:].to_excel(book, sheet_name="Week 2", index=False)
        chart = book.book.add_chart({"type": "line"})
        chart.add_series({"values": "='Week 2'!$A$2:$A$9"})
        book.book.add_chartsheet("Week's trend").set_chart(chart)
    assert_is_the_log(path, time_column="when", sheet="week*")
    assert lengths(path, time_column="when", sheet="Week 2") == [4, 12]
    for sheet, message in [(None, "Week 1, Week 2 all have"), ("May", "none of its sheets: Notes")]:
        with pytest.raises(InputError, match=message):
            load_dataset(path, time_column="when", sheet=sheet)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="the workbook is damaged"):
        load_dataset(path)


def test_json_lines_may_hold_lists_and_objects(tmp_path, monkeypatch):
    monkeypatch.setattr("cdt_fast.data.readers.jsonl.BLOCK_LINES", 5)
    steps = [
        {"obs": {"y": y, "x": x}, "action": [0.5, x], "reward": r, "done": done}
        for (x, y), r, done in zip(OBS.tolist(), REWARDS.tolist(), LAST.tolist(), strict=True)
    ]
    (path := tmp_path / "log.jsonl").write_text("\n" + "\n".join(map(json.dumps, steps)))
    assert_is_the_log(path)
    for last, message in [
        (json.dumps(steps[0] | {"reward": "Bad"}), "line 37, key reward: 'Bad' is not a number"),
        ('{"obs": ', "line 37: each line must be one JSON object"),
    ]:
        path.write_text("\n".join([*map(json.dumps, steps), last]))
        with pytest.raises(InputError, match=message):
            load_dataset(path)
