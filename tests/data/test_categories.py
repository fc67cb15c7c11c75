import json
import pickle

import h5py
import numpy as np
import pandas
import pytest

from cdt_fast import load_dataset
from cdt_fast.acting.matching import _picked
from cdt_fast.data import readers
from cdt_fast.data.readers import csv
from cdt_fast.data.vocabulary import with_words
from cdt_fast.errors import InputError
from tests.data.formats import WRITERS, split, write_parquet
from tests.data.logs import ACTIONS, LAST, OBS, REWARDS, ROW, save
from tests.helpers import write_hdf5

# The first episode looks like a switch, and the second like bad readings.
MODE = np.array(["on", "off"] * 6 + ["none", "fault"] * 6 + ["été", "auto"] * 6)
MOVE = np.array(["up", "left", "down"])[ROW % 3]
MODES, MOVES = tuple(sorted(set(MODE))), ("down", "left", "up")
TABLE = {"obs_mode": MODE, "obs_x": OBS[:, 0], "action": MOVE, "reward": REWARDS, "done": LAST}
ARRAYS = {"obs/mode": MODE, "obs/x": OBS[:, 0], "actions": MOVE, "rewards": REWARDS}
ARRAYS |= {"terminals": LAST}
MIXED = {
    "observations": np.array(list(zip(MODE.tolist(), OBS[:, 0].tolist(), strict=True)), object),
    **{"actions": MOVE[:, None], "rewards": REWARDS, "terminals": LAST},
}


def encoded(kind):
    return {
        name: np.char.encode(x).astype(kind) if x.dtype.kind == "U" else x
        for name, x in ARRAYS.items()
    }


def write_dictionaries(path):
    write_parquet(path, pandas.DataFrame(TABLE).astype({"obs_mode": "category"}))


SAVERS = {
    "a.csv": lambda path: save(path, base=TABLE),
    "spaced.csv": lambda path: save(path, base=TABLE, action=np.char.add(MOVE, [" ", ""] * 18)),
    "a.parquet": lambda path: save(path, base=TABLE),
    "dictionary.parquet": write_dictionaries,
    "a.jsonl": lambda path: WRITERS["table.jsonl"](path, TABLE),
    "lists.jsonl": lambda path: WRITERS["table.jsonl"](path, MIXED),
    "a.xlsx": lambda path: WRITERS["table.xlsx"](path, MIXED),
    "days": lambda path: WRITERS["days"](path, MIXED),
    "a.npz": lambda path: np.savez(path, **ARRAYS),
    "bytes.npz": lambda path: np.savez(path, **encoded("S")),
    "fixed.h5": lambda path: write_hdf5(path, encoded("S")),
    "varied.h5": lambda path: write_hdf5(path, encoded(h5py.string_dtype())),
    "a.pkl": lambda path: path.write_bytes(pickle.dumps(split(ARRAYS))),
    "objects.pkl": lambda path: path.write_bytes(pickle.dumps(split(MIXED))),
    "frame": lambda _: pandas.DataFrame(TABLE),
    "arrays": lambda _: MIXED,
    "episodes": lambda _: [{name: x.tolist() for name, x in e.items()} for e in split(ARRAYS)],
}


def log(tmp_path, name="log.csv", **more):
    return save(tmp_path / name, done=LAST, **more)


def words_of(data, role, column):
    words = data.categories(role)[column]
    return [words[int(x)] for x in getattr(data, f"{role}s")[:, column]]


@pytest.mark.parametrize("missing", ["refuse", "hold"])
@pytest.mark.parametrize("name", SAVERS)
def test_words_give_the_same_store_in_every_format(name, missing, tmp_path, monkeypatch):
    expected = load_dataset(ARRAYS)
    monkeypatch.setattr(readers, "CHUNK_NUMBERS", 20)
    monkeypatch.setattr(csv, "BLOCK_BYTES", 100)
    made = SAVERS[name](tmp_path / name)
    data = load_dataset(tmp_path / name if (tmp_path / name).exists() else made, missing=missing)
    assert (data.categories("observation"), data.categories("action")) == ({0: MODES}, {0: MOVES})
    assert words_of(data, "observation", 0) == MODE.tolist()
    assert words_of(data, "action", 0) == MOVE.tolist()
    assert data.fingerprint == expected.fingerprint


def test_the_same_codes_for_other_words_have_another_fingerprint():
    other = load_dataset(ARRAYS | {"actions": np.char.upper(MOVE)})
    assert other.fingerprint != load_dataset(ARRAYS).fingerprint


@pytest.mark.parametrize("following", [False, True])
def test_a_final_observation_may_be_a_word(following):
    seen, episode = ["b", "c", "a"], {"actions": [0.5, 0.7], "rewards": [1.0, 2.0]}
    episode |= {"obs": seen[:2], "next_obs": seen[1:]} if following else {"obs": seen}
    data = load_dataset([episode])
    assert data.categories("observation") == {0: ("a", "b", "c")}
    assert (data.observations.tolist(), data.final_observations.tolist()) == ([[1], [2]], [[0]])


def test_a_first_row_of_words_and_ones_is_not_taken_for_units(tmp_path):
    table = {"state": MOVE, "action": MOVE, "reward": ROW**0, "episode": ROW // 12 + 1}
    assert len(load_dataset(save(tmp_path / "log.csv", base=table)).rewards) == 36
    path = tmp_path / "log.csv"
    path.write_text(path.read_text().replace("\n", "\nplace,move,EUR,\n", 1))
    assert load_dataset(path).categories("action") == {0: MOVES}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("good", [OBS[:12, 0], np.array(["on", "off"] * 6)])
def test_an_episode_of_bad_readings_makes_no_column_of_words(good, first):
    bad = np.full(12, "Calibrating" if good.dtype.kind == "f" else "CommError")
    steps = {"actions": ACTIONS[:12], "rewards": REWARDS[:12]}
    episodes = [steps | {"obs": x} for x in np.roll(np.array([good, bad], object), first, 0)]
    data = load_dataset(episodes, missing="drop")
    assert (data.categories("observation"), len(data.rewards)) == ({}, 12)
    with pytest.raises(InputError, match=f"'{bad[0]}' is not a number"):
        load_dataset(episodes)


def test_padding_and_an_accents_form_make_no_other_word_but_case_does(tmp_path):
    words = np.array(["é", "e\u0301", "é\0 ", "É"])[ROW % 4]
    data = load_dataset(log(tmp_path, obs_z=words))
    assert data.categories("observation") == {2: ("É", "é")}
    assert "in obs_z, 'É' and 'é' count as two words" in data.remarks()


def test_the_word_none_is_no_blank():
    data = load_dataset(ARRAYS | {"actions": ["None", "up", None] * 12}, missing="hold")
    assert words_of(data, "action", 0)[:3] == ["None", "up", "up"]


def test_a_blank_among_words_is_mended_only_on_request(tmp_path):
    path = log(tmp_path, action_b=np.where(ROW == 4, "", MOVE))
    with pytest.raises(InputError, match="line 6, column action_b: the value is missing") as error:
        load_dataset(path)
    assert "hold" not in str(error.value)
    assert words_of(load_dataset(path, missing="hold"), "action", 1)[3:6] == ["up", "up", "down"]


@pytest.mark.parametrize(
    ("more", "layout", "message"),
    [
        ({"obs_z": np.char.add("note ", ROW.astype(str))}, {}, "obs_z: nearly every row has a new"),
        ({"obs_z": np.where(ROW == 30, "3", MOVE)}, {}, "'up' is not a number.*--categorical-col"),
        ({"obs_z": ROW.astype("M8[h]")}, {}, "line 2, column obs_z: .* a time, leave it out"),
        ({"obs_z": np.where(LAST, "fault", "none")}, {}, "'none' is not a.*--categorical-columns"),
        ({"reward": MOVE}, {}, "column reward: 'up' is not a number. A reward"),
        ({"obs_z": MOVE}, {"reward_formula": "obs_z"}, "obs_z: 'up' is not a number. A reward"),
        ({"obs_z": 2**24 + ROW % 2}, {"categorical_columns": "obs_z"}, "line 3.*id 16777217"),
        ({"obs_z": 1 + ROW % 2 / 1e9}, {"categorical_columns": "obs_z"}, "line 3.*float32"),
        ({}, {"categorical_columns": "reward"}, "reward is none of the observations and actions"),
        ({}, {"categorical_columns": "obs_x[1]"}, "obs_x has 1 column"),
    ],
)
def test_what_is_no_category_is_refused_without_advice_to_hold(more, layout, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        load_dataset(log(tmp_path, **more), **layout)
    assert "--missing hold" not in str(error.value)


@pytest.mark.parametrize(("name", "most"), [("obs", 1_024), ("actions", 256)])
@pytest.mark.parametrize("prefix", ["w", ""])
def test_too_many_categories_are_refused_at_the_first_one_over(name, most, prefix):
    def read(count):
        rows = np.arange(4_000)
        arrays = dict.fromkeys(("obs", "actions", "rewards"), rows / 9) | {"done": rows % 50 == 49}
        arrays[name] = np.char.add(prefix, (rows % count).astype(str))
        return load_dataset(arrays, categorical_columns=() if prefix else name)

    facts = read(most).describe()
    assert [x["values"] for x in facts["observation_categories"] + facts["action_categories"]] == [
        most
    ]
    with pytest.raises(InputError, match=f"row {most} .*{name}: it has more than {most:,}"):
        read(most + 1)


def test_words_in_another_encoding_are_not_garbled(tmp_path):
    path = log(tmp_path, obs_z=MODE)
    path.write_bytes(path.read_text().encode("cp1252"))
    with pytest.raises(InputError, match=r"line 26, column obs_z.*--encoding"):
        load_dataset(path)
    assert load_dataset(path, encoding="cp1252").categories("observation") == {2: MODES}


@pytest.mark.parametrize("missing", ["refuse", "hold"])
def test_declared_ids_keep_their_values_however_wild(missing, tmp_path):
    ids = np.where(ROW == 5, 9999, ROW % 3)
    data = load_dataset(log(tmp_path, obs_id=ids), categorical_columns="*id", missing=missing)
    assert data.categories("observation") == {2: ()}
    assert np.array_equal(data.observations[:, 2], ids)


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_declared_words_may_be_mixed_with_numbers(name, tmp_path):
    gears = np.array(["1", "2.0", "2", "R"])[ROW // 9]
    data = load_dataset(log(tmp_path, name, action_b=gears), categorical_columns="action_b")
    assert words_of(data, "action", 1)[::9] == ["1", "2", "2", "R"]


def test_a_bad_reading_among_declared_ids_is_mended(tmp_path):
    path = log(tmp_path, obs_id=np.where(ROW == 5, "Bad", ROW % 3))
    data = load_dataset(path, categorical_columns="obs_id", missing="hold")
    assert (data.categories("observation"), data.observations[5, 2]) == ({2: ()}, 1)


@pytest.mark.parametrize("name", ["plain.npz", "table.csv", "lists.parquet"])
@pytest.mark.parametrize(("pattern", "places"), [("actions", [0, 1]), ("action[1]", [1])])
def test_the_flag_names_an_array_or_one_column_of_it(name, pattern, places, tmp_path):
    WRITERS[name](tmp_path / name, MIXED | {"observations": OBS, "actions": np.c_[ROW, ROW % 4]})
    data = load_dataset(tmp_path / name, categorical_columns=pattern)
    assert list(data.categories("action")) == places


def test_d3rlpys_discrete_actions_are_categorical(tmp_path):
    arrays = MIXED | {"observations": OBS, "actions": ROW % 10}
    write_hdf5(tmp_path / "1.h5", arrays | {"discrete_action": True})
    WRITERS["d3rlpy2.h5"](tmp_path / "2.h5", arrays)
    for data in (load_dataset(tmp_path / "1.h5"), load_dataset(tmp_path / "2.h5")):
        assert data.categories("action") == {0: ()}
        assert np.array_equal(data.actions, arrays["actions"][:, None])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("kind", ["Discrete", "MultiDiscrete", "MultiBinary"])
def test_minaris_discrete_spaces_are_categorical(kind, data_format, tmp_path):
    pytest.importorskip("minari")
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    space = getattr(spaces, kind)({"Discrete": 12, "MultiDiscrete": [3, 4]}.get(kind, 2), seed=0)
    drawn = np.array([space.sample() for _ in range(37)])
    seen = spaces.Tuple([spaces.Box(-9, 9, (2,)), space])
    storage = MinariStorage.new(tmp_path / "data", seen, space, data_format=data_format)
    steps = {"rewards": REWARDS, "terminations": ROW == 35, "truncations": ROW < 0, "infos": {}}
    observations = np.r_[OBS, OBS[:1]], drawn
    storage.update_episodes([EpisodeBuffer(observations=observations, actions=drawn[1:], **steps)])
    data, width = load_dataset(tmp_path), drawn[0].size
    assert data.categories("action") == dict.fromkeys(range(width), ())
    assert data.categories("observation") == dict.fromkeys(range(2, 2 + width), ())
    assert np.array_equal(data.actions, drawn[1:].reshape(36, -1))


def test_joined_sources_share_one_vocabulary(tmp_path):
    other = np.array(["up", "back"])[ROW % 2]
    first = save(tmp_path / "a.csv", base=TABLE)
    second = save(tmp_path / "b.csv", base=dict(reversed(TABLE.items())), obs_mode=other)
    data = load_dataset([first, second])
    assert words_of(data, "observation", 0) == [*MODE, *other]
    assert data.categories("observation") == {0: tuple(sorted({*MODE, *other}))}
    numbers = save(tmp_path / "c.csv", base=TABLE, action=ROW % 3)
    for sources in ([first, numbers], [numbers, first]):
        with pytest.raises(InputError, match=r"the action action holds .*, but .* in .*\.csv"):
            load_dataset(sources)


def test_a_policys_vocabulary_renumbers_and_marks_the_words_it_lacks():
    data = load_dataset(ARRAYS)
    other = with_words(data, "action", {0: ("back", "down", "up")})
    assert other.actions[:3, 0].tolist() == [2, -1, 1]
    assert other.categories("action") == {0: ("back", "down", "up")}
    assert other.statistic("actions", "min").tolist() == [-1]
    assert other.fingerprint != data.fingerprint
    assert with_words(data, "action", {0: MOVES}).fingerprint == data.fingerprint
    for words in ({}, {0: ()}, {0: MODES, 1: MOVES}):
        with pytest.raises(InputError, match="in the policy"):
            with_words(data, "observation", words)


def test_categories_follow_their_columns_into_a_policys_order():
    data = _picked(load_dataset(ARRAYS), "observation", ["x", "mode"], ["mode", "x"])
    assert data.categories("observation") == {1: MODES}


def test_describe_names_the_words_and_counts_the_ids(cli, tmp_path):
    save(tmp_path / "log.csv", base=TABLE, obs_mode=ROW % 5)
    line = "describe log.csv --categorical-columns obs_mode"
    _, out, _ = cli(line)
    assert "Categorical observations: obs_mode (5 values)." in out
    assert "Categorical actions: action (down, left, up)." in out
    facts = json.loads(cli(f"{line} --json")[1])
    assert facts["action_categories"] == [{"column": 0, "words": list(MOVES), "values": 3}]
