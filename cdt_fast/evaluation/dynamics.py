"""A dynamics model of the plant that wrote a log: what follows from readings and an action."""

from functools import partial
from typing import NamedTuple

import numpy as np

from cdt_fast.data.spec import Space
from cdt_fast.data.store import Dataset
from cdt_fast.evaluation import linear_models
from cdt_fast.evaluation.invariants import Invariants
from cdt_fast.evaluation.linear_models import GROUPS, Features, quadratic, sigmoid

MOST_PAST_STEPS, MOST_PAST_NUMBERS = 12, 100
LONGEST_BLOCK = 250  # neighbouring rows are alike, so they are fitted and tested in blocks
STRANGE_RIDGE, USUAL_SHARE = 1e-4, 0.99
NEAR_AN_END = 10
NEIGHBOURS = 2_000


class Sample(NamedTuple):
    """Unbroken runs of a log's rows, end to end."""

    rows: np.ndarray  # [N]
    starts: np.ndarray  # [runs + 1], among those
    terminated: np.ndarray  # [N] bool: the terminations that the model is to learn


class Outcome(NamedTuple):
    readings: np.ndarray
    past: np.ndarray
    rewards: np.ndarray
    end_probabilities: np.ndarray
    is_strange: np.ndarray  # unlike nearly all of the logged steps


class DynamicsModel:
    """It adds to each prediction its own miss on a logged step: the disturbance of that step.

    So the logged actions give back the log exactly, and other actions meet the same weather.
    """

    def __init__(self, data: Dataset, sample: Sample, action: Space) -> None:
        rows, count, self._action = sample.rows, len(sample.rows), action
        self._width = width = data.observations.shape[1]
        mean, spread = (
            np.concatenate(
                [figure("observations"), action.by_dim(figure("actions"), 0.5)], dtype=float
            )
            for figure in (partial(data.statistic, name="mean"), data.spread)
        )
        self._mean, self._scale = mean, np.where(spread > 0, spread, np.maximum(np.abs(mean), 1))
        self._range = [data.statistic("observations", x) for x in ("min", "max")]
        self.readings = data.observations[rows].astype(float)
        self.rewards = data.rewards[rows].astype(float)
        self.best_reward = data.statistic("rewards", "max").item()
        now = self._scaled(self.readings, data.actions[rows])

        # Earlier steps stand in for dead times, noisy sensors and what is not measured.
        lags = np.arange(1, 1 + min(MOST_PAST_NUMBERS // len(mean), MOST_PAST_STEPS))
        firsts = data.episode_starts[np.searchsorted(data.episode_starts, rows, "right") - 1]
        earlier = np.maximum(rows[:, None] - lags, firsts[:, None])
        self.pasts = self._scaled(data.observations[earlier], data.actions[earlier])
        self.pasts[lags > (rows - firsts)[:, None], width:] = 0  # or they would be the first's own
        self._features = Features(len(mean), self.pasts[0].size)
        x = self._read(now, self.pasts)
        groups = np.arange(count) // min(count // (4 * GROUPS), LONGEST_BLOCK) % GROUPS

        # Rewards at true ends are set apart: a prize or a fine there is no smooth function.
        going = ~sample.terminated
        y = self.rewards - self.rewards[going].mean()
        rewards, error = linear_models.ridge(
            self._features, x[going], y[going, None], groups[going]
        )
        rewards[:, 0] += self.rewards[going].mean()
        has_next = ~np.isin(np.arange(count) + 1, sample.starts)
        changes = np.roll(now[:, :width], -1, 0) - now[:, :width]
        moves, _ = linear_models.ridge(
            self._features, x[has_next], changes[has_next], groups[has_next]
        )
        self._weights = np.concatenate([moves, rewards], 2)
        self._misses = np.column_stack([changes, self.rewards]) - x @ self._weights
        self._misses[:, ~has_next, :width] = 0

        self._end_weights: np.ndarray | None = None
        self._end_rewards, self.ends_explained = np.zeros(len(moves)), 1.0
        if sample.terminated.any():
            self._learn_ends(now, sample, groups)
        self.misfit = _misfit(
            now[has_next], changes[has_next], self._misses[0, has_next, :width], groups[has_next]
        )
        variance = self.rewards.var()
        self.reward_explained = 1 - error.item() / variance if variance else 1.0
        self.action_freedom = _freedom(now[:, :width], now[:, width:], groups)

        gram = x.T @ x / count + STRANGE_RIDGE * np.eye(x.shape[1])
        self._whitening = np.linalg.inv(np.linalg.cholesky(gram)).T.astype(np.float32)
        self._usual = np.quantile(self._distance(x), USUAL_SHARE)
        self._invariants = Invariants(now[:, :width])

    def step(
        self,
        fits: np.ndarray,
        places: np.ndarray,
        readings: np.ndarray,
        past: np.ndarray,
        actions: np.ndarray,
    ) -> Outcome:
        """Each by its own fit, and with the disturbance at its place in the sample."""
        now, each, width = self._scaled(readings, actions), np.arange(len(fits)), self._width
        x = self._read(now, past)
        y = (x @ self._weights)[fits, each] + self._misses[fits, places]
        ends = np.zeros(len(fits))
        if self._end_weights is not None:
            ends = sigmoid((quadratic(now) * self._end_weights[fits]).sum(1))
        after = self._invariants.kept(now[:, :width] + y[:, :width])
        return Outcome(
            (self._mean[:width] + after * self._scale[:width]).clip(*self._range),
            np.concatenate([now[:, None], past], 1)[:, :-1],
            np.minimum(y[:, width] + ends * self._end_rewards[fits], self.best_reward),
            ends,
            self._distance(x) > self._usual,
        )

    def _scaled(self, readings: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (
            np.concatenate([readings, self._action.encode(actions)], -1) - self._mean
        ) / self._scale

    def _read(self, now: np.ndarray, past: np.ndarray) -> np.ndarray:
        return self._features(now, (past - now[:, None]).reshape(len(now), -1))

    def _distance(self, x: np.ndarray) -> np.ndarray:
        return np.square(x.astype(np.float32) @ self._whitening).sum(1)

    def _learn_ends(self, now: np.ndarray, sample: Sample, groups: np.ndarray) -> None:
        at_ends = self._misses[:, sample.terminated, -1]
        self._end_rewards = at_ends.mean(1)
        self._misses[:, sample.terminated, -1] = at_ends - self._end_rewards[:, None]
        # Steps far from an end teach little, so a few stand for the rest.
        is_near = np.convolve(sample.terminated, np.ones(NEAR_AN_END))[NEAR_AN_END - 1 :] > 0
        used = is_near | (np.arange(len(now)) % NEAR_AN_END == 0)
        counts = np.where(is_near, 1, NEAR_AN_END)[used]
        self._end_weights, self.ends_explained = linear_models.logistic(
            quadratic(now[used]), sample.terminated[used], counts, groups[used]
        )


def _freedom(readings: np.ndarray, actions: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The share of each action's variance that the readings do not dictate; NaN for a constant."""
    features, variances = Features(readings.shape[1]), actions.var(0)
    errors = linear_models.ridge(features, features(readings), actions, groups)[1]
    return errors / np.where(variances > 1e-12, variances, np.nan)


def _misfit(
    inputs: np.ndarray, changes: np.ndarray, misses: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """For each reading, the share of its changes' variance that the model surely gets wrong.

    Disturbances fall by chance. A miss that comes again on the most similar step is the model's.
    """
    asked = np.flatnonzero(groups % 2 == 0)
    asked, others = asked[:: len(asked) // NEIGHBOURS + 1], np.flatnonzero(groups % 2)
    if not len(asked) or not len(others):
        return np.zeros(changes.shape[1])
    a, b = (inputs[rows].astype(np.float32) for rows in (asked, others))
    nearest = others[(a @ b.T - np.square(b).sum(1) / 2).argmax(1)]
    misses = misses / (changes.std(0) + 1e-6)
    products = misses[asked] * misses[nearest]
    sure = (products.mean(0) - 3 * products.std(0) / len(asked) ** 0.5).clip(0)
    # A reading that is nearly all chance counts for little: luck alone could put it over the limit.
    return sure * (1 - misses.var(0) + sure)
