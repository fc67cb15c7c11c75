"""Which episodes, or stretches of long ones, training leaves out, so that they can test it."""

import dataclasses

import numpy as np

from cdt_fast.data.store import Dataset
from cdt_fast.data.stretches import cut, even_cuts

DEFAULT_SHARE, DEFAULT_MOST_STEPS = 0.1, 100_000
LONG_EPISODE = 1_000  # none up to this many steps is ever cut
FEWEST_WHOLE = 5  # episodes as long as the longest that the share must have room for
STRETCHES, STRETCH_STEPS = 20, (100, 500)


def default_share(data: Dataset) -> float:
    return min(DEFAULT_SHARE, DEFAULT_MOST_STEPS / len(data.rewards))


def stretch_steps(data: Dataset, share: float) -> int | None:
    """How long the held-out stretches are to be; None if whole episodes will do."""
    steps, longest = share * len(data.rewards), np.diff(data.episode_starts).max()
    if not share or longest <= max(LONG_EPISODE, steps / FEWEST_WHOLE):
        return None
    return int(np.clip(steps // STRETCHES, *STRETCH_STEPS))


def hold_out(data: Dataset, share: float, stretch: int | None) -> Dataset:
    """With about that share held out. Long episodes are cut only where a held-out stretch lies."""
    if stretch is None:
        return dataclasses.replace(data, held_out=tuple(held_out_episodes(data, share).tolist()))
    pieces = cut(data, even_cuts(data, LONG_EPISODE, stretch))
    chosen = held_out_episodes(pieces, share)
    firsts = pieces.episode_starts[chosen]
    data = cut(data, np.append(firsts, pieces.episode_starts[chosen + 1]))
    held_out = np.searchsorted(data.episode_starts, firsts)
    return dataclasses.replace(data, held_out=tuple(held_out.tolist()))


def held_out_episodes(data: Dataset, share: float) -> np.ndarray:
    """Whole episodes with about `share` of the steps; at least one, unless it is the only one."""
    lengths = np.diff(data.episode_starts)
    if not share:
        return np.zeros(0, int)
    order = spread_order(len(lengths))
    order = order[2 * lengths[order] <= len(data.rewards)]
    count = np.searchsorted(np.cumsum(lengths[order]), share * len(data.rewards), "right")
    return np.sort(order[: max(count, 1)])


def spread_order(count: int) -> np.ndarray:
    """An order of so many things, in which the first few are spread over all of them.

    Steps of the golden ratio follow no period in a log. They take no seed, so every run on it is
    tested on the same steps.
    """
    return np.argsort(np.arange(1, count + 1) * ((5**0.5 - 1) / 2) % 1, kind="stable")
