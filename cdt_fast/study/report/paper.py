"""Table 1 of Kim, Noh and Jang (2023): normalised scores on D4RL. Its DT is from Chen et al."""

from cdt_fast.config import Settings
from cdt_fast.study.report.results import Column, Row

COLUMNS = (("cdt", 0.4), ("cdt", 0.38), ("dt-cr", None), ("dt-r", None), ("dt", None))
SCORES = {
    "d4rl:halfcheetah-medium-expert-v2": (91.8, 91.3, 86.9, 85.6, 86.8),
    "d4rl:hopper-medium-expert-v2": (107.7, 107.5, 105.2, 91.0, 107.6),
    "d4rl:walker2d-medium-expert-v2": (107.2, 107.9, 107.0, 106.7, 108.1),
    "d4rl:halfcheetah-medium-v2": (40.1, 40.8, 40.8, 40.0, 42.6),
    "d4rl:hopper-medium-v2": (62.4, 66.1, 63.3, 59.5, 67.6),
    "d4rl:walker2d-medium-v2": (62.7, 72.5, 71.2, 70.4, 74.0),
    "d4rl:halfcheetah-medium-replay-v2": (31.6, 33.1, 35.7, 32.9, 36.6),
    "d4rl:hopper-medium-replay-v2": (62.9, 73.7, 77.2, 69.5, 82.7),
    "d4rl:walker2d-medium-replay-v2": (55.0, 58.7, 59.7, 59.0, 66.6),
}


def paper_score(row: Row, column: Column) -> float | None:
    """None for any other data: a score on it says nothing about the paper's."""
    # On these tasks the default threshold is the paper's.
    default = Settings.action_error_threshold if column.declaration.constrained else None
    key = column.variant, default if column.threshold is None else column.threshold
    scores = SCORES.get(row.dataset.lower().replace("_", "-"))
    return scores[COLUMNS.index(key)] if scores and key in COLUMNS else None
