"""Model-based off-policy evaluation: rollouts of a policy in a model that is fitted to a log."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cdt_fast.acting.labels import vectors
from cdt_fast.acting.policy import Policy
from cdt_fast.data.holdout import LONG_EPISODE, spread_order
from cdt_fast.data.store import Dataset
from cdt_fast.data.stretches import cut, even_cuts
from cdt_fast.evaluation.dynamics import DynamicsModel, Sample
from cdt_fast.evaluation.linear_models import FITS

MOST_STEPS, MOST_ROLLOUTS = 20_000, 1_000
FEWEST_APART, FEWEST_ENDS = 8, 10
SHARE_FOR_HALVES, FEWEST_FOR_HALVES = 0.12, 3  # of the rollouts


class Rollouts(NamedTuple):
    firsts: np.ndarray  # places in the sample
    logged_steps: np.ndarray
    steps: np.ndarray  # where the log terminated, the policy may go on
    apart: int  # how many would fit in their rows without sharing any


class Returns(NamedTuple):
    returns: np.ndarray  # [rollouts], by the fit to all rows
    logged_returns: np.ndarray  # [rollouts]
    doubts: np.ndarray  # [FITS - 1]: how much more each other fit gives, for a logged step
    strange_share: float


def is_long(log: Dataset) -> bool:
    """Whether it is a process that runs on, and not a set of episodes that can be played whole."""
    return np.diff(log.episode_starts).max() > LONG_EPISODE


def sample_of(log: Dataset, part: Dataset) -> Sample:
    """About `MOST_STEPS` at most, spread over what `part` holds out, or else over all of it."""
    part = cut(part, even_cuts(part, LONG_EPISODE, LONG_EPISODE)) if is_long(log) else part
    lengths = np.diff(part.episode_starts)
    chosen = np.array(part.held_out) if part.held_out else np.arange(len(lengths))
    chosen = chosen[spread_order(len(chosen))]
    chosen = np.sort(chosen[: np.searchsorted(np.cumsum(lengths[chosen]), MOST_STEPS) + 1])
    starts = np.append(0, np.cumsum(lengths[chosen]))
    rows = np.repeat(part.episode_starts[chosen] - starts[:-1], lengths[chosen])
    ends = np.zeros(len(rows), bool)
    ended = part.terminated_early[chosen]
    if not is_long(log) and FEWEST_ENDS <= ended.sum() < len(rows):
        ends[starts[1:] - 1] = ended
    return Sample(rows + np.arange(len(rows)), starts, ends)


def rollouts_of(log: Dataset, sample: Sample) -> Rollouts:
    if is_long(log):
        # A slow drift shows only in a long rollout, so one goes on through the next run's weather.
        # Rollouts overlap, since a policy may run away from only a few of the starts.
        length = min(len(sample.rows) // FEWEST_APART, LONG_EPISODE)
        steps = np.full(count := MOST_STEPS // length, length)
        firsts = np.arange(count) * len(sample.rows) // count
        return Rollouts(firsts, steps, steps, min(count, len(sample.rows) // length))
    lengths = np.diff(sample.starts)
    steps = np.where(
        sample.terminated[sample.starts[1:] - 1], np.diff(log.episode_starts).max(), lengths
    )
    # All are stepped until the longest is over.
    count = min(2 * MOST_STEPS // steps.max(), MOST_ROLLOUTS)
    chosen = np.sort(spread_order(len(steps))[:count])
    return Rollouts(sample.starts[chosen], lengths[chosen], steps[chosen], len(chosen))


def roll_out(
    policy: Policy, model: DynamicsModel, rollouts: Rollouts, check: Callable[[], None]
) -> Returns:
    """The policy acts as it would when deployed: on its own history. It must be freshly reset."""
    count = len(rollouts.firsts)
    again = spread_order(count)[: max(round(SHARE_FOR_HALVES * count), FEWEST_FOR_HALVES)]
    owners = np.concatenate([np.arange(count), np.tile(again, FITS - 1)])
    fits = np.repeat(np.arange(FITS), [count, *[len(again)] * (FITS - 1)])
    firsts, steps = rollouts.firsts[owners], rollouts.steps[owners]

    readings, past = model.readings[firsts], model.pasts[firsts]
    alive, (returns, lived, strange) = np.ones(len(fits)), np.zeros((3, len(fits)))
    for time in range(steps.max()):
        check()
        places = (firsts + time) % len(model.rewards)
        actions = vectors(policy.act(readings), policy.contents.spec.action, "the action")
        outcome = model.step(fits, places, readings, past, actions.reshape(len(fits), -1))
        policy.observe(outcome.rewards)
        alive *= time < steps
        returns += alive * outcome.rewards
        lived += alive
        strange += alive * outcome.is_strange
        alive *= 1 - outcome.end_probabilities
        readings, past = outcome.readings, outcome.past

    totals = np.append(0, np.cumsum(np.tile(model.rewards, 2)))
    excess = returns[count:].reshape(FITS - 1, -1) - returns[again]
    return Returns(
        returns[:count],
        totals[rollouts.firsts + rollouts.logged_steps] - totals[rollouts.firsts],
        excess.sum(1) / rollouts.logged_steps[again].sum(),
        float(strange[:count].sum() / lived[:count].sum()),
    )
