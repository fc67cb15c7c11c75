"""What a critic is fitted to, and which episodes a policy learns from. See docs/value.md."""

import dataclasses

import numpy as np

from cdt_fast.config import Settings
from cdt_fast.data.store import Dataset
from cdt_fast.data.termination import Cause
from cdt_fast.errors import InputError

FARTHEST = 1_000  # steps that a termination is taken to forfeit, at most
KEPT_SHARE, KEPT_STEPS = 0.1, 30_000
STEEPEST = 8.0  # a steeper draw drops the episodes in which an expert stumbles and recovers
MOST_WEIGHT = 2**16  # the sampler takes whole numbers
ENOUGH_TERMINATIONS, LEAST_TRUST = 600, 0.3
RAREST_STEP, LONGEST_STEP = 6.0, 2.5  # in typical steps; in units of the noise


def end_value(data: Dataset, mean_reward: float, discount: float) -> float:
    """What follows a termination, where a reward counts by its excess over the mean."""
    if (data.end_causes == Cause.GOAL_OR_FAILURE).any():
        raise InputError(
            f"{data.source}: episodes terminate early, which saves their costs, and their last "
            "costs do not tell if that is wanted. Give --ends-are goals or --ends-are failures."
        )
    if (after := _after_failure(data)) is not None:
        return (after - mean_reward) * discount / (1 - discount)
    return -mean_reward * discount * (1 / (1 - discount)) - _forfeit(data, mean_reward, discount)


def _after_failure(data: Dataset) -> float | None:
    """The reward of each step after a failure, if there are any: as bad as at it, or worse."""
    failed = data.training_episodes[data.end_causes[data.training_episodes] == Cause.FAILURE]
    if not len(failed):
        return None
    last = np.median(data.rewards[data.episode_starts[failed + 1] - 1])
    mean, spread = data.statistic("rewards", "mean")[0], data.spread("rewards")[0]
    return float(min(last, mean - (2 * spread or abs(mean))))


def _forfeit(data: Dataset, mean_reward: float, discount: float) -> float:
    """Where longer episodes earn more, a termination also loses the rest of the longest one.

    The discount alone prices a fall at 100 steps' rewards, which a hopper gladly pays for a lunge.
    """
    episodes = data.training_episodes
    lengths, returns = np.diff(data.episode_starts)[episodes], data.episode_returns[episodes]
    worth = np.clip(_slope(lengths, returns), 0, max(mean_reward, 0))
    return float(worth * max(min(lengths.max(), FARTHEST) - 1 / (1 - discount), 0))


def v_trace(
    rewards: np.ndarray,
    values: np.ndarray,
    is_better: np.ndarray,
    goes_on: np.ndarray,
    settings: Settings,
) -> tuple[np.ndarray, np.ndarray]:
    """The targets of V and of A, for runs of consecutive steps. All are [steps, runs].

    They are for a policy that takes the log's better actions more often than the log does.
    A step that neither `goes_on` nor terminates tells nothing, so its reward must be its own value.
    """
    optimism = settings.critic_optimism
    weights = np.where(is_better, 1 + optimism, 1 - optimism).astype(np.float32)
    traces = settings.critic_trace * np.minimum(weights, 1)
    discounts = np.float32(settings.discount) * goes_on
    advantages, ahead = rewards - values, np.zeros_like(values[0])
    for step in reversed(range(len(values))):
        advantages[step] += discounts[step] * ahead
        ahead = values[step] + traces[step] * advantages[step]
    return values + weights * advantages, advantages


def weighted(data: Dataset, start_values: np.ndarray) -> Dataset:
    """With weights that grow exponentially with an episode's return, less what its start explains.

    They are as steep as leaves the worth of a tenth of the steps, or of more in a small log.
    """
    kept, all_lengths = data.training_episodes, np.diff(data.episode_starts)
    lengths, returns = all_lengths[kept].astype(np.float64), data.episode_returns[kept]
    ended = returns + (_after_failure(data) or 0) * (lengths.max() - lengths)
    returns = np.where(data.terminated[kept], ended, returns * lengths.max() / lengths)
    merits = returns - max(_slope(start_values[kept], returns), 0) * start_values[kept]
    order, steps = np.argsort(merits), lengths.sum()
    # Capped, so that a few lucky episodes do not take all.
    top = merits[order[np.searchsorted(np.cumsum(lengths[order]), 0.97 * steps)]]
    lacks = np.maximum(top - merits, 0)
    lacks /= max(lacks @ lengths / steps, 1e-4 * np.abs(returns).max(), 1e-300)

    wanted, low, high = min(steps / 2, max(KEPT_SHARE * steps, KEPT_STEPS)), 0.0, STEEPEST
    for _ in range(20):
        weights = np.exp(-(steepness := (low + high) / 2) * lacks)
        is_enough = (weights @ lengths) ** 2 > wanted * (weights**2 @ lengths)
        low, high = (steepness, high) if is_enough else (low, steepness)
    sampled = np.ones_like(all_lengths)
    sampled[kept] = np.ceil(weights * MOST_WEIGHT).clip(min=1)
    return dataclasses.replace(data, sampling_weights=sampled)


def step_lengths(data: Dataset, unexplained: float, settings: Settings) -> tuple[float, float]:
    """The typical and the longest step uphill, in units of the logged actions' noise.

    `unexplained` is the share of their variance that the observations do not explain. A log of
    noise has no skill to lose, while a small push topples an expert.
    """
    odds = unexplained / max(1 - unexplained, 0.02)
    # The critic is coarser than a good controller, so it takes over only where there is none.
    typical = max(min(2 * odds, 1.2), odds / 8)
    terminations, trust = data.terminated[data.training_episodes].sum(), settings.critic_step_scale
    if terminations and _forfeit(
        data, float(data.statistic("rewards", "mean")[0]), settings.discount
    ):
        # They then rule the critic's slopes, and a few show only the way, not how far to go.
        trust *= float(np.clip(terminations / ENOUGH_TERMINATIONS, LEAST_TRUST, 1))
    return trust * typical, trust * min(RAREST_STEP * typical, LONGEST_STEP)


def _slope(x: np.ndarray, y: np.ndarray) -> float:
    centred = x - x.mean(dtype=np.float64)
    return float(centred @ (y - y.mean()) / (centred @ centred)) if np.ptp(x) else 0.0
