"""Which actuators have only a few settings, such as on and off or three speeds."""

import numpy as np

Levels = tuple[tuple[float, ...], ...]  # for each action: its levels, or none if it is continuous
MOST_LEVELS = 8
VISITS = 4  # to the average level, before one can say that no others exist
LEAST_SPAN = 0.1  # of the largest level; 41, 42 and 43 are a valve that is logged in whole percent
BLOCK_ROWS = 1 << 18


def action_levels(actions: np.ndarray) -> Levels:
    sample = np.array(actions[:: len(actions) // 1_000 + 1])  # it rules most columns out
    return tuple(
        _levels(column) if len(np.unique(some)) <= MOST_LEVELS else ()
        for column, some in zip(actions.T, sample.T, strict=True)
    )


def _levels(column: np.ndarray) -> tuple[float, ...]:
    visits: dict[float, int] = {}
    for start in range(0, len(column), BLOCK_ROWS):
        block = np.array(column[start : start + BLOCK_ROWS])
        moves = block != np.append(column[start - 1] if start else np.nan, block[:-1])
        values, counts = np.unique(block[moves], return_counts=True)
        for value, count in zip(values.tolist(), counts.tolist(), strict=True):
            visits[value + 0.0] = visits.get(value, 0) + count
            if len(visits) > MOST_LEVELS:
                return ()
    levels = sorted(visits)
    is_numbered = levels[0] in (-1, 0, 1) and (np.diff(levels) == 1).all()
    # A valve that was moved only a few times has few values too, but does not keep returning.
    is_revisited = min(visits.values()) > 1 and sum(visits.values()) >= VISITS * len(levels)
    is_wide = levels[-1] - levels[0] >= LEAST_SPAN * max(map(abs, levels))
    return tuple(levels) if len(levels) > 1 and (is_numbered or (is_revisited and is_wide)) else ()
