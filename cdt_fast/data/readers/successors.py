"""The observation after each episode's last action, where a source has it."""

import tempfile
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

from cdt_fast.data.cache import scratch_folder


class Successors:
    """Ends are known only later, so it keeps on disk each one that is not simply the next row."""

    def __init__(self) -> None:
        self.file: IO[bytes] | None = None

    def add(self, first_row: int, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """For each part of the observation: a block [rows, width], and what followed each row."""
        pairs = [(now, after.reshape(now.shape)) for now, after in parts]
        breaks = np.zeros(len(pairs[0][0]), bool)
        breaks[-1] = True
        for now, after in pairs:
            breaks[np.flatnonzero(np.ma.filled(now[1:] != after[:-1], True)) // now.shape[1]] = True
        values = np.concatenate([np.ma.filled(x[breaks] + 0.0, np.nan) for _, x in pairs], 1)
        records = np.empty(len(values), _record(values.shape[1]))
        with np.errstate(over="ignore"):
            records["row"], records["value"] = first_row + np.flatnonzero(breaks), values
        self.file = self.file or tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        self.file.write(records.data)

    def after(
        self, rows: np.ndarray, known: np.ndarray, observations: np.ndarray, parts: Sequence[int]
    ) -> np.ndarray | None:
        """What followed these rows: NaN where the source lacks it, and None if it has none.

        `known` has the row that holds it, or -1. `parts` has where the source's parts begin.
        """
        if self.file is None and (known < 0).all():
            return None
        found = np.where(known[:, None] < 0, np.float32("nan"), observations[known])
        if self.file is not None:
            records = np.memmap(self.file, _record(observations.shape[1]), "r")
            nearest = records[np.searchsorted(records["row"], rows).clip(max=len(records) - 1)]
            own, its = (np.searchsorted(parts, x, "right") for x in (rows, nearest["row"]))
            is_kept, runs_on = nearest["row"] == rows, (nearest["row"] > rows) & (own == its)
            found[is_kept] = nearest["value"][is_kept]
            found[runs_on] = observations[rows[runs_on] + 1]
        found[~np.isfinite(found).all(1)] = np.nan
        return found


def _record(width: int) -> np.dtype:
    return np.dtype([("row", np.int64), ("value", np.float32, (width,))])
