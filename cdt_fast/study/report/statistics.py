"""Means over datasets, with intervals from the spread between seeds."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Two seeds that happen to agree would pass for certainty, as when both runs fall or both stand.
MIN_SEEDS = 3
BySeed = Mapping[int, float]


class Estimate(NamedTuple):
    mean: float
    low: float | None  # a 95% interval, if every dataset has MIN_SEEDS
    high: float | None
    datasets: int


def estimate(datasets: Sequence[BySeed]) -> Estimate | None:
    """Student's interval over seeds, for the mean of the datasets, which weigh the same.

    A seed's runs share their first weights and their starts, so together they are one draw.
    Datasets that have other seeds form other groups, whose margins add, as if they erred together.
    """
    present = [values for values in datasets if values]
    if not present:
        return None
    groups = collections.defaultdict(list)
    for values in present:
        groups[frozenset(values)].append([values[seed] for seed in sorted(values)])
    draws = [np.sum(group, 0) / len(present) for group in groups.values()]
    mean = float(np.mean([np.mean(list(values.values())) for values in present]))
    if min(map(len, draws)) < MIN_SEEDS:
        return Estimate(mean, None, None, len(present))
    from scipy.special import stdtrit  # Student's t; scipy.stats is far slower to import

    margin = float(sum(stdtrit(len(x) - 1, 0.975) * x.std(ddof=1) / len(x) ** 0.5 for x in draws))
    return Estimate(mean, mean - margin, mean + margin, len(present))


def paired(first: BySeed, second: BySeed) -> dict[int, float]:
    """Runs with one seed share their first weights, their windows and their evaluation's starts."""
    return {seed: first[seed] - second[seed] for seed in first.keys() & second.keys()}


def deviation(values: BySeed) -> float | None:
    return float(np.std(list(values.values()), ddof=1)) if len(values) > 1 else None
