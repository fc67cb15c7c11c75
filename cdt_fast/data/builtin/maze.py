"""Logs of the maze: short, shaky trips between nearby cells, which pay the goal no heed.

The goal is 12 cells from the start, and a trip covers at most 4. So no episode shows the way.
"""

from collections.abc import Iterator

import numpy as np

from cdt_fast.data.builtin.recorder import SEED
from cdt_fast.data.store import Chunk
from cdt_fast.data.termination import Cause
from cdt_fast.envs.maze import CELLS, GOAL, Maze

TRIP_CELLS, TRIP_STEPS, JITTER = 4, 25, 0.5
Cell = tuple[int, int]


def _route(rng: np.random.Generator) -> list[Cell]:
    """From any cell but the goal, never turning back."""
    starts = [cell for cell in CELLS if cell != GOAL]
    route = [starts[rng.integers(len(starts))]]
    for _ in range(TRIP_CELLS):
        i, j = route[-1]
        beside = (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)
        if onward := [cell for cell in beside if cell in CELLS and cell not in route]:
            route.append(onward[rng.integers(len(onward))])
    return route


def record_maze(steps: int) -> Iterator[Chunk]:
    env, rng = Maze(), np.random.default_rng(SEED)
    env.reset(seed=SEED)
    while steps:
        first, *route = _route(rng)
        observation, _ = env.reset(options={"cell": first})
        rows: list[tuple[object, ...]] = []
        arrived = False
        while len(rows) < min(TRIP_STEPS, steps) and not arrived:
            if route[1:] and np.abs(route[0] - observation[:2]).max() < 0.4:
                route.pop(0)
            push = (2 * (route[0] - observation[:2])).clip(-1, 1) + rng.normal(0, JITTER, 2)
            action = push.clip(-1, 1).astype(np.float32)
            after, reward, arrived, *_ = env.step(action)
            rows.append((observation, action, reward))
            observation = after
        steps -= len(rows)
        observed, actions, rewards = zip(*rows, strict=True)
        cause = Cause.TIMEOUT if len(rows) == TRIP_STEPS else Cause.CUT
        cause = Cause.TERMINATED if arrived else cause
        yield Chunk.episode([*observed, observation], actions, rewards, cause)
