"""A process with no natural end: hold a tank's level and temperature while its outflow wanders.

A hot and a cold valve feed the tank. Both answer slowly, and each moves both readings. The cost of
a step is the squared distance from the set points, plus the hot water used.
"""

from typing import Any

import gymnasium
import numpy as np

STEPS = 2_000  # of an evaluation; nothing in the process depends on it
HOT, COLD = 80.0, 15.0  # °C
LEVEL, TARGETS = 1.0, (40.0, 55.0)  # the set points: m, and the range of °C
FLOW, VALVE_LAG = 0.08, 0.3  # m a step from an open valve; the share of its way that it goes
MEAN_DEMAND, DEMAND_MEMORY, DEMAND_WANDER = 0.07, 0.98, 0.2
CHANCE_OF_A_NEW_TARGET = 0.01
FIELDS = ("level", "temperature", "target", "demand", "hot_flow", "cold_flow")


class Process(gymnasium.Env[np.ndarray, np.ndarray]):
    """Observes `FIELDS`. The actions are the hot and the cold valve's openings, from 0 to 1."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (len(FIELDS),), np.float32)
        self.action_space = gymnasium.spaces.Box(0, 1, (2,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._level, self._drift = LEVEL, 0.0
        self._temperature = self._target = self.np_random.uniform(*TARGETS)
        self._demand, self._hot, self._cold = MEAN_DEMAND, MEAN_DEMAND / 2, MEAN_DEMAND / 2
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rng, (hot, cold) = self.np_random, (min(max(x, 0), 1) * FLOW for x in action.tolist())
        self._hot += VALVE_LAG * (hot - self._hot)
        self._cold += VALVE_LAG * (cold - self._cold)
        self._level = min(max(self._level + self._hot + self._cold - self._demand, 0.3), 2)
        heat = self._hot * (HOT - self._temperature) + self._cold * (COLD - self._temperature)
        self._temperature += heat / self._level + rng.normal(0, 0.1)
        misses = (self._level - LEVEL) / 0.2, (self._temperature - self._target) / 5
        cost = misses[0] ** 2 + misses[1] ** 2 + 2 * self._hot

        noise = rng.normal(0, DEMAND_WANDER * (1 - DEMAND_MEMORY**2) ** 0.5)
        self._drift = DEMAND_MEMORY * self._drift + noise
        self._demand = MEAN_DEMAND * min(max(1 + self._drift, 0.3), 1.7)
        if rng.random() < CHANCE_OF_A_NEW_TARGET:
            self._target = rng.uniform(*TARGETS)
        return self._observation(), -cost, False, False, {}

    def _observation(self) -> np.ndarray:
        readings = self._level, self._temperature, self._target, self._demand, self._hot, self._cold
        return np.array(readings, np.float32)


gymnasium.register("cdt_fast/Process-v0", f"{__name__}:Process", max_episode_steps=STEPS)
