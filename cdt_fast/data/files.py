"""Which reader a path needs, and which files decide what it yields."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import h5py

from cdt_fast.data.readers import Reading, minari
from cdt_fast.data.readers.steps import discrete_actions
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

FORMATS = "HDF5, NPZ, CSV, Parquet, a pickle, a Minari folder, or a folder of CSV or Parquet files"
SIGNATURES = {b"PK\x03\x04": "npz", b"PAR1": "parquet", b"\x80": "pickles", b"\x89HDF": "hdf5"}
ENDINGS = {
    "csv": (".csv", ".tsv", ".txt", ".csv.gz"),
    "parquet": (".parquet", ".pq"),
    "pickles": (".pkl", ".pickle"),
}


def files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        cause = "this is not a file" if path.exists() else "no such file"
        raise InputError(
            f"{path}: {cause}. A dataset is builtin:NAME, d4rl:NAME, minari:ID or a path."
        )
    if (data := _minari_data(path)) is not None:
        return sorted(file for file in data.rglob("*") if file.is_file())
    endings = (".csv", ".tsv", ".csv.gz", *ENDINGS["parquet"])
    tables = [x for x in path.glob("[!.]*") if x.is_file() and x.name.lower().endswith(endings)]
    if not tables:
        raise InputError(f"{path}: this folder has no Minari dataset, and no CSV or Parquet files.")
    # day2 comes before day10.
    return sorted(tables, key=lambda x: re.sub(r"\d+", lambda digits: digits[0].zfill(20), x.name))


def read_path(path: Path, reading: Reading) -> Iterator[Chunk]:
    if path.is_file():
        yield from _reader(path).read(path, reading)
    elif (data := _minari_data(path)) is not None:
        yield from minari.read(data, reading)
    else:
        for table in files_of(path):
            yield from _reader(table, ("csv", "parquet")).read(table, reading, is_one_episode=True)
    if reading.all_actions_whole and not reading.layout.continuous_actions:
        raise discrete_actions(str(path), "all whole numbers")


def _minari_data(path: Path) -> Path | None:
    """A `metadata.json` beside a user's own tables does not make them one."""
    for data in (path / "data", path):
        stored = (data / "main_data.hdf5").is_file() or (data / "0").is_dir()
        if stored and (data / minari.METADATA).is_file():
            return data
    return None


def _reader(path: Path, allowed: tuple[str, ...] | None = None) -> ModuleType:
    """By content where the format has a signature, since names mislead."""
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise InputError(f"{path}: the file is empty.")
    names = [name for signature, name in SIGNATURES.items() if start.startswith(signature)]
    if not names and re.search(rb"<(!doctype )?html", start.lower()):
        raise InputError(f"{path}: this is a web page. The download probably failed; try it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer. Fetch the file with git lfs pull.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path}: spreadsheets are not read. Save the sheet as CSV.")
    names += ["hdf5"] if h5py.is_hdf5(path) else []
    names += [name for name, endings in ENDINGS.items() if path.name.lower().endswith(endings)]
    if not names or (allowed and names[0] not in allowed):
        raise InputError(f"{path}: its format is not known. A dataset is {FORMATS}.")
    return importlib.import_module(f"cdt_fast.data.readers.{names[0]}")
