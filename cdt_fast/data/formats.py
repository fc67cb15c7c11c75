"""Which reader a path needs, and which files decide what it yields."""

import filecmp
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import h5py

from cdt_fast.data.readers import Reading, minari
from cdt_fast.data.readers.names import by_number
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

FORMATS = (
    "CSV, Parquet, an Excel workbook, JSON Lines, a folder of such tables, HDF5, NPZ, a pickle, "
    "or a Minari folder"
)
PACKED = "", ".gz", ".bz2", ".zst"
SIGNATURES = {b"PK\x03\x04": "npz", b"PAR1": "parquet", b"\x80": "pickles", b"\x89HDF": "hdf5"}
ENDINGS = {
    "csv": tuple(x + y for x in (".csv", ".tsv", ".txt") for y in PACKED),
    "jsonl": tuple(x + y for x in (".jsonl", ".ndjson") for y in PACKED),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "parquet": (".parquet", ".pq"),
    "pickles": (".pkl", ".pickle"),
}
# A folder's tables are of the first of these kinds that it has; others are often copies or notes.
TABLES = ("csv", "parquet"), ("workbook",), ("jsonl",)
# In a folder of tables, these may hold steps that would be missed.
OTHER_DATA = {
    *(".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".xlsx", ".xls", ".ods", ".feather", ".arrow"),
    *(".zip", ".csv", ".tsv", ".parquet"),
}
_NUMBER = rb'"?-?[\d.][\d.eE+-]{0,30}"?'
ROW_OF_NUMBERS = re.compile(
    rb"(?m)([,;\t|] ?%b){2} ?([,;\t|\r]|$)|\d( +%b){2}\r?$" % (_NUMBER, _NUMBER)
)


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
    return _folder(path)[0]


def read_path(path: Path, reading: Reading) -> Iterator[Chunk]:
    try:
        if path.is_file():
            yield from _reader(path).read(path, reading)
        elif (data := _minari_data(path)) is not None:
            yield from _read_minari(data, reading)
        else:
            tables, others = _folder(path)
            reading.meta.parts_are = "files"
            reading.facts["unused_files"] = [str(file.relative_to(path)) for file in others[:1_000]]
            for table in tables:
                yield from _reader(table, sum(TABLES, ())).read(table, reading)
    except MemoryError as error:
        raise InputError(
            f"{path}: reading it takes more memory than there is. It may be damaged."
        ) from error


def _read_minari(data: Path, reading: Reading) -> Iterator[Chunk]:
    """Arrow ends the process over a damaged file that it has not been asked to validate."""
    import pyarrow as pa

    try:
        for file in data.glob("*/*.arrow"):
            with pa.memory_map(str(file)) as mapped:
                pa.ipc.open_file(mapped).read_all().validate(full=True)
        yield from minari.read(data, reading)
    except InputError:
        raise
    except (pa.ArrowException, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{data}: the dataset is cut off or damaged ({error}).") from error


def _folder(path: Path) -> tuple[list[Path], list[Path]]:
    """The tables in a folder and below it, in order, and the other files."""
    is_lerobot = (path / "meta").is_dir() and (path / "data").is_dir()  # meta has tables too
    files: dict[Path, Path] = {}
    for folder, inner, names in os.walk(path / "data" if is_lerobot else path, followlinks=True):
        above = Path(folder).resolve(), *Path(folder).resolve().parents
        inner[:] = [
            x
            for x in inner
            if not x.startswith((".", "__")) and Path(folder, x).resolve() not in above
        ]
        for file in (Path(folder, x) for x in sorted(names) if not x.startswith((".", "~$"))):
            if file.is_file() and (file.resolve() not in files or not file.is_symlink()):
                files[file.resolve()] = file  # a link such as latest.csv adds no steps

    ordered = sorted(files.values(), key=by_number)
    found = ([file for file in ordered if _is_table(file, kinds)] for kinds in TABLES)
    if not (tables := next(filter(None, found), None)):
        raise InputError(
            f"{path}: this folder has no Minari dataset, and no CSV or Parquet files, workbooks or "
            "JSON Lines."
        )
    others = sorted(set(ordered).difference(tables), key=by_number)
    namesakes: dict[tuple[str, int], Path] = {}
    for file in tables:
        first = namesakes.setdefault((file.name, file.stat().st_size), file)
        if first != file and filecmp.cmp(first, file, shallow=False):
            raise InputError(f"{file} and {first} are copies. Move one of them out of {path}.")
    for file in others:
        is_log = file.suffix.lower() in ("", ".log", ".dat", ".tab") and _has_rows(file)
        if is_log or OTHER_DATA.intersection(Path(file.name.lower()).suffixes):
            raise InputError(
                f"{file}: it may hold steps, but it is not of the kind of {tables[0].name}. Save "
                f"it as that, or move it out of {path} and give --dataset both."
            )
    return tables, others


def _is_table(path: Path, kinds: tuple[str, ...]) -> bool:
    name = path.name.lower()
    is_named = any(name.endswith(ENDINGS[kind]) for kind in kinds)
    return is_named and not (name.endswith(".txt") and not _has_rows(path))


def _has_rows(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1 << 16).replace(b"\0", b"")  # as UTF-16 has
    return start.startswith(b"PAR1") or bool(ROW_OF_NUMBERS.search(start))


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
    if path.suffix.lower() in ENDINGS["workbook"]:  # it is a ZIP archive, as NPZ is
        names = ["workbook"]
    names += ["hdf5"] if h5py.is_hdf5(path) else []
    names += [name for name, endings in ENDINGS.items() if path.name.lower().endswith(endings)]
    if not names or (allowed and names[0] not in allowed):
        raise InputError(f"{path}: its format is not known. A dataset is {FORMATS}.")
    return importlib.import_module(f"cdt_fast.data.readers.{names[0]}")
