"""Streams a reader's chunks into a store."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cdt_fast.data import store
from cdt_fast.data.store import MANIFEST, VERSION, Chunk
from cdt_fast.errors import InputError

MAX_COLUMNS = {"observations": 4_096, "actions": 256}
MAX_STEPS = 2**31 - 1
MAX_MAGNITUDE = 1e30  # leaves float32 room for differences and for returns


def check_size(source: str, steps: int, observation_dim: int, action_dim: int) -> None:
    """Readers that know the size call this before they read."""
    if steps > MAX_STEPS:
        raise InputError(f"{source}: {steps:,} steps are more than the limit of {MAX_STEPS:,}.")
    for name, columns in (("observations", observation_dim), ("actions", action_dim)):
        if not 1 <= columns <= MAX_COLUMNS[name]:
            raise InputError(
                f"{source}: {name} have {columns:,} columns; from 1 to {MAX_COLUMNS[name]:,} "
                "are supported."
            )


class _ArrayWriter:
    """Appends rows to a .npy file, and keeps their hash and each column's statistics."""

    def __init__(self, file: BinaryIO, row_shape: tuple[int, ...]) -> None:
        self.file, self.row_shape, self.rows = file, row_shape, 0
        self.hash = store.row_hash(row_shape)
        columns = row_shape or (1,)
        self.mean, self.squares = np.zeros(columns), np.zeros(columns)
        self.low, self.high = np.full(columns, np.inf), np.full(columns, -np.inf)
        self._write_header()

    def _write_header(self) -> None:
        # NumPy pads the header so that the first dimension can grow in place.
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.rows, *self.row_shape)}
        self.file.seek(0)
        np.lib.format.write_array_header_1_0(self.file, header)

    def append(self, rows: np.ndarray) -> None:
        rows = np.ascontiguousarray(rows, "<f4")
        self.file.write(rows.data)
        self.hash.update(rows.data)

        # Chan's merge of deviations: sums of raw squares would cancel for an offset sensor.
        table = rows.reshape(len(rows), -1).astype(np.float64)
        mean, total = table.mean(0), self.rows + len(table)
        self.low = np.minimum(self.low, table.min(0))
        self.high = np.maximum(self.high, table.max(0))
        table -= mean
        self.squares += np.einsum("ij,ij->j", table, table)
        self.squares += (mean - self.mean) ** 2 * self.rows * len(table) / total
        self.mean += (mean - self.mean) * len(table) / total
        self.rows = total

    def finish(self) -> dict[str, list[float]]:
        self._write_header()
        std = np.sqrt(self.squares / self.rows)
        figures = {"mean": self.mean, "std": std, "min": self.low, "max": self.high}
        return {name: values.tolist() for name, values in figures.items()}


def write_store(
    folder: Path, source: str, chunks: Iterable[Chunk], facts: Mapping[str, Any] | None = None
) -> None:
    """Fill an empty folder. Steps after the last end are kept, as an episode that was cut short."""
    writers: dict[str, _ArrayWriter] = {}
    bounds, steps = [np.zeros(1, np.int64)], 0
    with contextlib.ExitStack() as files:
        for chunk in chunks:
            rows = len(chunk.ends)
            check_size(source, steps + rows, chunk.observations.shape[1], chunk.actions.shape[1])
            for name in ("observations", "actions", "rewards"):
                values = getattr(chunk, name)
                if name not in writers:
                    file = files.enter_context((folder / f"{name}.npy").open("wb"))
                    writers[name] = _ArrayWriter(file, values.shape[1:])
                writers[name].append(values)
            bounds.append(np.flatnonzero(chunk.ends) + steps + 1)
            steps += rows
        statistics = {name: writer.finish() for name, writer in writers.items()}
    if not steps:
        raise InputError(f"{source}: there are no steps in it.")

    starts = np.concatenate(bounds)
    unfinished = int(steps - starts[-1])
    starts = np.append(starts, steps) if unfinished else starts
    np.save(folder / "episode_starts.npy", starts)
    returns = store.returns_to_go(np.load(folder / "rewards.npy", mmap_mode="r"), starts)
    np.save(folder / "returns_to_go.npy", returns)

    manifest = {
        "version": VERSION,
        "fingerprint": store.fingerprint((writer.hash for writer in writers.values()), starts),
        "unfinished_steps": unfinished,
        "statistics": statistics,
        **(facts or {}),
    }
    manifest["checksum"] = store.checksum(folder, json.loads(json.dumps(manifest)))
    (folder / MANIFEST).write_text(json.dumps(manifest))
    for path in folder.iterdir():
        with path.open("r+b") as written:
            os.fsync(written.fileno())
