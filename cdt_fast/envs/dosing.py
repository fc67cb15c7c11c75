"""A task in which the return is an order to fill, so a policy must know what it has earned.

A valve lets a feed into a batch for 50 steps. The reward is the amount dosed: the valve's opening
times the feed's strength. Strength differs between episodes and wanders within one.
"""

from typing import Any

import gymnasium
import numpy as np

STEPS = 50
LEVELS = (0.6, 1.4)  # each episode's mean strength is drawn from this range
MEMORY, WANDER = 0.9, 0.3  # of log strength: its correlation from step to step, and its deviation


class Dosing(gymnasium.Env[np.ndarray, np.ndarray]):
    """Observes the strength and the share of time left. The action is the opening, from 0 to 1."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (2,), np.float32)
        self.action_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._level, self._steps = self.np_random.uniform(*LEVELS), 0
        self._drift = self.np_random.normal(0, WANDER)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        dosed = float(action[0].clip(0, 1) * self._observation()[0])
        noise = self.np_random.normal(0, WANDER * (1 - MEMORY**2) ** 0.5)
        self._drift, self._steps = MEMORY * self._drift + noise, self._steps + 1
        return self._observation(), dosed, self._steps == STEPS, False, {}

    def _observation(self) -> np.ndarray:
        return np.array([self._level * np.exp(self._drift), 1 - self._steps / STEPS], np.float32)


gymnasium.register("cdt_fast/Dosing-v0", f"{__name__}:Dosing", max_episode_steps=STEPS)
