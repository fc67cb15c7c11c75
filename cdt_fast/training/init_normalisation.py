"""The units of a run with `--init`: the policy's own, wherever the new data fits in them."""

import dataclasses

import numpy as np

from cdt_fast.acting.policy_file import PolicyFile, Ranges
from cdt_fast.data.levels import MOST_LEVELS, Levels
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import Dataset
from cdt_fast.envs.fields import listing
from cdt_fast.envs.tasks import Task
from cdt_fast.training.normalisation import Normalisation, sample_rows, with_levels

# Two logs' extremes always differ a little. Within both of these, actions are clipped.
SLIGHT_EXCESS, SLIGHT_SHARE = 0.1, 0.05  # of the range; of the steps
FAR = 10  # deviations


def kept_normalisation(
    fitted: Normalisation, data: Dataset, task: Task | None, policy: PolicyFile
) -> Normalisation:
    """The target and the episodes' length stay those `fitted`, since the plant may have changed."""
    old, new = policy.scaling, fitted.scaling
    wakes = (old.observation_std == 0) & (new.observation_std > 0)
    rewards = old if old.reward_std.any() else new
    low, high, clipped = _action_range(data, task, old)
    scaling = Scaling(
        with_levels(new.spec, _joint_levels(data, policy), task, low, high),
        np.where(wakes, new.observation_mean, old.observation_mean),
        np.where(wakes, new.observation_std, old.observation_std),
        low,
        high,
        rewards.reward_mean,
        rewards.reward_std,
        old.return_scale if old.return_scale.any() else new.return_scale,
    )
    far = _is_far(new.observation_mean, scaling.observation_mean, scaling.observation_std)
    moved = (low != old.action_low) | (high != old.action_high)
    findings = [
        ("observation", wakes, "constant before, and read from now on: {}"),
        ("observation", far, "far from what the policy knows, so check their units: {}"),
        ("action", moved, "these actions get a new range: {}"),
        ("action", clipped, "slightly past the policy's range, and clipped to it: {}"),
    ]
    notes = [
        text.format(listing(np.array(data.names(role))[x].tolist()))
        for role, x, text in findings
        if x.any()
    ]
    if _is_far(new.reward_mean, scaling.reward_mean, scaling.reward_std).any():
        notes.append("the rewards are far from what the policy knows, so check their unit")
    return dataclasses.replace(
        fitted,
        scaling=scaling,
        observation_ranges=_joint_ranges(fitted, policy),
        notes=tuple(notes),
    )


def _joint_levels(data: Dataset, policy: PolicyFile) -> Levels:
    """A short log may show few of an actuator's levels, or few values of a valve."""
    if not policy.spec.action.levels or data.origin.get("layout", {}).get("continuous_actions"):
        return data.action_levels
    joint, (_, reach) = [], policy.scaling.action_span()
    for i, (old, new) in enumerate(zip(policy.spec.action.levels, data.action_levels, strict=True)):
        if new and not reach[i]:  # it never moved before
            old = (policy.scaling.action_low[i].item(),)
        both = np.union1d(old, new or np.unique(data.actions[:, i])) if old else np.zeros(0)
        joint.append(tuple(both.tolist()) if len(both) <= MOST_LEVELS else ())
    return tuple(joint)


def _joint_ranges(fitted: Normalisation, policy: PolicyFile) -> Ranges:
    pairs = zip(policy.observation_ranges, fitted.observation_ranges, strict=True)
    return tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs)


def _is_far(now: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    return (std > 0) & (np.abs(now - mean) > FAR * std)


def _action_range(data: Dataset, task: Task | None, old: Scaling) -> tuple[np.ndarray, ...]:
    """Its two ends, and which actions it clips. A policy cannot learn what lies outside it."""
    bounds = np.array(
        [task.action_low, task.action_high] if task else [-np.inf, np.inf], np.float32
    )
    low, high = np.clip([old.action_low, old.action_high], *bounds)
    least, most = np.clip([data.statistic("actions", x) for x in ("min", "max")], *bounds)
    actions = sample_rows(data.actions).clip(*bounds)
    excess = np.maximum(low - least, most - high)
    widens = excess > SLIGHT_EXCESS * (high - low)
    widens |= ((actions < low) | (actions > high)).mean(0) > SLIGHT_SHARE
    widens |= (excess > 0) & np.array([bool(levels) for levels in data.action_levels])
    return (
        np.where(widens, np.minimum(low, least), low),
        np.where(widens, np.maximum(high, most), high),
        (excess > 0) & ~widens,
    )
