"""What held-out episodes say about a policy and its reward model, with no simulator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from cdt_fast.acting.actor import Actor
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import STEP_ARRAYS, Dataset
from cdt_fast.engine.runtime import Runtime
from cdt_fast.ops.interface import Batch

TOKENS_A_BATCH = 4_096


@dataclass(frozen=True)
class Evidence:
    metrics: dict[str, float]
    returns: np.ndarray  # [held-out episodes]
    estimates: dict[str, np.ndarray]  # of those returns, by who made them


class Windows(NamedTuple):
    batch: Batch
    owners: np.ndarray  # [B], indices into the episodes that were asked for
    rows: np.ndarray  # [B, K], of the data
    real: np.ndarray  # [B, K]; the rest is padding


def gather_evidence(contents: PolicyFile, data: Dataset, runtime: Runtime) -> Evidence:
    """Each held-out step counts once, in windows laid end to end and fed the logged history.

    Action errors are in the units of the training metric; reward errors are root mean squares in
    the user's. The trivial predictors know the training episodes alone.
    """
    scaling, actor = (
        contents.scaling,
        Actor(contents.size, contents.networks, contents.weights, runtime),
    )
    episodes, starts = np.array(data.held_out), np.asarray(data.episode_starts)
    lengths = starts[episodes + 1] - starts[episodes]
    mean_action, mean_reward = _training_means(data, scaling, episodes)

    sums, estimates = np.zeros(5), np.zeros(len(episodes))
    for batch, owners, rows, real in logged_windows(contents, data, episodes):
        actions, rewards = actor.predict(batch)
        logged, earned = batch.actions.numpy(), data.rewards[rows].astype(np.float64)
        begins = (rows == starts[episodes[owners], None])[..., None]
        previous = np.where(begins, mean_action, _scaled(data, scaling, "actions", rows - 1))
        rewards = scaling.user_rewards(rewards.astype(np.float64))
        errors = [np.square(x - logged).sum(-1) for x in (actions, mean_action, previous)]
        errors += [np.square(x - earned) for x in (rewards, mean_reward)]
        sums += [error[real].sum() for error in errors]
        np.add.at(estimates, owners, (rewards * real).sum(1))

    means = (sums / lengths.sum()).tolist()
    metrics = {
        "heldout_action_error": means[0],
        "heldout_action_error_of_mean": means[1],
        "heldout_action_error_of_repeat": means[2],
    }
    by_predictor = {}
    if actor.reward is not None:
        metrics["heldout_reward_error"] = means[3] ** 0.5
        metrics["heldout_reward_error_of_mean"] = means[4] ** 0.5
        by_predictor = {"reward model": estimates, "mean reward × steps": mean_reward * lengths}
    return Evidence(metrics, data.episode_returns[episodes], by_predictor)


def overflows(contents: PolicyFile, data: Dataset, runtime: Runtime) -> bool:
    """Whether the networks fail even on a logged window."""
    windows = next(logged_windows(contents, data, np.zeros(1, int), most_steps=1))
    answers = Actor(contents.size, contents.networks, contents.weights, runtime).predict(
        windows.batch
    )
    return not all(np.isfinite(x).all() for x in answers)


def describe_evidence(metrics: dict[str, Any]) -> str:
    text = (
        "held-out action error {heldout_action_error:.3g} (mean action "
        "{heldout_action_error_of_mean:.3g}, last action {heldout_action_error_of_repeat:.3g})"
    )
    if metrics.get("heldout_reward_error") is not None:
        text += (
            ", reward error {heldout_reward_error:.3g} "
            "(mean reward {heldout_reward_error_of_mean:.3g})"
        )
    return text.format(**metrics)


def logged_windows(
    contents: PolicyFile, data: Dataset, episodes: np.ndarray, most_steps: int | None = None
) -> Iterator[Windows]:
    """Windows laid end to end over these episodes: all, or a fixed sample of about `most_steps`."""
    starts, context = np.asarray(data.episode_starts), contents.size.context
    lengths = starts[episodes + 1] - starts[episodes]
    counts = -(-lengths // context)
    ends, chosen = np.cumsum(counts), np.arange(counts.sum())
    if most_steps is not None and most_steps < lengths.sum():
        count = -(-len(chosen) * most_steps // lengths.sum())
        chosen = np.sort(np.random.default_rng(0).choice(len(chosen), count, replace=False))
    size = max(TOKENS_A_BATCH // (3 * context), 1)
    for part in np.split(chosen, range(size, len(chosen), size)):
        owners = np.searchsorted(ends, part, "right")
        first_steps = (part - (ends - counts)[owners]) * context
        steps = first_steps[:, None] + np.arange(context)
        last = lengths[owners, None] - 1
        rows, real = starts[episodes[owners], None] + np.minimum(steps, last), steps <= last
        fields = [_scaled(data, contents.scaling, name, rows) for name in STEP_ARRAYS]
        fields += [x.astype(np.int32) for x in (first_steps, real.sum(1))]
        yield Windows(Batch(*map(torch.from_numpy, fields)), owners, rows, real)


def _scaled(data: Dataset, scaling: Scaling, name: str, rows: np.ndarray) -> np.ndarray:
    shift, factor = scaling.affine()[STEP_ARRAYS.index(name)]
    scaled = (np.asarray(getattr(data, name))[rows] - shift) * factor
    return scaled.clip(-1, 1) if name == "actions" else scaled


def _training_means(
    data: Dataset, scaling: Scaling, episodes: np.ndarray
) -> tuple[np.ndarray, float]:
    """The whole set's sums less the held-out ones, which spares a pass over all of the data."""
    figures, starts, steps = data.manifest["statistics"], data.episode_starts, len(data.rewards)
    action, reward = (np.array(figures[name]["mean"]) * steps for name in ("actions", "rewards"))
    for start, end in zip(starts[episodes], starts[episodes + 1], strict=True):
        action -= data.actions[start:end].sum(0, np.float64)
        reward -= data.rewards[start:end].sum(0, np.float64)
        steps -= end - start
    shift, factor = scaling.affine()[STEP_ARRAYS.index("actions")]
    return ((action / steps - shift) * factor).clip(-1, 1), float(reward[0] / steps)
