"""Invariants: quadratic identities that all logged readings keep, such as cos² + sin² = 1.

The log says nothing of readings that break one, so small errors there would grow unchecked.
"""

import numpy as np

from cdt_fast.evaluation.linear_models import MOST_INPUTS_MULTIPLIED

TOLERANCE = 1e-4


class Invariants:
    def __init__(self, readings: np.ndarray) -> None:
        # Whitened, or the square of a small but telling difference would pass for an identity.
        self._mean = readings.mean(0)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(readings.T)))
        moves = variances > 1e-10
        self._into, self._back = (axes[:, moves] * variances[moves] ** x for x in (-0.5, 0.5))
        size = 1 + min(moves.sum(), MOST_INPUTS_MULTIPLIED)
        self._into, self._back = self._into[:, 1 - size :], self._back[:, 1 - size :]

        z, (left, right) = self._whitened(readings), np.triu_indices(size)
        products = z[:, left] * z[:, right]
        sizes, found = np.linalg.eigh(products.T @ products / len(z))
        found = found[:, sizes < TOLERANCE]
        self._slack = np.abs(products @ found).max(0)
        forms = np.zeros((found.shape[1], size, size))
        forms[:, left, right] = found.T
        self._forms = forms + forms.transpose(0, 2, 1)

    def _whitened(self, readings: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(readings)), (readings - self._mean) @ self._into])

    def kept(self, readings: np.ndarray) -> np.ndarray:
        """A damped Newton step back to them, for readings that are further off than any logged."""
        if not len(self._forms):
            return readings
        z = self._whitened(readings)
        slopes = np.einsum("lij,nj->nli", self._forms, z)
        misses = slopes @ z[..., None] / 2
        misses -= misses.clip(-self._slack[:, None], self._slack[:, None])
        slopes = slopes[..., 1:].transpose(0, 2, 1)
        normal = slopes @ slopes.transpose(0, 2, 1) + 1e-2 * np.eye(slopes.shape[1])
        return readings - np.linalg.solve(normal, slopes @ misses)[..., 0] @ self._back.T
