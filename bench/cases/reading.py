"""Each reader, into an empty cache, beside its library's bare parse of the same file."""

import json
import pickle
from functools import partial

import numpy as np

from bench import inputs
from cdt_fast import load_dataset

SMALL, LARGE = 4_000, 200_000
# A label, then the files' kind, their number and the flags.
SOURCES = {
    "HDF5": ("hdf5", 1, {}),
    "NPZ": ("npz", 1, {}),
    "a pickle": ("pkl", 1, {}),
    "Parquet": ("parquet", 1, {}),
    "CSV": ("csv", 1, {}),
    "four CSV sources": ("csv", 4, {}),
    "CSV with times and blanks": ("plant.csv", 1, inputs.PLANT),
    "CSV with a formula": ("csv", 1, {"reward_formula": inputs.FORMULA}),
    "JSON Lines": ("jsonl", 1, {}),
    "a workbook": ("xlsx", 1, {}),
}
PARSED_IN_PYTHON = ("jsonl", "xlsx")  # their large files are a tenth of the others


def _parse(path):
    import h5py
    import pyarrow.csv
    import pyarrow.parquet
    import python_calamine

    match path.suffix:
        case ".hdf5":
            with h5py.File(path) as file:
                return [x[()] for x in file.values()]
        case ".npz":
            with np.load(path) as file:
                return dict(file)
        case ".pkl":
            return pickle.loads(path.read_bytes())
        case ".parquet":
            return pyarrow.parquet.read_table(path)
        case ".csv":
            return pyarrow.csv.read_csv(path)
        case ".jsonl":
            return list(map(json.loads, path.read_text().splitlines()))
        case ".xlsx":
            return python_calamine.load_workbook(path).get_sheet_by_index(0).to_python()


def _files(kind, count, steps):
    return [inputs.logs(kind, steps // count, seed) for seed in range(count)]


def bare(kind, count, steps):
    paths = _files(kind, count, steps)
    return lambda: list(map(_parse, paths))


def ours(kind, count, steps, flags):
    return inputs.empty_cache()(partial(load_dataset, _files(kind, count, steps), **flags))


GROUPS = {
    f"reading {label}, by steps: {steps:,}": {
        "the bare parse": partial(bare, kind, count, steps),
        "load_dataset": partial(ours, kind, count, steps, flags),
    }
    for label, (kind, count, flags) in SOURCES.items()
    for steps in (SMALL, LARGE // 10 if kind in PARSED_IN_PYTHON else LARGE)
}
