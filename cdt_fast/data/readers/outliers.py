"""Values that would wreck the scales: a few wild ones, or movements too small for float32."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

MOST_ROUNDING = 0.05  # of a column's deviation
FEW, TAIL = 10, 50  # how many values can be called stray; how many below them show the tail's shape
# How many times as far as all the rest a value is wild: one or two alone, and up to FEW. Actions
# are scaled by their range, so one at five times the others already triples the error.
GAPS = {"observations": (10, 1e3), "actions": (3, 1e3), "rewards": (50, 1e5)}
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
        if not len(exact := exact[~np.isnan(exact).any(1)]):
            return
        both = np.stack([exact, exact.astype(np.float32) - exact])
        if self._first is None:
            self._first = both[:, :1].copy()
        both -= self._first
        self._sums = self._sums + np.stack([both.sum(1), np.einsum("krc,krc->kc", both, both)])
        self._count += len(exact)

    def first_loss(self, exempt: Collection[int]) -> tuple[int, float, float] | None:
        """A column that float32 would flatten, its level and its deviation."""
        if self._first is None:
            return None
        mean, square = self._sums / self._count
        moves, lost = np.sqrt((square - mean**2).clip(0))
        level = self._first[0, 0] + mean[0]
        is_real = moves > np.maximum(1e-13 * np.abs(level), 1e-30)  # not float64's own noise
        columns = np.flatnonzero(is_real & (lost > MOST_ROUNDING * moves))
        return next(
            ((int(i), float(level[i]), float(moves[i])) for i in columns if i not in exempt), None
        )


class Outlier(NamedTuple):
    row: int
    column: int
    value: float
    how_many: int
    low: float  # of all the other values
    high: float


def find_outliers(
    name: str, array: np.ndarray, figures: Mapping[str, list[float]], starts: np.ndarray
) -> Iterator[Outlier]:
    """For each column of a store's array that has any. `figures` are the array's statistics."""
    table = array.reshape(len(array), -1)
    sample = np.array(table[:: max(len(table) // 4_096, 1)])
    if len(sample) <= 2 * FEW:
        return
    for column, extremes in enumerate(zip(figures["min"], figures["max"], strict=True)):
        some = sample[:, column]
        centre = np.median(some)
        # The sample only saves time: it shows which columns cannot have any.
        usual = np.partition(np.abs(some - centre), -FEW - 1)[-FEW - 1]
        is_far = max(abs(x - centre) for x in extremes) > GAPS[name][0] * usual
        if not (is_far or _placeholders(name, some, centre, extremes)):
            continue
        values = np.array(table[:, column])
        rows = np.flatnonzero(np.isin(values, _placeholders(name, values, centre, extremes)))
        if not 0 < len(rows) < len(values) / 2 or (len(rows) > 1 and _is_bonus(name, rows, starts)):
            rows = _strays(name, np.abs(values - centre), starts)
        if len(rows):
            rest, row = np.delete(values, rows), int(rows.min())
            yield Outlier(row, column, float(values[row]), len(rows), rest.min(), rest.max())


def coded_rows(name: str, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Where one column of such an array has a code for "no reading". It may have NaN too."""
    extremes = [x for x in (np.nanmin(values), np.nanmax(values)) if _is_code(x)]
    known = values[~np.isnan(values)] if extremes else values[:0]
    if len(known) <= 2 * FEW:
        return np.zeros(0, int)
    rows = np.flatnonzero(np.isin(values, _placeholders(name, known, np.median(known), extremes)))
    return rows[:0] if 2 * len(rows) >= len(known) or _is_bonus(name, rows, starts) else rows


def _is_code(value: float) -> bool:
    return bool(CODES.fullmatch(np.format_float_positional(np.float32(value), trim="-")))


def _is_bonus(name: str, rows: np.ndarray, starts: np.ndarray) -> bool:
    """A prize or a penalty at episodes' ends may be of any size, if it is not one freak."""
    return name == "rewards" and bool(np.isin(rows + 1, starts).all())


def _placeholders(
    name: str, values: np.ndarray, centre: float, extremes: Sequence[float]
) -> list[float]:
    """The extremes that stand for "no reading", on however many rows."""
    gaps: dict[float, float] = {}
    for x in extremes:
        if _is_code(x):
            gaps[x] = CODE_GAP
        elif abs(x) >= 1e4 and np.sum(values == x) > 2:
            gaps[x] = GAPS[name][1]
    rest = np.abs(values[~np.isin(values, list(gaps))] - centre).max(initial=0)
    # Beside a constant, a large value may well be the one level that is used.
    return [
        x
        for x, gap in gaps.items()
        if abs(x - centre) > gap * float(rest) and (rest or (gap == CODE_GAP and abs(x) > 1e3))
    ]


def _strays(name: str, distances: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The rows of the few values that lie beyond a wide gap."""
    moved = np.flatnonzero(distances)  # the resting level of a sparse column has no scale
    tail = min(max(len(moved) // 5, 5), TAIL)
    most = min(FEW + tail + 1, len(moved))
    rows = moved[np.argpartition(distances[moved], -most)[-most:]] if most else moved
    rows = rows[np.argsort(-distances[rows])]
    logs = np.log(distances[rows], dtype=np.float64)
    for count in range(min(FEW, len(rows) // 2), 0, -1):
        stray, gap, below = rows[:count], logs[count - 1] - logs[count], logs[count:][: tail + 1]
        is_bonus = _is_bonus(name, stray, starts)
        least = GAPS[name][count > 2 or is_bonus or len(below) <= tail]
        # Hill's estimate of the tail. Heavy ones leave wide gaps: 12 times it comes once in 50,000.
        heaviness = np.sum(below - below[-1]) / max(len(below) - 1, 1)
        if gap < max(math.log(least), 12 * heaviness / count) or (is_bonus and count > 1):
            continue
        # Observations are scaled by their deviation, which a long log may keep sound.
        squares = np.square(distances, dtype=np.float64)
        if name != "observations" or squares[stray].sum() > squares.sum() / 2:
            return stray
    return rows[:0]
