"""Logs of Gymnasium's cart, pushed at random or else to the side to which its pole is falling."""

from collections.abc import Iterator

import numpy as np

from cdt_fast.data.builtin.exploration import explore
from cdt_fast.data.store import Chunk


def balance(observation: np.ndarray) -> int:
    position, speed, angle, turning = observation
    return int(0.03 * position + 0.1 * speed + angle + 0.3 * turning > 0)


def record_cartpole(steps: int) -> Iterator[Chunk]:
    return explore("CartPole-v1", balance, steps)
