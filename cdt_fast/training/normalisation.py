"""The scales, sizes and targets that follow from a task and its data."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from cdt_fast.acting.policy_file import MAX_TIME_STEPS, Ranges
from cdt_fast.data.kinds import find_spec
from cdt_fast.data.levels import Levels
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.spec import Spec
from cdt_fast.data.store import Dataset
from cdt_fast.data.termination import Cause
from cdt_fast.envs.tasks import Task
from cdt_fast.errors import InputError

PAPER_THRESHOLD, PAPER_ACTION_DIM = 0.38, 6
PAPER_RETURN_SCALE = 1_000.0
SAMPLED_ROWS = 100_000


@dataclass(frozen=True)
class Normalisation:
    scaling: Scaling
    time_steps: int
    target_return: float
    target_origin: str
    action_error_threshold: float
    clipped_actions: int  # logged numbers that lie outside the task's bounds
    observation_ranges: Ranges
    notes: tuple[str, ...] = ()


def fit_normalisation(data: Dataset, task: Task | None, spec: Spec | None = None) -> Normalisation:
    """`spec` is that of a policy or a run that goes on. By default the data and the task decide."""
    spec = spec or find_spec(data, task)
    low, high = data.statistic("actions", "min"), data.statistic("actions", "max")
    clipped = 0
    if task is not None:
        bounds = np.array([task.action_low, task.action_high], np.float32)
        if (low < bounds[0]).any() or (high > bounds[1]).any():
            parts = np.array_split(data.actions, len(data.actions) // 100_000 + 1)
            clipped = sum(int(((part < bounds[0]) | (part > bounds[1])).sum()) for part in parts)
        low, high = np.where(np.isfinite(bounds), bounds, np.clip([low, high], *bounds))

    if task is not None and task.is_papers:
        return_scale, time_steps = PAPER_RETURN_SCALE, task.horizon
        target, origin, threshold = cast(float, task.target_return), "the paper's", PAPER_THRESHOLD
    else:
        # Not only whole episodes' returns: rewards of both signs can cancel in those.
        return_scale = float(max(data.returns_to_go.max(), -data.returns_to_go.min()))
        time_steps = min(int(np.diff(data.episode_starts).max()), MAX_TIME_STEPS)
        target = float(data.episode_returns[~fragments(data)].max())
        origin = "that of the best whole episode"
        parts_scored = len(spec.action.amounts) + len(spec.action.choices)
        threshold = PAPER_THRESHOLD * parts_scored / PAPER_ACTION_DIM

    scaling = Scaling(
        with_levels(spec, data.action_levels, task, low, high),
        data.statistic("observations", "mean"),
        data.spread("observations"),
        low,
        high,
        data.statistic("rewards", "mean"),
        data.spread("rewards"),
        np.array([return_scale], np.float32),
    )
    least, most = (data.statistic("observations", x).tolist() for x in ("min", "max"))
    ranges = tuple(zip(least, most, strict=True))
    return Normalisation(scaling, time_steps, target, origin, threshold, clipped, ranges)


def with_levels(
    spec: Spec, logged: Levels, task: Task | None, low: np.ndarray, high: np.ndarray
) -> Spec:
    """With the levels that a policy keeps to, within its actions' bounds.

    A task's bounds cannot say that an actuator has levels, so they do not overrule the log: its
    levels are sure to be valid, and what lies between them is not. The paper's tasks have none.
    """
    columns = () if task is not None and task.is_papers else zip(logged, low, high, strict=True)
    levels = tuple(tuple(np.unique(np.clip(*x)).tolist()) for x in columns)
    return spec._replace(action=replace(spec.action, levels=levels))


def fragments(data: Dataset) -> np.ndarray:
    """Which episodes were cut short, so that their returns are no target. Never all of them."""
    lengths, causes = np.diff(data.episode_starts), data.end_causes
    if data.statistic("rewards", "mean") >= 0:  # a cut only flatters an episode of costs
        is_last = np.arange(len(lengths)) == len(lengths) - 1
        return is_last & (data.manifest["unfinished_steps"] > 0) & (lengths < lengths.max())
    usual = np.sort(lengths)[np.searchsorted(np.cumsum(np.sort(lengths)), lengths.sum() / 2)]
    is_set = 2 * lengths[lengths == usual].sum() > lengths.sum()
    at_goal = np.isin(causes, (Cause.EARLY, Cause.TERMINATED))
    is_partial = (causes == Cause.CUT) | np.roll(causes == Cause.CUT, 1)
    is_partial[[0, -1]] = True  # a log begins and stops anywhere
    if is_set:
        return (lengths < usual) & (is_partial | ~at_goal)
    return np.where(is_partial, lengths < 0.9 * lengths.max(), (lengths < usual / 2) & ~at_goal)


def check_action_units(data: Dataset, task: Task) -> None:
    """Refuses actions that clipping would wipe out.

    A simulator clips for itself, so real logs often lie outside its bounds, but mostly not by far.
    """
    low, high = np.array([task.action_low, task.action_high])
    actions = sample_rows(data.actions)
    outside = np.abs(actions - actions.clip(low, high))
    excess = outside / np.maximum(high - low, 1e-30)  # in ranges
    used = actions != 0  # an actuator at rest says nothing of its unit
    far = (excess > 1.5).sum(0) / np.maximum(used.sum(0), 1)
    if far.max() <= 0.5 and (excess > 0.25).sum() <= 0.6 * used.sum():
        return
    i = int(np.argmax((excess > 0.25).sum(0) if far.max() <= 0.5 else far))
    name = data.names("action")[i]
    least, most = (data.statistic("actions", x)[i] for x in ("min", "max"))
    raise InputError(
        f"{data.source}: {name} runs from {least:.4g} to {most:.4g}, but {task.env_id} takes "
        f"{low[i]:.4g} to {high[i]:.4g}, so most of it would be clipped. Convert the actions to "
        "the task's units, or leave out --env to train in the log's own."
    )


def sample_rows(array: np.ndarray) -> np.ndarray:
    if len(array) <= SAMPLED_ROWS:
        return np.asarray(array)
    return array[np.sort(np.random.default_rng(0).integers(len(array), size=SAMPLED_ROWS))]
