"""Random rows of the training episodes, for work that needs more at once than a batch."""

import numpy as np
import torch

from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import STEP_ARRAYS, Dataset
from cdt_fast.ops import stream


def scaled_rows(data: Dataset, scaling: Scaling, name: str, rows: np.ndarray) -> np.ndarray:
    """Of one array, as the sampler gives them."""
    shift, factor = scaling.affine()[STEP_ARRAYS.index(name)]
    values = np.asarray(getattr(data, name)).take(rows, 0)
    scaled = (scaling.space_of(name).encode(values) - shift) * factor
    return scaled.clip(-1, 1) if name == "actions" else scaled


class Draws:
    """Each call takes the next step of the seed's stream."""

    def __init__(self, seed: int) -> None:
        self._clock = torch.tensor([seed, 0], device="cpu")

    def runs(self, data: Dataset, steps: int, count: int) -> tuple[np.ndarray, ...]:
        """Rows [steps, count], whether the next row follows on, and whether one is a true end.

        A run goes on into the next episode, so that first steps are drawn as often as any.
        """
        episodes = data.training_episodes
        ends = np.cumsum(np.diff(data.episode_starts)[episodes])
        places = (self._numbers(count) % ends[-1] + np.arange(steps)[:, None]) % ends[-1]
        owners = np.searchsorted(ends, places.T, "right").T
        left = ends[owners] - places
        goes_on = left > 1
        goes_on[-1] = False
        rows = data.episode_starts[episodes[owners] + 1] - left
        return rows, goes_on, (left == 1) & data.terminated[episodes[owners]]

    def rows(self, data: Dataset, count: int) -> np.ndarray:
        """By the weights of their episodes."""
        assert data.sampling_weights is not None
        episodes = data.training_episodes
        weights = data.sampling_weights[episodes]
        ends = np.cumsum(np.diff(data.episode_starts)[episodes] * weights)
        draws = self._numbers(count) % ends[-1]
        owners = np.searchsorted(ends, draws, "right")
        left = (ends[owners] - draws - 1) // weights[owners] + 1
        return data.episode_starts[episodes[owners] + 1] - left

    def shuffled(self, items: np.ndarray) -> np.ndarray:
        return items[np.argsort(self._numbers(len(items)))]

    def _numbers(self, count: int) -> np.ndarray:
        """Of 63 bits."""
        self._clock[1] += 1
        bits = stream.random_bits(self._clock, stream.DRAWS_SITE, 2 * count)
        return bits.numpy().view(np.int64) & (2**63 - 1)
