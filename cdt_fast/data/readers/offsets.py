"""Arrays with an entry an episode, beside flat ones: where each begins or ends, or its length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cdt_fast.data.readers.columns import Columns
from cdt_fast.data.readers.names import plain
from cdt_fast.errors import InputError


class Listed(NamedTuple):
    name: str
    ends: np.ndarray  # [steps] bool


def ends_from_offsets(
    where: str, arrays: Mapping[str, Any], columns: Columns, steps: int
) -> Listed | None:
    found: dict[str, np.ndarray] = {}
    for name in columns.offsets:
        array = arrays.get(name)
        is_list = array is not None and len(array.shape or ()) == 1 and array.dtype.kind in "iuf"
        if array is None or not (is_list and 0 < array.shape[0] < steps):
            continue
        stops = _stops(plain(name), np.asarray(array[: array.shape[0]], np.float64), steps)
        if stops is not None:
            found[name] = stops
        elif "_" in plain(name) or name in columns.chosen:  # `index` alone could be anything
            raise InputError(
                f"{where}: {name} does not divide the {steps:,} steps into episodes. Lengths must "
                "add up to that, and offsets rise from 0 or up to it. To ignore the array, name "
                "the ends with --end-flags or --episode-column."
            )
    if not found:
        return None
    name, stops = next(iter(found.items()))
    if other := next((x for x in found if not np.array_equal(found[x], stops)), None):
        raise InputError(
            f"{where}: {name} and {other} give different episodes. Choose with --end-flags."
        )
    ends = np.zeros(steps, bool)
    ends[stops - 1] = True
    return Listed(name, ends)


def _stops(name: str, values: np.ndarray, steps: int) -> np.ndarray | None:
    """The row after each episode, if the values can mean only that."""
    if not (np.isfinite(values).all() and (values % 1 == 0).all()):
        return None
    if "len" in name:
        bounds = np.cumsum(values)
    elif "end" in name:
        bounds = values + (values[-1] == steps - 1)  # the last rows themselves
    elif values[0] and values[-1] == steps - 1:
        return None  # last rows, or a last episode of one step
    else:
        bounds = np.append(values[int(values[0] == 0) :], [steps] * int(values[-1] != steps))
    is_sound = len(bounds) and bounds[-1] == steps and (np.diff(bounds, prepend=0) > 0).all()
    return bounds.astype(np.int64) if is_sound else None


class WithoutClosingRows:
    """Observations that have one more row after each episode, sliced by step."""

    def __init__(self, array: Any, ends: np.ndarray, shift: int = 0) -> None:
        self._array, self._stops, self._shift = array, np.flatnonzero(ends) + 1, shift
        self.shape = len(ends), *array.shape[1:]

    def __getitem__(self, steps: slice) -> np.ndarray:
        rows = np.arange(steps.start, steps.stop)
        rows += np.searchsorted(self._stops, rows, "right") + self._shift
        return self._array[rows[0] : rows[-1] + 1][rows - rows[0]]
