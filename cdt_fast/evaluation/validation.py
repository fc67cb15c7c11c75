"""Validation metrics: what held-out episodes say about a policy and its reward model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cdt_fast.acting.actor import Actor
from cdt_fast.acting.logged import logged_windows
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.draws import Draws, scaled_rows
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import STEP_ARRAYS, Dataset
from cdt_fast.engine.runtime import Runtime

SURPRISE = 0.1  # the chance that "the last action" leaves for a change, or any would cost it all


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    returns: np.ndarray  # [held-out episodes]
    estimates: dict[str, np.ndarray]  # of those returns, by who made them


def validate(contents: PolicyFile, data: Dataset, runtime: Runtime) -> Validation:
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

    space = contents.spec.action
    options = slice(len(space.amounts), None)
    sums, estimates = np.zeros(5), np.zeros(len(episodes))
    for batch, owners, rows, real in logged_windows(contents, data, episodes):
        actions, rewards = actor.predict(batch)
        logged, earned = batch.actions.numpy(), data.rewards[rows].astype(np.float64)
        begins = (rows == starts[episodes[owners], None])[..., None]
        previous = np.where(begins, mean_action, scaled_rows(data, scaling, "actions", rows - 1))
        rewards = scaling.user_rewards(rewards.astype(np.float64))
        previous[..., options] += SURPRISE * (mean_action - previous)[..., options]
        errors = [space.error(x, logged) for x in (actions, mean_action, previous)]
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
    return Validation(metrics, data.episode_returns[episodes], by_predictor)


def overflows(contents: PolicyFile, data: Dataset, runtime: Runtime) -> bool:
    """Whether the networks fail even on a logged window."""
    windows = next(logged_windows(contents, data, np.zeros(1, int), most_steps=1))
    answers = Actor(contents.size, contents.networks, contents.weights, runtime).predict(
        windows.batch
    )
    return not all(np.isfinite(x).all() for x in answers)


def describe_validation(metrics: dict[str, Any]) -> str:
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
    space, rows = scaling.spec.action, Draws(0).runs(data, 1, 20_000)[0][0]
    means = (space.by_dim(action / steps, 0) - shift) * factor
    means[len(space.amounts) :] = space.encode(data.actions[rows])[:, len(space.amounts) :].mean(0)
    return means.clip(-1, 1), float(reward[0] / steps)
