import collections
import os
import pickle

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data import readers
from cdt_fast.data.cache import cache_folder
from cdt_fast.data.store import STEP_ARRAYS
from cdt_fast.errors import InputError
from tests.data.formats import WRITERS, columns, split, write_parquet
from tests.helpers import episodes, write_hdf5

LENGTHS = [3, 1, 9, 2, 1, 1, 4, 2, 1, 2, 5, 6]  # more than ten, as names sort 10 before 2
ARRAYS = episodes(LENGTHS, observation_dim=12)


def saved(name, folder, arrays=ARRAYS):
    if "minari" in name:
        pytest.importorskip("minari")
    WRITERS[name](folder / name, arrays)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_store(name, tmp_path, monkeypatch):
    expected = load_dataset(ARRAYS)
    monkeypatch.setattr(readers, "CHUNK_NUMBERS", 60)  # three rows a chunk
    data = load_dataset(saved(name, tmp_path))
    assert np.array_equal(data.observations, ARRAYS["observations"])
    assert np.diff(data.episode_starts).tolist() == LENGTHS
    assert data.fingerprint == expected.fingerprint
    assert data.describe()["unfinished_steps"] == 0
    for array in STEP_ARRAYS:
        assert np.array_equal(getattr(data, array), getattr(expected, array))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_names_the_place_of_a_nan(name, tmp_path):
    arrays = ARRAYS | {"actions": ARRAYS["actions"].copy()}
    arrays["actions"][6, 2] = np.nan
    place = r"(row 6 |(jsonl, line 7|csv, line 8|Sheet1, row 8),|day10.csv, line 4|"
    place += r"(episode 2 .*|demo_2, )row 2 )"
    cause = "the value is missing" if name.endswith("xlsx") else "nan is not"  # Excel has no NaN
    with pytest.raises(InputError, match=rf"{place}.*action(s? column |_)2: {cause}") as error:
        load_dataset(saved(name, tmp_path, arrays))
    assert name in str(error.value)
    assert not [path for path in cache_folder().glob("stores/*") if path.is_dir()]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_says_when_it_is_cut_off(name, tmp_path):
    path = saved(name, tmp_path)
    files = [path] if path.is_file() else [x for x in path.rglob("*.*") if x.suffix != ".json"]
    largest = max(files, key=lambda file: file.stat().st_size)
    os.truncate(largest, largest.stat().st_size - 45)
    with pytest.raises(InputError, match=rf"{name}.*cut off"):
        load_dataset(path)


@pytest.mark.parametrize(
    "name", ["plain.npz", "table.csv", "days", "lists.parquet", "protocol4.pkl"]
)
def test_many_numbered_choices_read_as_one_column_of_their_ids(name, tmp_path):
    path = saved(
        name, tmp_path, ARRAYS | {"actions": np.arange(len(ARRAYS["rewards"]))[:, None] % 9}
    )
    assert load_dataset(path).actions.tolist() == [[i % 9] for i in range(sum(LENGTHS))]
    assert load_dataset(path, continuous_actions=True).actions.max() == 8


def test_a_changed_file_in_a_folder_is_not_served_from_the_cache(tmp_path):
    folder = saved("days", tmp_path)
    assert len(load_dataset(folder).rewards) == sum(LENGTHS)
    (folder / "day8.csv").unlink()
    assert len(load_dataset(folder).rewards) == sum(LENGTHS[1:])


def test_arrays_in_memory_are_read_afresh_and_leave_no_files():
    arrays = episodes([4])
    before = load_dataset(arrays)
    arrays["rewards"][0] = 99
    assert load_dataset(arrays).rewards[0] == 99 != before.rewards[0]
    assert not [path for path in cache_folder().rglob("*") if path.is_file()]


def test_a_data_frame_is_read_as_a_table():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(columns(ARRAYS))
    assert load_dataset(frame).fingerprint == load_dataset(ARRAYS).fingerprint


def test_episodes_may_have_singular_keys_lists_and_a_last_observation():
    listed = [
        {
            "observation": [*x["observations"], x["observations"][0]],
            "action": x["actions"].tolist(),
            "reward": list(x["rewards"]),
            "image_obs": np.zeros((len(x["rewards"]), 2, 2, 3)),
        }
        for x in split(ARRAYS)
    ]
    assert load_dataset(listed).fingerprint == load_dataset(ARRAYS).fingerprint


def test_dictionaries_are_flattened_by_sorted_key_or_in_the_order_asked():
    seen = ARRAYS["observations"]
    parts = {"speed": seen[:, 4:], "arm": {"b": seen[:, 1:4], "a": seen[:, 0]}}
    data = load_dataset(ARRAYS | {"observations": parts})
    assert data.fields("observation") == (("arm/a", 1), ("arm/b", 3), ("speed", 8))
    assert np.array_equal(data.observations, seen)

    by_step = [{"z": row[1:], "y": row[0]} for row in seen]
    assert np.array_equal(load_dataset(ARRAYS | {"observations": by_step}).observations, seen)

    with_camera = ARRAYS | {"observations": parts | {"camera": np.zeros((len(seen), 4, 4, 3))}}
    with pytest.raises(InputError, match=r"camera .*images.*--observation-columns"):
        load_dataset(with_camera)
    chosen = load_dataset(with_camera, observation_columns=["speed", "arm/a"])
    assert np.array_equal(chosen.observations, seen[:, [*range(4, 12), 0]])


def test_episodes_must_agree_on_their_columns():
    first, second = split(episodes([2, 2]))
    with pytest.raises(InputError, match=r"episode 1 .*sizes are \[4, 3\], but were \[5, 3\]"):
        load_dataset([first, second | {"observations": second["observations"][:, :4]}])


def test_the_user_chooses_which_flags_end_an_episode(tmp_path):
    path = write_hdf5(tmp_path / "a.hdf5", episodes([4, 3]) | {"timeouts": np.arange(7) == 1})

    def lengths(**layout):
        return np.diff(load_dataset(path, **layout).episode_starts).tolist()

    assert lengths() == [2, 2, 3]
    assert lengths(end_flags="terminals") == [4, 3]
    assert lengths(end_flags=["timeouts"]) == [2, 5]
    assert lengths(end_flags="terminals", episode_steps=3) == [3, 1, 3]
    assert lengths(end_flags="none", episode_steps=3) == [3, 3, 1]


def test_other_arrays_beside_d4rls_are_ignored(tmp_path):
    others = {name: np.ones(sum(LENGTHS)) for name in ("states", "action_log_probs", "r")}
    path = write_hdf5(tmp_path / "a.hdf5", ARRAYS | others | {"infos/action": 1, "episode": 2})
    assert load_dataset(path).fingerprint == load_dataset(ARRAYS).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1.0, None, 2.0]}, r"row 1 .*column reward: the value is missing"),
        ({"obs_0": [[1.0], [1.0], [2.0, 3.0]]}, r"row 2 .*column obs_0: it has 2 number"),
        ({"obs_0": [b"a", b"b", b"c"]}, "obs_0 is of type binary.*images"),
    ],
)
def test_a_bad_parquet_cell_is_named(change, message, tmp_path):
    write_parquet(tmp_path / "a.parquet", columns(episodes([3])) | change)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "a.parquet")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_no_file_gets_to_run_code(tmp_path):
    payload = Calls(os.mkdir, str(tmp_path / "ran"))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([{"rewards": payload}]))
    with pytest.raises(InputError, match=r"a\.pkl, byte \d+: this pickle would run '\w+\.mkdir'"):
        load_dataset(tmp_path / "a.pkl")
    np.savez(tmp_path / "a.npz", **ARRAYS | {"rewards": np.array([payload])})
    with pytest.raises(InputError, match=r"a\.npz: rewards is a pickled object"):
        load_dataset(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_build_an_array_of_pointers(tmp_path):
    forged = Calls(np.ndarray, (1,), np.dtype("O"), b"\x08" * 8)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([split(ARRAYS)[0] | {"rewards": forged}]))
    with pytest.raises(InputError, match="damaged"):
        load_dataset(tmp_path / "a.pkl")


def test_a_pickle_may_hold_other_containers_and_arrays_of_objects(tmp_path):
    extra = {"infos": np.array([{"note": "x"}]), "names": np.array(["a"]), "seed": np.int64(1)}
    listed = [collections.defaultdict(list, x | extra) for x in split(ARRAYS)]
    listed[2]["observations"] = np.asfortranarray(listed[2]["observations"])
    listed[2]["rewards"] = list(listed[2]["rewards"])
    for protocol in (4, 5):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(listed, protocol))
        assert load_dataset(tmp_path / "a.pkl").fingerprint == load_dataset(ARRAYS).fingerprint


def test_an_episode_array_that_cannot_be_read_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS, episode=columns(ARRAYS)["episode"].astype(object))
    with pytest.raises(InputError, match="episode is a pickled object"):
        load_dataset(tmp_path / "a.npz")


def test_a_length_damaged_in_an_arrow_file_does_not_end_the_process(tmp_path):
    path = saved("minari-arrow", tmp_path)
    (file,) = path.glob("data/2/*.arrow")
    length, wrong = (x.to_bytes(8, "little", signed=True) for x in (120, -120))  # 10 rows of 12
    file.write_bytes(file.read_bytes().replace(length, wrong))
    with pytest.raises(InputError, match="damaged"):
        load_dataset(path)


def test_pickles_appended_to_one_file_are_not_taken_for_the_first(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"".join(map(pickle.dumps, split(ARRAYS))))
    with pytest.raises(InputError, match="more follows the first pickle"):
        load_dataset(tmp_path / "a.pkl")


def test_a_size_past_the_limit_is_refused_before_any_step_is_read():
    def repeated(*shape):
        return np.broadcast_to(np.float32(0), (2**31, *shape))

    huge = {"obs": repeated(2), "action": repeated(1), "reward": repeated(), "done": repeated()}
    with pytest.raises(InputError, match="2,147,483,648 steps are more than the limit"):
        load_dataset(huge)
