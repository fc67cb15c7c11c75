"""Logs of Gymnasium's acrobot, under random torques or else those that add to its energy."""

from collections.abc import Iterator

import numpy as np

from cdt_fast.data.builtin.exploration import explore
from cdt_fast.data.store import Chunk


def pump(observation: np.ndarray) -> int:
    """A torque in the direction in which the driven joint turns does work on it."""
    return 2 if observation[5] > 0 else 0


def record_acrobot(steps: int) -> Iterator[Chunk]:
    return explore("Acrobot-v1", pump, steps)
