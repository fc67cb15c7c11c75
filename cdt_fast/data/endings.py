"""Which episodes truly ended, in a fall or at a goal, and which were only cut off.

A critic gives no value to what follows a true end. So a cut taken for one looks like a disaster
where rewards are gains, and like a prize where they are costs.
"""

import enum

import numpy as np


class Ending(enum.IntEnum):
    """What a source says about an episode's end."""

    CUT = 0
    TRUE = 1
    TERMINAL = 2  # called true, by a flag that is the only way in which this source ends any
    DONE = 3  # a flag that stands for either kind
    UNTOLD = 4  # the next episode just begins


def true_ends(
    endings: np.ndarray,
    ends: np.ndarray,
    lengths: np.ndarray,
    rewards: np.ndarray,
    choice: str | None = None,
) -> tuple[np.ndarray, str]:
    """For each episode, and on whose word. `choice` is that of `--true-ends`.

    `lengths` are those in the source, and 0 for the further pieces that were cut from one episode.
    """
    is_early = lengths < lengths.max()
    if choice is not None:
        chosen = {"all": True, "early": is_early, "none": False}[choice]
        return (endings != Ending.CUT) & chosen, "--true-ends"
    # Lengths pile up at a time limit. Uneven ones may tie there by chance, as anywhere else.
    counts = np.unique(lengths[lengths > 0], return_counts=True)[1]
    has_limit = counts[-1] > 2 * (np.median(counts[:-1]) if len(counts) > 1 else 0.5)

    stated = (endings == Ending.TRUE) | (endings == Ending.TERMINAL)
    terminated = stated & ((endings == Ending.TRUE) | is_early | ~has_limit)
    guessed = (endings == Ending.DONE) & (is_early | ~has_limit)
    guessed |= (endings == Ending.UNTOLD) & is_early & has_limit
    sample = rewards[:: len(rewards) // 100_000 + 1]
    if guessed.any() and sample.mean(dtype=np.float64) < 0:
        # Only a goal may end the costs, and the last step to a goal has one of the best rewards.
        guessed &= np.median(rewards[ends[guessed] - 1]) >= np.quantile(sample, 0.95)
    is_inferred = (endings >= Ending.DONE).any() or (terminated != stated).any()
    return terminated | guessed, "inferred" if is_inferred else "stated"
