"""Logs of the dosing task, from a valve that is set at random and aims for no return."""

from collections.abc import Iterator

import numpy as np

from cdt_fast.data.builtin.recorder import SEED
from cdt_fast.data.store import Chunk
from cdt_fast.data.termination import Cause
from cdt_fast.envs.dosing import STEPS, Dosing

CHANCE_OF_A_NEW_SETTING, JITTER = 0.1, 0.1


def record_dosing(steps: int) -> Iterator[Chunk]:
    env, rng = Dosing(), np.random.default_rng(SEED)
    for start in range(0, steps, STEPS):
        settings = rng.uniform(size=STEPS + 1)[
            np.cumsum(rng.random(STEPS) < CHANCE_OF_A_NEW_SETTING)
        ]
        actions = (settings + rng.normal(0, JITTER, STEPS)).clip(0, 1).astype(np.float32)[:, None]
        first, _ = env.reset(seed=SEED + 1 + start // STEPS)
        actions = actions[: steps - start]
        observations, rewards, done, *_ = zip(*map(env.step, actions), strict=True)
        cause = Cause.TERMINATED if done[-1] else Cause.CUT
        yield Chunk.episode([first, *observations], actions, rewards, cause)
