"""Means over datasets, with intervals from the spread between seeds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000
BySeed = Mapping[int, float]


class Estimate(NamedTuple):
    mean: float
    low: float | None  # a 95% interval, if every dataset has two seeds or more
    high: float | None
    datasets: int


def estimate(datasets: Sequence[BySeed]) -> Estimate | None:
    """Each dataset weighs the same. The bootstrap redraws seeds within each, never datasets."""
    samples = [np.array([seeds[x] for x in sorted(seeds)]) for seeds in datasets if seeds]
    if not samples:
        return None
    mean = float(np.mean([sample.mean() for sample in samples]))
    if min(map(len, samples)) < 2:
        return Estimate(mean, None, None, len(samples))
    # Redrawing n of n would understate the variance by (n − 1) / n: a third, with three seeds.
    rng = np.random.default_rng(0)
    redrawn = [rng.choice(x, (RESAMPLES, len(x) - 1)).mean(1) for x in samples]
    low, high = np.percentile(np.mean(redrawn, 0), [2.5, 97.5]).tolist()
    return Estimate(mean, low, high, len(samples))


def paired(first: BySeed, second: BySeed) -> dict[int, float]:
    """Runs with one seed share their first weights, their windows and their evaluation's starts."""
    return {seed: first[seed] - second[seed] for seed in first.keys() & second.keys()}


def deviation(values: BySeed) -> float | None:
    return float(np.std(list(values.values()), ddof=1)) if len(values) > 1 else None
