"""One paper-size batch, scaled and padded, from the memory-mapped store."""

import itertools
from functools import partial

import numpy as np

from bench.common import dataset, settings
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.data.store import STEP_ARRAYS
from cdt_fast.training.normalisation import fit_normalisation

S = settings()


def _fields(data):
    """Plain arrays over the same maps: indexing a np.memmap is slower."""
    arrays = [
        np.asarray(getattr(data, name)).reshape(len(data.rewards), -1) for name in STEP_ARRAYS
    ]
    return list(zip(arrays, fit_normalisation(data, None).scaling.affine(), strict=True))


def _draw(rng, starts):
    rows = rng.integers(starts[-1], size=S.batch_size)
    episodes = np.searchsorted(starts, rows, side="right")
    return rows, rows - starts[episodes - 1], np.minimum(starts[episodes] - rows, S.context)


def numpy_loop():
    data, rng = dataset(), np.random.default_rng(0)
    fields, starts = _fields(data), np.asarray(data.episode_starts)

    def sample():
        rows, first_steps, lengths = _draw(rng, starts)
        batch = [np.zeros((S.batch_size, S.context, a.shape[1]), np.float32) for a, _ in fields]
        for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
            for out, (array, (shift, factor)) in zip(batch, fields, strict=True):
                out[i, :length] = (array[row : row + length] - shift) * factor
        return batch, first_steps, lengths

    return sample


def numpy_gather():
    data, rng = dataset(), np.random.default_rng(0)
    fields, starts, steps = _fields(data), np.asarray(data.episode_starts), np.arange(S.context)

    def sample():
        rows, first_steps, lengths = _draw(rng, starts)
        index, padding = rows[:, None] + steps, np.nonzero(steps >= lengths[:, None])
        batch = []
        for array, (shift, factor) in fields:
            out = array.take(index, axis=0, mode="clip")
            out -= shift
            out *= factor
            out[padding] = 0
            batch.append(out)
        return batch, first_steps, lengths

    return sample


def native(steps):
    data, counter = dataset(steps), itertools.count()
    scaling = fit_normalisation(data, None).scaling
    sampler = HostSampler(data, scaling, empty_batch(scaling.spec, S))
    for name in STEP_ARRAYS:
        getattr(data, name).max()  # maps every page, as the first minute of a run does
    return lambda: sampler.fill(0, next(counter))


GROUPS = {
    "sampler": {
        "NumPy loop": numpy_loop,
        "NumPy gather": numpy_gather,
        "C++, 1M steps": partial(native, 1_000_000),
        "C++, 10M steps": partial(native, 10_000_000),
    }
}
