"""A task as users write them: a dictionary of observations, odd bounds and no time limit."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Cart(gymnasium.Env):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.action_space = spaces.Box(10, 20, (1,))
        self.observation_space = spaces.Dict(
            place=spaces.Box(-np.inf, np.inf, (2,)),
            gear=spaces.Discrete(9),
            camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.normal(size=2).astype(np.float32), 0
        return self.observation(), {}

    def step(self, action):
        self.place, self.steps = self.place + action / 10, self.steps + 1
        return self.observation(), -float(self.place[0]), False, False, {}

    def observation(self):
        return {"place": self.place, "gear": 3, "camera": self.render()}

    def render(self):
        return np.full((16, 16, 3), 30 * self.steps % 256, np.uint8)


class Switchboard(gymnasium.Env):
    """It pays for an action that its space contains."""

    def __init__(self, action_space):
        self.action_space = action_space
        self.observation_space = spaces.Dict(
            dials=spaces.MultiDiscrete([3, 4]),
            heat=spaces.Box(-1, 1, (2,)),
            lamps=spaces.MultiBinary(2),
            mode=spaces.Discrete(3, start=5),
        )

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        is_own = np.shape(action) == self.action_space.shape and action in self.action_space
        return self.observation_space.sample(), float(is_own), False, False, {}


gymnasium.register("Cart-v0", Cart)
