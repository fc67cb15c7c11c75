"""A video of one episode, from a process of its own.

A renderer reads its settings at import, may abort where there is no display, and once started makes
a later import of Triton crash.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from cdt_fast.acting.policy import Policy
from cdt_fast.envs.simulators import GymnasiumSimulator, Step
from cdt_fast.envs.tasks import Task
from cdt_fast.errors import CdtError
from cdt_fast.evaluation.rollout import first_seed, rollout


class _Noting(GymnasiumSimulator):
    def __init__(self, task: Task, seed: int) -> None:
        super().__init__(task, 1, seed)
        self.actions: list[np.ndarray] = []

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Step:
        self.actions.append(self.in_space(actions[0]))
        return super().step(actions, envs)


def record_video(policy: Policy, task: Task, seed: int, target: float | None, path: Path) -> float:
    """Plays an episode here, has its actions replayed and filmed there, and returns its return."""
    import cloudpickle  # one of Gymnasium's own requirements
    import gymnasium

    simulator = _Noting(task, first_seed(seed))
    earned = float(rollout(policy, simulator, 1, target).returns[0])
    simulator.close()

    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "SDL_AUDIODRIVER": "dummy"}
    if sys.platform == "linux":  # EGL needs no display
        variables.setdefault("MUJOCO_GL", "egl")
    partial = path.with_name(f"{path.stem}.partial{path.suffix.lower()}")
    job = gymnasium.registry[task.env_id], first_seed(seed), simulator.actions, earned, partial
    try:
        result = subprocess.run(
            [sys.executable, "-m", "cdt_fast.evaluation.film"],
            input=cloudpickle.dumps(job),
            capture_output=True,
            env=variables,
        )
        if result.returncode:
            last = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            message = f"{path}: {task.env_id} could not be filmed ({last or result.returncode})."
            if "mujoco" in str(gymnasium.registry[task.env_id].entry_point):
                message += " It needs EGL (Debian: libegl1, libgl1-mesa-dri) or another MUJOCO_GL."
            raise CdtError(message)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return earned
