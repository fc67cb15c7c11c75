"""What a run's metrics come to."""

import itertools
import math
from typing import Any

from cdt_fast.config import Settings
from cdt_fast.method.variants import find_variant
from cdt_fast.runs.folder import Row

SCORES = ("return_mean", "return_std", "normalized_score", "success_rate", "estimated_return_mean")
LOSSES = ("reward_loss", "hinge", "action_error", "alpha")  # in every summary, if only as null


def best_row(rows: list[Row]) -> Row:
    """The first with the highest return; empty if there were no rollouts."""
    scored = [row for row in rows if "return_mean" in row]
    return max(scored, key=lambda row: row["return_mean"], default={})


def summarize(rows: list[Row], settings: Settings) -> dict[str, Any]:
    """The last evaluation is the result. The best is given apart."""
    last, variant = rows[-1] if rows else {}, find_variant(settings.variant)
    pairs = itertools.pairwise([{"step": 0}, *rows])
    timed = [
        (b["step"] - a["step"], b["steps_per_second"]) for a, b in pairs if b["steps_per_second"]
    ]
    seconds = sum(steps / rate for steps, rate in timed)
    best = best_row(rows)
    met = any(row.get("action_error", math.inf) <= settings.action_error_threshold for row in rows)
    return {
        "steps_per_second": sum(steps for steps, _ in timed) / seconds if timed else None,
        "training_seconds": seconds,
        **{name: last.get(name) for name in (*SCORES, *LOSSES, *variant.metrics)},
        **{name: value for name, value in last.items() if name.startswith("heldout_")},
        "best_return_mean": best.get("return_mean"),
        "best_step": best.get("step"),
        "threshold_met": met if variant.constrained else None,
    }
