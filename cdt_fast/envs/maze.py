"""A puck with inertia in a maze. The only reward is 1 at the goal, which ends the episode."""

import math
from typing import Any

import gymnasium
import numpy as np

PLAN = (
    "#########",
    "#S..#...#",
    "#.#.#.#.#",
    "#.#...#.#",
    "#.###.###",
    "#...#...#",
    "###.#.#.#",
    "#...#.#G#",
    "#########",
)
CELLS = [(i, j) for i, row in enumerate(PLAN) for j, kind in enumerate(row) if kind != "#"]
START, GOAL = (next((i, j) for i, j in CELLS if PLAN[i][j] == kind) for kind in "SG")
STEPS, TOP_SPEED, GRIP = 200, 0.2, 0.4  # cells a step; the share of its way that the speed goes
GOAL_RADIUS = 0.4


class Maze(gymnasium.Env[np.ndarray, np.ndarray]):
    """Observes its position and speed, by row and column. The action is a push, from −1 to 1."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-1, len(PLAN), (4,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`options` may name another `cell` to start in."""
        super().reset(seed=seed)
        cell = (options or {}).get("cell", START)
        self._place = (cell + self.np_random.uniform(-0.3, 0.3, 2)).tolist()
        self._speed = [0.0, 0.0]
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        for axis, push in enumerate(action.tolist()):
            self._speed[axis] += GRIP * (TOP_SPEED * min(max(push, -1), 1) - self._speed[axis])
            ahead = self._place.copy()
            ahead[axis] += self._speed[axis]
            if PLAN[round(ahead[0])][round(ahead[1])] == "#":
                self._speed[axis] = 0.0
            else:
                self._place = ahead
        arrived = math.dist(self._place, GOAL) < GOAL_RADIUS
        return self._observation(), float(arrived), arrived, False, {"is_success": arrived}

    def _observation(self) -> np.ndarray:
        return np.array(self._place + self._speed, np.float32)


gymnasium.register("cdt_fast/Maze-v0", f"{__name__}:Maze", max_episode_steps=STEPS)
