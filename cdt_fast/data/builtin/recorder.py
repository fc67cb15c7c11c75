"""Records a behaviour policy's episodes."""

from collections.abc import Iterator

import numpy as np

from cdt_fast.data.builtin.behaviour import Behaviour
from cdt_fast.data.store import Chunk
from cdt_fast.data.termination import Cause
from cdt_fast.envs.simulators import open_simulator, simulator_name
from cdt_fast.envs.tasks import Task
from cdt_fast.reporter import SILENT, Reporter

MAX_ENVS = 64
SEED = 2_000_000_000  # past every evaluation's seeds


def record(
    task: Task, behaviour: Behaviour, steps: int, reporter: Reporter = SILENT, seed: int = SEED
) -> Iterator[Chunk]:
    """Exactly `steps` steps, as whole episodes but for the last.

    Episodes come in the order in which they began: by their ends, short ones would be favoured.
    """
    envs, horizon = min(MAX_ENVS, steps // task.horizon + 1), task.horizon
    observed = np.empty((envs, horizon + 1, task.observation_dim), np.float32)
    acted = np.empty((envs, horizon, task.action_dim), np.float32)
    earned = np.empty((envs, horizon), np.float32)
    clocks, numbers = np.zeros(envs, int), np.arange(envs)
    finished: dict[int, list[np.ndarray]] = {}
    begun, simulated, written, next_number = envs, 0, 0, 0
    rng = np.random.default_rng(seed)
    phase = f"recording with {simulator_name(task)}"

    with open_simulator(task, envs, seed) as simulator:
        running = np.arange(envs)
        observations = simulator.reset(running)
        while written < steps:
            actions = behaviour.act(observations, rng)
            now = running, clocks[running]
            observed[now], acted[now] = observations, actions
            observations, earned[now], done = simulator.step(actions, running)
            clocks[running] += 1
            simulated += len(running)

            for env in running[done]:
                length = clocks[env]
                observed[env, length] = observations[running == env]
                finished[numbers[env]] = [
                    *(observed[env, : length + 1].copy(), acted[env, :length].copy()),
                    earned[env, :length].copy(),
                ]
                clocks[env], numbers[env], begun = 0, begun, begun + 1
            if simulated >= steps:  # the episodes under way are enough
                running, observations = running[~done], observations[~done]
            elif done.any():
                observations[done] = simulator.reset(running[done])

            while next_number in finished and written < steps:
                seen, actions, rewards = finished.pop(next_number)
                length = min(len(rewards), steps - written)
                written, next_number = written + length, next_number + 1
                early = Cause.TERMINATED if written < steps else Cause.CUT
                cause = Cause.TIMEOUT if length == horizon else early
                yield Chunk.episode(seen[: length + 1], actions[:length], rewards[:length], cause)
            reporter.progress(
                phase, steps if written == steps else min(simulated, steps - 1), steps
            )
