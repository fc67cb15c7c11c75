"""A run's folder. One process writes it at a time, and no run overwrites another."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from cdt_fast.acting.tensor_file import (
    check_shapes,
    check_sum,
    load_header,
    load_tensors,
    save_tensors,
)
from cdt_fast.config import flag
from cdt_fast.errors import InputError
from cdt_fast.files import naming, write_atomically
from cdt_fast.runs.board import Board

VERSION = 1
CHECKPOINT = "checkpoint.safetensors"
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


def saved_choices(path: Path) -> dict[str, Any]:
    """The recipe and the set-up of the run in this folder, if it has a checkpoint."""
    if not (path / CHECKPOINT).is_file():
        return {}
    header = load_header(path / CHECKPOINT, "checkpoint", VERSION)
    return _recipe(header) | (header.get("setup") or setup_from_config(path / "config.json"))


def setup_from_config(path: Path) -> dict[str, Any]:
    """For a checkpoint without one. A run that was killed as it began has no config.json either."""
    config = read_json(path) if path.exists() else {}
    setup = {
        name: config.get(name)
        for name in ("preset", "backend", "precision", "matmul", "simd", "kernels")
    }
    if setup["backend"] == "triton":
        setup["kernels"] = setup["kernels"] or "parts"  # the format leaves this key optional
    threads = re.search(r"(\d+) threads", config.get("runtime", ""))
    setup |= {"device": "cpu" if threads else "cuda", "threads": threads and int(threads[1])}
    return setup if config else {}


def _recipe(header: dict[str, Any]) -> dict[str, Any]:
    return {"holdout": 0.0} | header.get("recipe", {})  # the format leaves this key optional


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: this file is damaged, or not from cdt_fast.") from error
    if version != VERSION:
        raise InputError(
            f"{path}: this file has format version {version}, and this release reads version "
            f"{VERSION}. Upgrade cdt_fast."
        )
    return content


def parse_metrics(path: Path, lines: list[bytes]) -> list[Row]:
    rows = []
    for number, line in enumerate(lines, 1):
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

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": VERSION, **content}, indent=2)
        write_atomically(self.path / name, f"{text}\n".encode())

    def log(self, row: Row) -> None:
        self.rows.append(row)
        with naming(self.path / "metrics.jsonl") as path, path.open("a") as file:
            file.write(f"{json.dumps(row)}\n")
        with naming(self.path / "tensorboard") as path:
            new = [row] if self._board else self.rows
            self._board = self._board or Board(path)
            self._board.add(new)

    def save_checkpoint(
        self, state: Mapping[str, Tensor], recipe: Mapping[str, Any], setup: Mapping[str, Any]
    ) -> None:
        """A resumed run must have the same `recipe`, and takes over the `setup`."""
        header = {"recipe": recipe, "setup": setup, "rows": len(self.rows)}
        save_tensors(self.path / CHECKPOINT, "checkpoint", VERSION, state, header)

    def load_checkpoint(
        self, like: Mapping[str, Tensor], recipe: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """Also drops the metrics logged after the checkpoint, since those steps are run again."""
        path = self.path / CHECKPOINT
        state, header = load_tensors(path, "checkpoint", VERSION)
        check_sum(path, state, header)
        saved = _recipe(header)
        if saved.get("fingerprint") != recipe["fingerprint"]:
            raise InputError(f"{path}: this run was trained on other data.")
        for name, value in recipe.items():
            if saved.get(name) != value:
                raise InputError(
                    f"{path}: this run has {flag(name)} {saved.get(name)}, not {value}. "
                    "Resume with the flags that started it."
                )
        check_shapes(path, state, {name: tensor.shape for name, tensor in like.items()})

        metrics = self.path / "metrics.jsonl"
        lines = metrics.read_bytes().splitlines()[: header["rows"]] if metrics.exists() else []
        self.rows += parse_metrics(metrics, lines)
        write_atomically(metrics, b"".join(line + b"\n" for line in lines))
        return state
