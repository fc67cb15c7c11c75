"""One unbroken log of the process, run in shifts by three operators of different skill."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cdt_fast.data.builtin.recorder import SEED
from cdt_fast.data.store import Chunk
from cdt_fast.data.termination import Cause
from cdt_fast.envs.process import COLD, FLOW, HOT, LEVEL, MEAN_DEMAND, Process

SHIFT_STEPS = 480


class Operator(NamedTuple):
    level_gain: float
    temperature_gain: float
    foresight: float  # how much of the demand's change is made up for before the level shows it
    jitter: float

    def act(self, observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        level, temperature, target, demand, _, _ = observation.tolist()
        flow = MEAN_DEMAND + self.foresight * (demand - MEAN_DEMAND)
        flow += self.level_gain * (LEVEL - level)
        share = (target + self.temperature_gain * (target - temperature) - COLD) / (HOT - COLD)
        share = min(max(share, 0), 1)
        openings = np.array([share, 1 - share]) * flow / FLOW + rng.normal(0, self.jitter, 2)
        return openings.clip(0, 1).astype(np.float32)


OPERATORS = {
    "skilled": Operator(0.2, 2.5, 1.0, 0.05),
    "slow": Operator(0.08, 0.3, 0.0, 0.05),
    "restless": Operator(0.6, 8.0, 0.0, 0.3),
}


def record_process(steps: int) -> Iterator[Chunk]:
    env, rng, operators = Process(), np.random.default_rng(SEED), list(OPERATORS.values())
    observation, _ = env.reset(seed=SEED)
    for shift, start in enumerate(range(0, steps, SHIFT_STEPS)):
        rows = []
        for _ in range(min(SHIFT_STEPS, steps - start)):
            action = operators[shift % len(operators)].act(observation, rng)
            after, reward, *_ = env.step(action)
            rows.append((observation, action, reward))
            observation = after
        observed, actions, rewards = zip(*rows, strict=True)
        chunk = Chunk.episode([*observed, observation], actions, rewards, Cause.CUT)
        yield chunk if start + SHIFT_STEPS >= steps else Chunk(*chunk[:3])
