import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data import readers
from cdt_fast.data.cache import cache_folder
from cdt_fast.data.readers import hdf5
from cdt_fast.errors import InputError
from tests.helpers import episodes, write_hdf5


@pytest.fixture
def load(tmp_path):
    def load(lengths=(5,), **changes):
        arrays = {k: v for k, v in (episodes(lengths) | changes).items() if v is not None}
        return load_dataset(write_hdf5(tmp_path / "logs.hdf5", arrays))

    return load


def stores():
    return [path for path in cache_folder().glob("stores/*") if path.is_dir()]


def test_return_to_go_includes_its_own_step(load):
    assert load(rewards=np.arange(1.0, 6)).returns_to_go.tolist() == [15, 14, 12, 9, 5]


def test_return_to_go_restarts_after_a_timeout(load):
    data = load(rewards=np.arange(1.0, 6), timeouts=[0, 1, 0, 0, 0])
    assert data.returns_to_go.tolist() == [3, 2, 12, 9, 5]
    assert data.episode_returns.tolist() == [3, 12]


def test_an_unflagged_last_episode_is_kept_and_reported(load):
    facts = load(rewards=np.ones(5), terminals=[0, 1, 0, 0, 0]).describe()
    assert (facts["episodes"], facts["unfinished_steps"], facts["return_max"]) == (2, 3, 3)
    assert load().describe()["unfinished_steps"] == 0


def test_the_way_arrays_were_saved_does_not_change_the_store(load, monkeypatch):
    plain, arrays = load([3, 9, 1]), episodes([3, 9, 1])
    monkeypatch.setattr(readers, "CHUNK_NUMBERS", 22)  # two rows a chunk
    other = load(
        observations=arrays["observations"].astype(">f8"),
        actions=np.asfortranarray(arrays["actions"]),
        rewards=arrays["rewards"][:, None],
        terminals=None,
        timeouts=arrays["terminals"].astype(np.float32)[:, None],
    )
    assert other.fingerprint == plain.fingerprint
    assert np.array_equal(other.returns_to_go, plain.returns_to_go)
    assert np.array_equal(other.observations, arrays["observations"])
    for name in ("mean", "std", "min", "max"):
        expected = getattr(arrays["observations"], name)(0)
        np.testing.assert_allclose(other.statistic("observations", name), expected, atol=1e-6)


def with_value(name, index, value):
    array = episodes([5])[name].astype(np.float64)
    array[index] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            with_value("observations", (3, 2), np.nan),
            r"row 3 \(from 0\), observations column 2: nan",
        ),
        (with_value("actions", (4, 0), -np.inf), r"row 4 .*actions column 0: -inf is not a finite"),
        (with_value("rewards", 2, 1e300), r"row 2 .*rewards: 1e\+300 is beyond"),
        (with_value("terminals", 3, 0.5), r"row 3 .*terminals: 0.5 is neither 0 nor 1"),
        ({"timeouts": np.zeros(4)}, "differ in length .*terminals 5, timeouts 4"),
        ({"rewards": None}, "no array named rewards. The file has: actions, observations"),
        ({"terminals": None}, "no array named terminals or timeouts"),
        ({"rewards": np.zeros((5, 2))}, r"rewards has shape \(5, 2\)"),
        ({"rewards": 1.0}, "rewards must be an array of numbers"),
        ({"observations": np.zeros((5, 8, 8, 3))}, "images are not supported"),
        ({"observations": np.zeros((5, 5000))}, "5,000 columns; from 1 to 4,096"),
        ({name: array[:0] for name, array in episodes([5]).items()}, "no steps"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_place(changes, message, load, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_NUMBERS", 22)
    with pytest.raises(InputError, match=rf"logs\.hdf5.*{message}"):
        load(**changes)
    assert not stores()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut off"),
        (lambda _: b"<!DOCTYPE html><title>503</title>", "web page"),
        (lambda _: b"a,b\n1,2\n", "format is not known"),
        (lambda _: b"", "empty"),
    ],
)
def test_a_failed_download_is_called_one(damage, message, logs):
    logs.write_bytes(damage(logs.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_dataset(logs)
    assert not stores()


def test_an_array_kept_in_another_file_is_refused(logs, tmp_path):
    other = shutil.copy(logs, tmp_path / "other.hdf5")
    with h5py.File(logs, "r+") as file:
        del file["rewards"]
        file["rewards"] = h5py.ExternalLink(other, "rewards")
    with pytest.raises(InputError, match="rewards is kept in another file"):
        load_dataset(logs)


def test_a_changed_file_is_not_served_from_the_cache(logs):
    before, stamp = load_dataset(logs), logs.stat()
    with h5py.File(logs, "r+") as file:
        file["rewards"][0] = 99
    os.utime(logs, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert load_dataset(logs).rewards[0] == 99 != before.rewards[0]


def test_a_file_that_changes_while_it_is_read_is_not_cached(logs, monkeypatch):
    read = hdf5.read
    monkeypatch.setattr(hdf5, "read", lambda path, how: read(write_hdf5(path, episodes([4])), how))
    with pytest.raises(InputError, match="changed while it was read"):
        load_dataset(logs)
    assert not stores()


def test_two_processes_make_one_store(logs):
    code = f"import cdt_fast; print(cdt_fast.load_dataset({str(logs)!r}).fingerprint)"
    jobs = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"]
    printed = {job.communicate()[0].decode().strip() for job in jobs}
    assert printed == {load_dataset(logs).fingerprint}
    assert len(stores()) == 1
