"""Why each episode ended: whether it terminated or was truncated. Nothing else decides that.

A critic gives no value to what follows a termination. So a truncation taken for one looks like a
disaster where rewards are gains, and like a prize where they are costs.
"""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

FEWEST_PAYOUTS = 5


class Cause(enum.IntEnum):
    """Stores hold these numbers. Those from `TERMINATED` on are terminations."""

    # What a source may say that leaves it open. `decided` replaces these.
    UNTOLD = -3  # the next episode just begins
    DONE = -2  # a flag that stands for either kind
    LONE_TERMINAL = -1  # called terminal, by the only flag with which this source ends any

    CUT = 0  # by a gap in time, a dropped row, --episode-steps, or the end of a file or log
    TIMEOUT = 1
    UNKNOWN = 2
    EARLY = 3  # for no stated reason; in a simulator, that can only be a termination
    TERMINATED = 4
    FAILURE = 5  # in a log of costs, at one of the worst
    HORIZON = 6  # at the longest length, as did all that terminated
    GOAL_OR_FAILURE = 7  # in a log of costs, at an ordinary one


def decided(
    said: np.ndarray,
    ends: np.ndarray,
    lengths: np.ndarray,
    rewards: np.ndarray,
    choice: str | None = None,
    ends_are: str | None = None,
) -> tuple[np.ndarray, str]:
    """The causes of one source's ends, and on whose word. `choice` is that of `--true-ends`.

    `lengths` are those in the source, and 0 for the further pieces that were cut from one episode.
    """
    is_early, is_stated = lengths < lengths.max(), said >= Cause.TERMINATED
    # Lengths pile up at a time limit. Uneven ones may tie there by chance, as anywhere else.
    counts = np.unique(lengths[lengths > 0], return_counts=True)[1]
    has_limit = counts[-1] > 2 * (np.median(counts[:-1]) if len(counts) > 1 else 0.5)
    at_limit, is_open = ~is_early & has_limit, said < Cause.CUT
    word = "inferred" if (said <= Cause.DONE).any() else "stated"

    if choice is not None:
        chosen = {"all": True, "early": is_early, "none": False}[choice]
        terminated, word = (is_open | is_stated) & chosen, "--true-ends"
    elif lengths.max() == 1:  # no time limit is that short
        terminated = is_open | is_stated
    else:
        guessed = ~at_limit & ((said == Cause.DONE) | ((said == Cause.UNTOLD) & has_limit))
        guessed &= bool(ends_are) or _outcome(rewards, ends[guessed]) == Cause.TERMINATED
        terminated = guessed | is_stated | ((said == Cause.LONE_TERMINAL) & ~at_limit)
        word = "inferred" if (is_open & at_limit).any() else word
    cases = [terminated, ~is_open & ~is_stated, at_limit]
    return np.select(cases, [Cause.TERMINATED, said, Cause.TIMEOUT], Cause.UNKNOWN), word


def after_lone_done(starts: np.ndarray, rewards: np.ndarray, is_unfinished: bool) -> np.ndarray:
    """The causes if a `done` flag marked each of these ends."""
    said = np.full(len(starts) - 1, Cause.DONE)
    said[-1] = Cause.CUT if is_unfinished else Cause.DONE
    return decided(said, starts[1:], np.diff(starts), rewards)[0]


def refined(
    causes: np.ndarray, starts: np.ndarray, rewards: np.ndarray, facts: Mapping[str, Any]
) -> tuple[np.ndarray, list[int]]:
    """With what a whole store shows, of however many sources; and the causes whose ends pay out."""
    lengths, terminated = np.diff(starts), causes >= Cause.TERMINATED
    causes = np.where(causes == Cause.EARLY, Cause.UNKNOWN, causes).astype(np.int8)
    if (terminated & (lengths < lengths.max())).any():
        causes[terminated] = _outcome(rewards, starts[1:][terminated], facts.get("ends_are"))
    elif terminated.any():
        causes[terminated] = Cause.HORIZON
    elif facts["true_ends_from"] == "inferred" and not facts.get("has_cuts") and np.ptp(lengths):
        # A log in which every episode fell shows no time limit.
        if_done = after_lone_done(starts, rewards, facts["unfinished_steps"])
        causes[if_done >= Cause.TERMINATED] = Cause.EARLY
    truncations = np.unique(causes[~terminated]).tolist()
    return causes, [x for x in truncations if _pay_out(rewards, starts, causes == x)]


def _outcome(rewards: np.ndarray, ends: np.ndarray, told: str | None = None) -> Cause:
    """Ending early saves costs, which only a goal may do. A goal has one of the best rewards."""
    sample = rewards[:: len(rewards) // 100_000 + 1]
    if not len(ends) or sample.mean(dtype=np.float64) >= 0 or told == "goals":
        return Cause.TERMINATED
    last, (poor, good) = np.median(rewards[ends - 1]), np.quantile(sample, [0.25, 0.95])
    if told == "failures" or last < poor:
        return Cause.FAILURE
    return Cause.TERMINATED if last >= good else Cause.GOAL_OR_FAILURE


def _pay_out(rewards: np.ndarray, starts: np.ndarray, chosen: np.ndarray) -> bool:
    """Whether these episodes' last rewards are for the whole episode, as a batch's yield is.

    A truncation falls anywhere, so the reward at it is like the one before.
    """
    if len(rewards) == len(chosen):  # there are no others
        return True
    chosen = chosen & (np.diff(starts) > 1)
    if (count := chosen.sum()) < FEWEST_PAYOUTS:
        return False
    rows = np.maximum(starts[1:][chosen] - [[1], [2], [3]], starts[:-1][chosen])
    last, before, earlier = rewards[rows].astype(np.float64)
    usual = np.median(before)
    excess = abs(last - usual) - 2 * np.maximum(abs(before - usual), abs(before - earlier))
    return bool(excess.mean() > 3 * excess.std() / count**0.5)
