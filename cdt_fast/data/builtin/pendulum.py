"""Logs of Gymnasium's pendulum under random torques, which hold no skill to imitate."""

from collections.abc import Iterator

import gymnasium
import numpy as np

from cdt_fast.data.builtin.recorder import SEED
from cdt_fast.data.store import Chunk
from cdt_fast.data.termination import Cause

STEPS, TORQUE = 200, 2.0


def record_pendulum(steps: int) -> Iterator[Chunk]:
    env, rng = gymnasium.make("Pendulum-v1").unwrapped, np.random.default_rng(SEED)
    for start in range(0, steps, STEPS):
        actions = rng.uniform(-TORQUE, TORQUE, (min(STEPS, steps - start), 1)).astype(np.float32)
        first, _ = env.reset(seed=SEED + 1 + start // STEPS)
        observations, rewards, *_ = zip(*map(env.step, actions), strict=True)
        cause = Cause.TIMEOUT if len(actions) == STEPS else Cause.CUT
        yield Chunk.episode([first, *observations], actions, rewards, cause)
