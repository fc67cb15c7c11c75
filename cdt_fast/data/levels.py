"""Which actuators have only a few settings, such as on and off or three speeds."""

from collections.abc import Collection
from typing import Any

import numpy as np

Levels = tuple[tuple[float, ...], ...]  # for each action: its levels, or none if it is continuous
MOST_LEVELS = 8
VISITS = 4  # to the average level, before one can say that no others exist
LEAST_SPAN = 0.1  # of the largest level; 41, 42 and 43 are a valve that is logged in whole percent
MOST_STRAYS, ROWS_A_STRAY, VISITS_A_STRAY = 30, 250, 5
BLOCK_ROWS = 1 << 18


def level_facts(actions: np.ndarray, categorical: Collection[int] = ()) -> dict[str, Any]:
    """Each action's levels, and its strays: how many rows are at none of them, and an example."""
    sample = np.array(actions[:: len(actions) // 1_000 + 1])  # it rules most columns out
    found = [
        _levels(column)
        if i not in categorical and len(np.unique(some)) <= MOST_LEVELS + MOST_STRAYS
        else ((), None)
        for i, (column, some) in enumerate(zip(actions.T, sample.T, strict=True))
    ]
    return {"action_levels": [list(x) for x, _ in found], "action_strays": [x for _, x in found]}


def _levels(column: np.ndarray) -> tuple[tuple[float, ...], tuple[int, float] | None]:
    visits = _visits(column)
    if _are_levels(visits):
        return tuple(sorted(visits)), None
    rows = {x: int(np.count_nonzero(column == x)) for x in visits if visits[x] < VISITS}
    strays = {x: count for x, count in rows.items() if count < VISITS}
    kept = {x: count for x, count in visits.items() if x not in strays}
    # A valve that rests at its bounds passes other values on most of its moves; a switch on few.
    most = min(max(len(column) // ROWS_A_STRAY, 2), max(sum(kept.values()) // VISITS_A_STRAY, 1))
    if sum(strays.values()) <= min(most, MOST_STRAYS) and _are_levels(kept):
        return tuple(sorted(kept)), (sum(strays.values()), next(iter(strays)))
    return (), None


def _visits(column: np.ndarray) -> dict[float, int]:
    """How often it moves to each value; nothing if there are too many."""
    visits: dict[float, int] = {}
    for start in range(0, len(column), BLOCK_ROWS):
        block = np.array(column[start : start + BLOCK_ROWS])
        moves = block != np.append(column[start - 1] if start else np.nan, block[:-1])
        values, counts = np.unique(block[moves], return_counts=True)
        for value, count in zip(values.tolist(), counts.tolist(), strict=True):
            visits[value + 0.0] = visits.get(value, 0) + count
            if len(visits) > MOST_LEVELS + MOST_STRAYS:
                return {}
    return visits


def _are_levels(visits: dict[float, int]) -> bool:
    if not 1 < len(visits) <= MOST_LEVELS:
        return False
    levels = sorted(visits)
    is_numbered = levels[0] in (-1, 0, 1) and (np.diff(levels) == 1).all()
    # A valve that was moved only a few times has few values too, but does not keep returning.
    is_revisited = min(visits.values()) > 1 and sum(visits.values()) >= VISITS * len(levels)
    is_wide = levels[-1] - levels[0] >= LEAST_SPAN * max(map(abs, levels))
    return bool(is_numbered or (is_revisited and is_wide))
