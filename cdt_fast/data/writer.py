"""Streams a reader's chunks into a store."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from cdt_fast.data import store
from cdt_fast.data.arrangement import Arrangement
from cdt_fast.data.categories import ROLES, entries
from cdt_fast.data.levels import level_facts
from cdt_fast.data.store import MANIFEST, VALUES, VERSION, Chunk
from cdt_fast.data.termination import Cause, refined
from cdt_fast.errors import InputError

MAX_COLUMNS = {"observations": 4_096, "actions": 256}
MAX_STEPS = 2**31 - 1
MAX_MAGNITUDE = 1e30  # leaves float32 room for differences and for returns
Statistics = dict[str, dict[str, list[float]]]


class Review(Protocol):
    """For a source whose episodes, and whose faults, are known only after its last row."""

    def arrange(self, arrays: Mapping[str, np.ndarray]) -> Arrangement:
        """It may write to the arrays, and must then give an order."""

    def check(
        self, arrays: Mapping[str, np.ndarray], statistics: Statistics, starts: np.ndarray
    ) -> None: ...


class _Written(NamedTuple):
    arrays: dict[str, np.ndarray]
    statistics: Statistics
    hashes: list[Any]
    arrangement: Arrangement  # as the chunks have it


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
        by_column = (
            np.asfortranarray(table) if table.shape[1] < 12 else table
        )  # short rows are slow
        self.low = np.minimum(self.low, by_column.min(0))
        self.high = np.maximum(self.high, by_column.max(0))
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


def _write_values(folder: Path, source: str, chunks: Iterable[Chunk]) -> _Written:
    writers: dict[str, _ArrayWriter] = {}
    ends, causes, finals, steps = [], [], [], 0
    with contextlib.ExitStack() as files:
        for chunk in chunks:
            rows = len(chunk.rewards)
            check_size(source, steps + rows, chunk.observations.shape[1], chunk.actions.shape[1])
            for name in VALUES:
                values = getattr(chunk, name)
                if name not in writers:
                    file = files.enter_context((folder / f"{name}.npy").open("wb"))
                    writers[name] = _ArrayWriter(file, values.shape[1:])
                writers[name].append(values)
            if np.size(chunk.ends):
                ends.append(np.add(chunk.ends, steps))
                causes.append(np.asarray(chunk.causes))
                finals.append(chunk.final_observations)
            steps += rows
        statistics = {name: writer.finish() for name, writer in writers.items()}
    if not steps:
        raise InputError(f"{source}: there are no steps in it.")
    arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r+") for name in VALUES}
    if not ends or ends[-1][-1] < steps:
        ends.append(np.array([steps]))
        causes.append(np.array([Cause.CUT]))
        finals.append(None)
    stops, ended = np.concatenate(ends), np.concatenate(causes)
    plan = Arrangement(None, stops, ended, np.diff(stops, prepend=0), ended[-1] != Cause.CUT)
    if any(x is not None for x in finals):
        blank = np.full(arrays["observations"].shape[1], np.nan)
        pairs = zip(finals, ends, strict=True)
        parts = [np.broadcast_to(blank if x is None else x, (len(e), len(blank))) for x, e in pairs]
        plan = plan._replace(final_observations=np.concatenate(parts, dtype=np.float32))
    return _Written(arrays, statistics, [x.hash for x in writers.values()], plan)


def _rewritten(folder: Path, source: str, first: _Written, order: np.ndarray) -> _Written:
    for name in VALUES:
        (folder / f"{name}.npy").unlink()  # it lasts as long as it is mapped
    pieces = len(order) * first.arrays["observations"].shape[1] // (1 << 21) + 1
    chunks = (
        Chunk(*(x[rows] for x in first.arrays.values()))
        for rows in np.array_split(order, min(pieces, len(order)))
    )
    return _write_values(folder, source, chunks)


def write_store(
    folder: Path,
    source: str,
    chunks: Iterable[Chunk],
    facts: Mapping[str, Any] | None = None,
    review: Review | None = None,
) -> None:
    """Fill an empty folder. Steps after the last end are kept, as an episode that was cut short.

    Among the `facts`, `observation_categories` and `action_categories` are `Categories`.
    """
    written = _write_values(folder, source, chunks)
    plan = written.arrangement if review is None else review.arrange(written.arrays)
    if plan.order is not None:
        written = _rewritten(folder, source, written, plan.order)
    starts, rewards = plan.starts, written.arrays["rewards"]
    if review is not None:
        review.check(written.arrays, written.statistics, starts)
    np.save(folder / "episode_starts.npy", starts)
    np.save(folder / "returns_to_go.npy", store.returns_to_go(rewards, starts))
    if plan.final_observations is not None:
        np.save(folder / "final_observations.npy", plan.final_observations)

    facts = dict(facts or {})
    categories = {role: facts.pop(f"{role}_categories", {}) for role in ROLES}
    words = [sorted((i, list(x)) for i, x in found.items() if x) for found in categories.values()]
    if any(words):  # the same codes for other words are other data
        written.hashes.append(hashlib.sha256(json.dumps(words).encode()))
    manifest = {
        "version": VERSION,
        "fingerprint": store.fingerprint(written.hashes, starts),
        "unfinished_steps": 0 if plan.is_finished else int(starts[-1] - starts[-2]),
        "statistics": written.statistics,
        "true_ends_from": "stated",
        "has_final_observations": plan.final_observations is not None,
        **level_facts(written.arrays["actions"], categories["action"]),
        **{f"{x}_categories": entries(categories[x], written.arrays[f"{x}s"]) for x in ROLES},
        **facts,
    }
    causes, manifest["payouts"] = refined(plan.causes, starts, rewards, manifest)
    np.save(folder / "end_causes.npy", causes)
    manifest["checksum"] = store.checksum(folder, json.loads(json.dumps(manifest)))
    (folder / MANIFEST).write_text(json.dumps(manifest))
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
