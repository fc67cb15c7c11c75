"""One dataset in random layouts gives one store, or a refusal; never another store."""

import dataclasses
import pickle
import random

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data import readers
from cdt_fast.errors import InputError
from tests.data.formats import csv_text, write_parquet
from tests.helpers import episodes, write_hdf5

TABLES = {"csv": lambda path, table: path.write_text(csv_text(table)), "parquet": write_parquet}
ARRAYS = {
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "h5": write_hdf5,
    "pkl": lambda path, arrays: path.write_bytes(pickle.dumps(arrays)),
}
ENDS = ("done", "two flags", "is_first", "episode", "step")


@dataclasses.dataclass
class Case:
    lengths: list
    format: str
    order: str
    evidence: set
    shards: int
    closing_rows: bool

    @property
    def must_be_read(self):
        """Otherwise a refusal is right too: the file leaves a doubt."""
        if min(self.lengths) == 1 and "step" not in self.evidence:
            return False
        if {"episode", "step"} <= self.evidence:
            return True
        if self.order in ("in order", "workers"):
            return self.shards == 1 or "step" in self.evidence
        return self.order == "newest first" and self.shards == 1


def draw(rng):
    order = rng.choice(["in order", "in order", "newest first", "workers", "episodes", "shuffled"])
    evidence = set(rng.sample(ENDS, rng.randint(1, 3)))
    # Some orders leave no trace without these.
    evidence |= {"newest first": {"step"}, "shuffled": {"step"}}.get(order, set())
    evidence |= {"episodes": {"episode"}, "workers": {"env_id"}}.get(order, set())
    kind = rng.choice([*TABLES, *TABLES, *ARRAYS])
    lengths = [rng.randint(rng.choice([1, 4, 4]), 12) for _ in range(rng.randint(7, 10))]
    # With flags alone, files that are shorter than episodes look like a file for each episode.
    most = 16 if evidence & {"episode", "step"} else 3
    shards = rng.choice([1, 2, rng.randint(1, most)]) if kind in TABLES else 1
    return Case(lengths, kind, order, evidence, shards, rng.random() < 0.2)


def laid_out(case, arrays, rng):
    """The columns, in the case's order of rows."""
    lengths = np.array(case.lengths) + case.closing_rows
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(n) for n in lengths])
    last = step == lengths[episode] - 1
    table = {}
    for name in ("observations", "actions", "rewards"):
        table[name] = np.full((len(step), *arrays[name].shape[1:]), np.nan, np.float32)
        table[name][~(last & case.closing_rows)] = arrays[name]

    free, worker, begins = [0, 0, 0], [], []  # each worker takes the next episode when it is free
    for length in lengths:
        worker.append(free.index(min(free)))
        begins.append(free[worker[-1]])
        free[worker[-1]] += length
    worker, tick = np.array(worker)[episode], np.array(begins)[episode] + step
    columns = {
        "done": {"done": last},
        "two flags": {"terminals": last & (episode % 2 == 0), "timeouts": last & (episode % 2 > 0)},
        "is_first": {"is_first": step == 0},
        "episode": {"episode": episode + rng.randint(0, 9)},
        "step": {"step": step + rng.randint(0, 1)},
        "env_id": {"env_id": worker},
    }
    for name in sorted(case.evidence):
        table |= columns[name]
    rows = {
        "in order": np.arange(len(step)),
        "newest first": np.arange(len(step))[::-1],
        "shuffled": rng.sample(range(len(step)), len(step)),
    }.get(case.order, np.lexsort((worker, tick)))
    return {name: x[rows] for name, x in table.items()}


def save(case, table, folder, rng):
    folder.mkdir()
    if case.format in ARRAYS:
        ARRAYS[case.format](folder / f"log.{case.format}", table)
        return folder / f"log.{case.format}"
    for stem, name in (("obs", "observations"), ("action", "actions")):
        table |= {f"{stem}_{i}": x for i, x in enumerate(table.pop(name).T)}
    cuts = sorted(rng.sample(range(1, len(table["rewards"])), case.shards - 1))
    for number, rows in enumerate(np.split(np.arange(len(table["rewards"])), cuts), 9):
        path = folder / f"part{number}.{case.format}"
        TABLES[case.format](path, {name: x[rows] for name, x in table.items()})
    return folder if case.shards > 1 else path


def check(seed, folder):
    rng = random.Random(seed)
    case = draw(rng)
    arrays = episodes(case.lengths, 2, 2, seed)
    path = save(case, laid_out(case, arrays, rng), folder, rng)
    try:
        data = load_dataset(path)
    except InputError as error:
        assert not case.must_be_read, (seed, case, str(error))
        return False
    assert np.diff(data.episode_starts).tolist() == case.lengths, (seed, case)
    for name in ("observations", "actions", "rewards"):
        assert np.array_equal(getattr(data, name), arrays[name]), (seed, case)
    return True


@pytest.mark.parametrize("first_seed", [0, 100])
def test_any_layout_gives_the_same_store_or_is_refused(first_seed, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_NUMBERS", 200)
    monkeypatch.setattr("cdt_fast.data.readers.csv.BLOCK_BYTES", 1_500)
    read = [check(seed, tmp_path / str(seed)) for seed in range(first_seed, first_seed + 100)]
    assert sum(read) > 70
