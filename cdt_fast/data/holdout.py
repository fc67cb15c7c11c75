"""Which episodes training leaves out, so that they can test it."""

import numpy as np

from cdt_fast.data.store import Dataset

DEFAULT_SHARE, DEFAULT_MOST_STEPS = 0.1, 100_000


def default_share(data: Dataset) -> float:
    return min(DEFAULT_SHARE, DEFAULT_MOST_STEPS / len(data.rewards))


def held_out_episodes(data: Dataset, share: float) -> np.ndarray:
    """Whole episodes with about `share` of the steps; at least one, unless it is the only one."""
    lengths = np.diff(data.episode_starts)
    if not share:
        return np.zeros(0, int)
    # Steps of the golden ratio spread over the whole log and follow no period in it. They take no
    # seed, so every run on this data is tested on the same episodes.
    order = np.argsort(np.arange(1, len(lengths) + 1) * ((5**0.5 - 1) / 2) % 1, kind="stable")
    order = order[2 * lengths[order] <= len(data.rewards)]
    count = np.searchsorted(np.cumsum(lengths[order]), share * len(data.rewards), "right")
    return np.sort(order[: max(count, 1)])
