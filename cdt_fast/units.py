"""The scales, sizes and targets that follow from a task and its data."""

from dataclasses import dataclass

import numpy as np

from cdt_fast.data.store import Dataset
from cdt_fast.envs.tasks import Task
from cdt_fast.runs.policy_file import MAX_TIME_STEPS
from cdt_fast.scaling import Scaling

PAPER_THRESHOLD, PAPER_ACTION_DIM = 0.38, 6
PAPER_RETURN_SCALE = 1_000.0


@dataclass(frozen=True)
class Units:
    scaling: Scaling
    time_steps: int
    target_return: float
    action_error_threshold: float
    clipped_actions: int  # logged numbers that lie outside the task's bounds


def fit_units(data: Dataset, task: Task | None) -> Units:
    action_dim = data.actions.shape[1]
    low, high = data.statistic("actions", "min"), data.statistic("actions", "max")
    clipped = 0
    if task is not None:
        bounds = np.array([task.action_low, task.action_high], np.float32)
        if (low < bounds[0]).any() or (high > bounds[1]).any():
            parts = np.array_split(data.actions, len(data.actions) // 100_000 + 1)
            clipped = sum(int(((part < bounds[0]) | (part > bounds[1])).sum()) for part in parts)
        low, high = np.where(np.isfinite(bounds), bounds, np.clip([low, high], *bounds))

    if task is not None and task.target_return is not None:
        return_scale, time_steps = PAPER_RETURN_SCALE, task.horizon
        target, threshold = task.target_return, PAPER_THRESHOLD
    else:
        # Not only whole episodes' returns: rewards of both signs can cancel in those.
        return_scale = float(max(data.returns_to_go.max(), -data.returns_to_go.min()))
        time_steps = min(int(np.diff(data.episode_starts).max()), MAX_TIME_STEPS)
        target = float(data.episode_returns.max())
        threshold = PAPER_THRESHOLD * action_dim / PAPER_ACTION_DIM

    scaling = Scaling(
        data.statistic("observations", "mean"),
        data.spread("observations"),
        low,
        high,
        data.statistic("rewards", "mean"),
        data.spread("rewards"),
        np.array([return_scale], np.float32),
    )
    return Units(scaling, time_steps, target, threshold, clipped)
