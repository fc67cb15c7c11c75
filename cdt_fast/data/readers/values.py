"""Values that would wreck the scales: a few wild ones, or movements too small for float32."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

MOST_ROUNDING = 0.05  # of a column's deviation
FEW, TAIL = 10, 50  # how many values can be called stray; how many below them show the tail's shape
# How far beyond all the rest a value is wild: one or two alone, and up to FEW.
GAPS = {"observations": (10, 1e3), "actions": (10, 1e3), "rewards": (50, 1e5)}
CODE_GAP = 10
# What loggers write for "no reading".
CODES = re.compile(r"(-99|-?9{3,})(\.(9+|25))?|-?3276[78]|6553[45]|-?21474836\d\d|42949673\d\d")


class Rounding:
    """Compares what float32 takes from each column with how much it moves, on a sample of rows."""

    def __init__(self) -> None:
        self._first: np.ndarray | None = None
        self._count, self._sums = 0, np.zeros(())

    def add(self, values: Sequence[np.ndarray]) -> None:
        """Observations, actions and rewards, each [rows, width], as the source has them."""
        if not len(values[0]) or all(np.can_cast(x.dtype, np.float32) for x in values):
            return
        stride = int(len(values[0]) ** 0.5) // 8 | 1
        exact = np.concatenate([x[::stride] for x in values], 1, dtype=np.float64)
        both = np.stack([exact, exact.astype(np.float32) - exact])
        if self._first is None:
            self._first = both[:, :1].copy()
        both -= self._first
        self._sums = self._sums + np.stack([both.sum(1), np.einsum("krc,krc->kc", both, both)])
        self._count += len(exact)

    def first_loss(self) -> tuple[int, float, float] | None:
        """A column that float32 would flatten, its level and its deviation."""
        if self._first is None:
            return None
        mean, square = self._sums / self._count
        moves, lost = np.sqrt((square - mean**2).clip(0))
        level = self._first[0, 0] + mean[0]
        is_real = moves > np.maximum(1e-13 * np.abs(level), 1e-30)  # not float64's own noise
        columns = np.flatnonzero(is_real & (lost > MOST_ROUNDING * moves))
        return next(((int(i), float(level[i]), float(moves[i])) for i in columns), None)


class Wild(NamedTuple):
    row: int
    column: int
    value: float
    how_many: int
    low: float  # of all the other values
    high: float


def wild_values(
    name: str, array: np.ndarray, figures: Mapping[str, list[float]], starts: np.ndarray
) -> Iterator[Wild]:
    """For each column of a store's array that has any. `figures` are the array's statistics."""
    table = array.reshape(len(array), -1)
    sample = np.array(table[:: max(len(table) // 4_096, 1)])
    if len(sample) <= 2 * FEW:
        return
    centres = np.median(sample, 0)
    usual = np.partition(np.abs(sample - centres), -FEW - 1, 0)[-FEW - 1]
    for column, (low, high) in enumerate(zip(figures["min"], figures["max"], strict=True)):
        centre = centres[column]
        is_far = max(high - centre, centre - low) > GAPS[name][0] * usual[column]
        if is_far or _is_code(low) or _is_code(high):
            values = np.array(table[:, column])
            rows = _wild_rows(name, values, centre, (low, high), starts)
            if len(rows):
                rest, row = np.delete(values, rows), int(rows.min())
                yield Wild(row, column, float(values[row]), len(rows), rest.min(), rest.max())


def _is_code(value: float) -> bool:
    return bool(CODES.fullmatch(np.format_float_positional(np.float32(value), trim="-")))


def _wild_rows(
    name: str, values: np.ndarray, centre: float, extremes: tuple[float, float], starts: np.ndarray
) -> np.ndarray:
    distances = np.abs(values - centre)

    def is_bonus(rows: np.ndarray) -> bool:
        """A prize or a penalty at episodes' ends may be of any size, if it is not one freak."""
        return name == "rewards" and bool(np.isin(rows + 1, starts).all())

    coded = np.flatnonzero(np.isin(values, [x for x in extremes if _is_code(x)]))
    if 0 < len(coded) < len(values) / 2 and not (is_bonus(coded) and len(coded) > 1):
        rest = np.delete(distances, coded).max()
        # Beside a constant, 99 may well be the one level that is used.
        if distances[coded].max() > max(CODE_GAP * rest, 0 if rest else 999):
            return coded

    moved = np.flatnonzero(distances)  # the resting level of a sparse column has no scale
    tail = min(max(len(moved) // 5, 5), TAIL)
    farthest = np.argpartition(distances[moved], -min(FEW + tail + 1, len(moved)))
    rows = moved[farthest[-FEW - tail - 1 :]]
    rows = rows[np.argsort(-distances[rows])]
    logs = np.log(distances[rows], dtype=np.float64)
    for count in range(min(FEW, len(rows) - tail - 1), 0, -1):
        stray, gap = rows[:count], logs[count - 1] - logs[count]
        # Hill's estimate of the tail. Heavy ones leave wide gaps: 12 times it comes once in 50,000.
        heaviness = np.mean(logs[count : count + tail] - logs[count + tail])
        least = GAPS[name][count > 2 or is_bonus(stray)]
        if gap < max(math.log(least), 12 * heaviness / count) or (is_bonus(stray) and count > 1):
            continue
        # Observations are scaled by their deviation, which a long log may keep sound.
        squares = np.square(distances, dtype=np.float64)
        if name != "observations" or squares[stray].sum() > squares.sum() / 2:
            return stray
    return rows[:0]
