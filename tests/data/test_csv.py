import gzip

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.formats import columns, csv_text
from tests.helpers import episodes

CLEAN = """\
obs_0,obs_1,action_0,reward,done
1.5,-2.25,0.125,10.5,0
2.5,34.5,0.5,2,1
0.5,0.001,-0.5,3,0
0.75,3,0.25,4,1
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="logs.csv", **layout):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(tmp_path / name, **layout)

    return load


def each_line(change, text=CLEAN):
    return "".join(f"{change(line)}\n" for line in text.splitlines())


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "capitals": CLEAN.upper(),
    "words": CLEAN.replace("obs_", "Obs ").replace("action_0", "Action[0]"),
    "empty rows": CLEAN.replace(",1\n", ",1\n\n  \n,,,,\n,\n"),
    "a title": f"Line 3, night shift\nreward,dense\n\n{CLEAN}",
    "a comment mark": f"# {CLEAN}",
    "quotes": each_line(lambda line: ",".join(f'"{x}"' for x in line.split(","))),
    "spaces": CLEAN.replace(",", ", "),
    "reversed columns": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "a trailing separator": each_line(lambda line: f"{line},"),
    "notes in Windows-1252": each_line(lambda line: f'{line},"°C,\nor so"', CLEAN)
    .replace('"°C,\nor so"', "°", 1)
    .encode("cp1252"),
    "next observations": each_line(lambda line: f"{line},7,7").replace(
        "7,7", "next_obs_0,obs_next", 1
    ),
    "flags as words": CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
}


@pytest.mark.parametrize("change", SAME)
def test_the_way_a_table_was_saved_does_not_change_the_store(change, load):
    data = load(SAME[change])
    assert data.observations[:, 1].tolist() == pytest.approx([-2.25, 34.5, 0.001, 3])
    assert data.episode_returns.tolist() == [12.5, 7]
    assert data.fingerprint == load(CLEAN).fingerprint


def test_a_compressed_table_is_read(load):
    assert load(gzip.compress(CLEAN.encode()), "a.CSV.gz").fingerprint == load(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("34.5", ""), "line 3, column obs_1: the value is missing"),
        (CLEAN.replace(",2,1", ",,1"), "line 3, column reward: the value is missing"),
        (CLEAN.replace("34.5", "n/a"), "line 3, column obs_1: 'n/a' is not a number"),
        (CLEAN.replace("34.5", "NaN"), "line 3, column obs_1: nan is not a finite number"),
        (
            f"title\n\n{CLEAN}".replace("\n0.5,", "\n\n,,,,\n1e99,"),
            "line 8, column obs_0: 1e.99 is b",
        ),
        (CLEAN.replace(",3,0", ",3,2"), "line 4, column done: 2.0 is neither 0 nor 1"),
        (CLEAN.replace("34.5", "34,5"), "line 3: this row has 6 field"),
        (CLEAN[:-7], "line 5: this row has 3 field.*cut off"),
        (CLEAN.replace("2.5,", '"2.5,'), "line 3: a quote is never closed"),
        pytest.param(CLEAN + '"' + CLEAN * 2_000, "line 6: a quote is never closed", id="quote"),
        (CLEAN.replace("done\n", "done\nm,m/s,7,,\n"), "line 2, column"),
        (CLEAN.replace(",", ";").replace(".", ","), "line 2, .*add --decimal-comma"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.replace("reward", "gain"), "line 1: no column named rewards.*gain.*--reward-column"),
        (CLEAN.replace("done", "x"), "nothing says where episodes end"),
        (CLEAN.replace("obs_1", "obs_0"), "column obs_0 is there twice"),
        (CLEAN.replace("obs_1", "action_cost"), "which of action_cost, action_0.*--action-columns"),
        (CLEAN.replace("obs_1", "state_0"), "which of obs_0, state_0.*--observation-columns"),
        (CLEAN.partition("\n")[0] + "\n", "no steps"),
        (CLEAN.partition("\n")[2] + CLEAN, "line 1: it holds numbers, and no header"),
        (CLEAN.partition("\n")[2], "line 1: it holds numbers, and no header"),
    ],
)
def test_a_bad_table_gets_an_error_that_names_the_place(content, message, load):
    with pytest.raises(InputError, match=rf"logs\.csv.*{message}"):
        load(content)


def test_a_decimal_comma_is_read_when_asked_for_and_a_point_then_is_not(load):
    european = CLEAN.replace(",", ";").replace(".", ",")
    assert load(european, decimal_comma=True).fingerprint == load(CLEAN).fingerprint
    with pytest.raises(InputError, match=r"line 3, column obs_1: '1\.234' is not a number"):
        load(european.replace("34,5", "1.234"), decimal_comma=True)


def test_flags_name_the_columns_in_their_order(load):
    text = "Batch,Temp (°C),p1,p2,Valve,Yield\nA,20,1,2,0.5,3\nA,21,3,4,0.6,4\nB,22,5,6,0.7,5\n"
    layout = {"action_columns": ["valve"], "reward_column": "yield", "episode_column": "batch"}
    data = load(text, observation_columns=["p*", "temp c"], **layout)
    assert data.observations[0].tolist() == [1, 2, 20]
    assert data.fields("observation") == (("p1", 1), ("p2", 1), ("Temp (°C)", 1))
    assert data.episode_returns.tolist() == [7, 5]
    assert load(text, observation_columns="p2,p1", **layout).observations[0].tolist() == [2, 1]
    with pytest.raises(InputError, match="Yield was chosen twice"):
        load(text, observation_columns=["p1", "y*"], **layout)


def test_named_columns_keep_the_files_order(load):
    data = load(CLEAN.replace("obs_0,obs_1", "obs_speed,obs_angle"))
    assert data.fields("observation") == (("obs_speed", 1), ("obs_angle", 1))


def test_episodes_whose_rows_are_mixed_are_refused(load):
    with pytest.raises(InputError, match="line 4, column episode: this episode began earlier"):
        load(CLEAN.replace("done", "episode"))


def test_ends_and_line_numbers_hold_across_blocks(load, monkeypatch):
    monkeypatch.setattr("cdt_fast.data.readers.csv.BLOCK_BYTES", 512)
    lengths = [1, 2, 3, 4, 5] * 10
    text = csv_text(columns(episodes(lengths)))
    assert np.diff(load(text).episode_starts).tolist() == lengths
    with pytest.raises(InputError, match="line 153, column obs_0: 'x'"):
        load(f"{text}\n50,x{',0' * 8}\n")


def with_notes(notes, rows=40):
    lines = [f"{i}.5,0.25,1,{int(i % 20 == 19)},{notes.get(i, 'ok')}\n" for i in range(rows)]
    return "obs,action,reward,done,note\n" + "".join(lines)


@pytest.mark.parametrize("block", [100, 1 << 21])
@pytest.mark.parametrize(
    "notes",
    [
        {7: '"stuck'},
        {7: '"stuck', 30: '"free'},
        {7: '"stuck', 30: 'pipe 5"'},
        {7: '"stuck', 8: 'pipe 5"'},
        {7: '"stuck', 9: '"a, b"'},
        {39: '"stuck'},
    ],
)
def test_a_stray_quote_is_refused_at_its_line(notes, block, load, monkeypatch):
    monkeypatch.setattr("cdt_fast.data.readers.csv.BLOCK_BYTES", block)
    with pytest.raises(InputError, match=f"line {min(notes) + 2}: a quote is never closed"):
        load(with_notes(notes))


@pytest.mark.parametrize("block", [100, 1 << 21])
@pytest.mark.parametrize(
    "note", ['5" pipe', ' "hot, wet"', '"a ""b"""', '"a,\n\nb, c, d, e, f, g"', '"big" valve']
)
def test_quotes_that_lose_no_row_are_read_and_lines_still_counted(note, block, load, monkeypatch):
    monkeypatch.setattr("cdt_fast.data.readers.csv.BLOCK_BYTES", block)
    text = with_notes(dict.fromkeys(range(40), note))
    assert load(text).fingerprint == load(with_notes({})).fingerprint
    with pytest.raises(InputError, match=f"line {len(text.splitlines()) + 1}, column obs"):
        load(f"{text}x,0,0,0,\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_another_encoding_is_refused_by_name_and_read_when_named(encoding, load):
    content = CLEAN.replace("obs_0,obs_1", "obs_x °C,obs_y").encode(encoding)
    with pytest.raises(InputError, match=r"not text in UTF-8.*--encoding"):
        load(content)
    data = load(content, encoding=encoding)
    assert data.fields("observation")[0] == ("obs_x °C", 1)
    assert data.fingerprint == load(CLEAN).fingerprint


@pytest.mark.parametrize("encoding", ["klingon", "rot13", "utf-16"])
def test_a_wrong_encoding_is_named(encoding, load):
    with pytest.raises(InputError, match=f"(?i){encoding}"):
        load(CLEAN, encoding=encoding)


def test_a_short_row_in_another_encoding_gets_its_error_alone(load, capfd):
    with pytest.raises(InputError, match="line 6: this row has 2 field"):
        load(CLEAN.encode() + b"21\xb0,1\n")
    assert not capfd.readouterr().err


def test_a_point_that_may_group_thousands_is_refused(load):
    text = "obs;action;reward;done;level\n987;40;1;0;{}\n1.178;50;2;1;4\n"
    with pytest.raises(InputError, match=r"line 3, column obs: .*'1\.178' may group thousands"):
        load(text.format("3,5"), continuous_actions=True)
    assert load(text.format("3.5"), continuous_actions=True).observations[1] == np.float32(1.178)


@pytest.mark.parametrize("before", ["", CLEAN])
def test_a_line_past_the_limit_is_refused_without_being_read(before, load):
    endless = gzip.compress(before.encode()) + gzip.compress(b"1" * 10**6) * 5_000
    with pytest.raises(InputError, match=f"line {len(before.splitlines()) + 1}: it is longer"):
        load(endless, "logs.csv.gz")
