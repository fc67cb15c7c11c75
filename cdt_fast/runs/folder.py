"""A run's folder. One process writes it at a time, and no run overwrites another."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from cdt_fast.config import record
from cdt_fast.errors import InputError
from cdt_fast.files import naming, write_atomically
from cdt_fast.runs.board import Board

CHECKPOINT = "checkpoint.safetensors"
BEST = "best.safetensors"
LOCK = ".lock"
Row = dict[str, Any]


def check_unused(
    path: Path, advice: str = "Choose another --out, or add --resume to continue its run."
) -> None:
    """A process killed before its first file was whole leaves the folder as good as new."""
    leftovers = (LOCK, f"{CHECKPOINT}.partial", "sweep.json.partial")
    if path.exists() and (
        not path.is_dir() or any(p.name not in leftovers for p in path.iterdir())
    ):
        raise InputError(f"{path} is already in use. {advice}")


def check_resumable(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path} has no {CHECKPOINT} to resume from. Start without --resume.")
    if not (path / CHECKPOINT).is_file():
        check_unused(path, f"It has no {CHECKPOINT} to resume from.")


def read_json(path: Path, newest: int = record.VERSION) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: this file is damaged, or not from cdt_fast.") from error
    record.check_version(path, version, newest)
    return content


def read_record(folder: Path) -> dict[str, Any]:
    """A run's config.json. One that was killed as it began has none."""
    path = folder / record.NAME
    return record.migrated(path, read_json(path)) if path.is_file() else {}


def read_metrics(folder: Path, count: int | None = None) -> list[Row]:
    path, rows = folder / "metrics.jsonl", []
    for number, line in enumerate(path.read_bytes().splitlines()[:count], 1):
        try:
            rows.append(json.loads(line))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: this is not JSON.") from error
    return rows


def new_folder(name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on if that is taken."""
    name = re.sub(r"[^\w.-]+", "_", name)
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextlib.contextmanager
def locked(path: Path) -> Iterator["RunFolder"]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{path}: another process is writing this folder.") from None
    with lock:
        yield RunFolder(path)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[Row] = []
        self._board: Board | None = None

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).is_file()

    def write_json(
        self, name: str, content: Mapping[str, Any], version: int = record.VERSION
    ) -> None:
        text = json.dumps({"format_version": version, **content}, indent=2)
        write_atomically(self.path / name, f"{text}\n".encode())

    def log(self, row: Row) -> None:
        self.rows.append(row)
        with naming(self.path / "metrics.jsonl") as path, path.open("a") as file:
            file.write(f"{json.dumps(row)}\n")
        with naming(self.path / "tensorboard") as path:
            new = [row] if self._board else self.rows
            self._board = self._board or Board(path)
            self._board.add(new)

    def rewind(self, count: int) -> None:
        """Takes up the first `count` lines of an earlier attempt, and drops the rest."""
        self.rows = read_metrics(self.path, count) if (self.path / "metrics.jsonl").exists() else []
        self._rewrite()

    def amend(self, scores: Row) -> None:
        """Adds to the last line."""
        self.rows[-1] |= scores
        self._rewrite()
        if self._board is not None:
            with naming(self.path / "tensorboard"):
                self._board.add([{"step": self.rows[-1]["step"], **scores}])

    def _rewrite(self) -> None:
        text = "".join(f"{json.dumps(row)}\n" for row in self.rows)
        write_atomically(self.path / "metrics.jsonl", text.encode())
