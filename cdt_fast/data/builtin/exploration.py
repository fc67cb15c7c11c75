"""Records a task with discrete actions under an ε-greedy rule."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from cdt_fast.data.builtin.recorder import SEED
from cdt_fast.data.store import Chunk
from cdt_fast.data.termination import Cause


def explore(
    env_id: str, rule: Callable[[np.ndarray], int], steps: int, epsilon: float = 0.8
) -> Iterator[Chunk]:
    env: Any = gymnasium.make(env_id)
    rng, choices = np.random.default_rng(SEED), env.action_space.n
    env.reset(seed=SEED + 1)
    while steps:
        observed, actions, rewards = [env.reset()[0]], [], []
        terminated = truncated = False
        while steps and not (terminated or truncated):
            action = rng.integers(choices) if rng.random() < epsilon else rule(observed[-1])
            observation, reward, terminated, truncated, _ = env.step(action)
            observed.append(observation)
            actions.append([action])
            rewards.append(reward)
            steps -= 1
        cause = Cause.TERMINATED if terminated else Cause.TIMEOUT if truncated else Cause.CUT
        yield Chunk.episode(observed, actions, rewards, cause)
