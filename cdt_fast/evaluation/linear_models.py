"""Regressions that are solved at once and tune themselves. Each is fitted several times over.

Fit 0 has all the rows. Each of the others has half, so it can be tested on the rest, and their
spread shows how little the rows settle.
"""

import numpy as np

FITS, GROUPS = 7, 16
WAVES, FREQUENCIES = 192, (0.3, 3.0)  # radians for a deviation of the inputs
MOST_INPUTS_MULTIPLIED = 16
LEFT_OUT = 1e6
# For each row: on the inputs themselves, on their curves, and on the past.
PENALTIES = [(1e-7, x, y) for x in (1e-7, 1e-5, 1e-3, 1e-1, LEFT_OUT) for y in (1e-5, LEFT_OUT)]
NEWTON_STEPS, LOGISTIC_PENALTY = 12, 1e-2
STEP_SIZES = np.array([2, 1, 0.3, 0.03, 0])  # a whole Newton step can overshoot


def _halves() -> np.ndarray:
    """[FITS, GROUPS] bool: which groups of rows each fit has."""
    bits = (np.arange(GROUPS) >> np.arange(FITS // 2)[:, None] & 1).astype(bool)
    return np.vstack([np.ones(GROUPS, bool), bits, ~bits])


def quadratic(x: np.ndarray) -> np.ndarray:
    """1, the inputs and their products; of many inputs, only their squares."""
    count = x.shape[1]
    products = x[:, :, None] * x[:, None] if count <= MOST_INPUTS_MULTIPLIED else None
    curves = x * x if products is None else products[:, np.tri(count, dtype=bool)]
    return np.concatenate([np.ones((len(x), 1)), x, curves], 1)


class Features:
    """The `quadratic` ones, waves along random directions, and the past as it is."""

    def __init__(self, inputs: int, past: int = 0) -> None:
        rng = np.random.default_rng(0)
        # A wave reads a few inputs, as each law of a plant does.
        directions = rng.normal(size=(inputs, WAVES))
        directions *= rng.random(directions.shape).argsort(0) <= rng.integers(3, size=WAVES)
        directions /= np.linalg.norm(directions, axis=0)
        self._directions = directions * np.geomspace(*FREQUENCIES, WAVES)
        self._phases = rng.uniform(0, 2 * np.pi, WAVES)

        plain = quadratic(np.zeros((1, inputs))).shape[1]
        self.penalties = np.repeat(PENALTIES, [1 + inputs, plain - 1 - inputs + WAVES, past], 1)
        # The halves also lack some waves, so that they disagree where the data is silent.
        self.lacking = np.zeros((FITS, plain + WAVES + past))
        self.lacking[1:, plain : plain + WAVES] = LEFT_OUT * (rng.random((FITS - 1, WAVES)) < 0.3)

    def __call__(self, now: np.ndarray, *past: np.ndarray) -> np.ndarray:
        waves = np.cos(now @ self._directions + self._phases, dtype=np.float32) / 4
        return np.concatenate([quadratic(now), waves, *past], 1)


def ridge(
    features: Features, x: np.ndarray, y: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weights [FITS, features, targets], and each target's mean square error on unseen rows."""
    parts = [(x[groups == group], y[groups == group]) for group in range(GROUPS)]
    shares = _halves() / max(len(x), 1)
    grams = np.tensordot(shares, [a.T @ a for a, _ in parts], 1)
    moments = np.tensordot(shares, [a.T @ b for a, b in parts], 1)

    def solved(fit: int, penalty: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(penalty + features.lacking[fit] < LEFT_OUT)
        weights = np.zeros_like(moments[0])
        gram = grams[fit][np.ix_(used, used)] + np.diag(penalty[used])
        weights[used] = np.linalg.solve(gram, moments[fit, used])
        return weights

    errors = np.tile(np.square(y).sum(0) / max(len(x), 1), (len(features.penalties), 1))
    for fit in range(1, FITS):
        gram, moment = grams[0] - grams[fit], moments[0] - moments[fit]
        for error, penalty in zip(errors, features.penalties, strict=True):
            weights = solved(fit, penalty)
            error += (weights * (gram @ weights - 2 * moment)).sum(0) / (FITS // 2)
    # The plainest that is about as good, since it is the safest away from the data.
    least = errors.min(0)
    choices = len(errors) - 1 - (errors <= least + 0.01 * np.abs(least))[::-1].argmax(0)
    weights = np.empty_like(moments)
    for choice in np.unique(choices):
        fits = np.array([solved(fit, features.penalties[choice]) for fit in range(FITS)])
        weights[..., choices == choice] = fits[..., choices == choice]
    return weights, least


def logistic(
    x: np.ndarray, y: np.ndarray, counts: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, float]:
    """Weights [FITS, features], and the share of y's variance that they explain on unseen rows.

    A row stands for `counts` of its kind.
    """
    weights, error = np.zeros((FITS, x.shape[1])), 0.0
    for own, rows in zip(weights, _halves()[:, groups], strict=True):
        a, b, count = x[rows], y[rows], counts[rows]
        for _ in range(NEWTON_STEPS):
            p = sigmoid(a @ own)
            curvature = (a.T * (count * p * (1 - p))) @ a + LOGISTIC_PENALTY * np.eye(len(own))
            step = np.linalg.solve(curvature, a.T @ (count * (p - b)) + LOGISTIC_PENALTY * own)
            tries = own - STEP_SIZES[:, None] * step
            odds = tries @ a.T
            losses = (np.logaddexp(0, odds) - b * odds) @ count
            own[:] = tries[np.argmin(losses + LOGISTIC_PENALTY / 2 * np.square(tries).sum(1))]
        error += counts[~rows] @ np.square(sigmoid(x[~rows] @ own) - y[~rows]) / (FITS // 2)
    return weights, 1 - error / (counts @ np.square(y - np.average(y, weights=counts)))


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)
