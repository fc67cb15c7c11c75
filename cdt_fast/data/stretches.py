"""Long episodes cut into stretches, which can be held out or favoured one by one."""

import dataclasses

import numpy as np

from cdt_fast.data.store import Dataset
from cdt_fast.data.termination import Cause


def cut(data: Dataset, rows: np.ndarray) -> Dataset:
    """With an episode beginning at each of these rows too. Steps keep their returns and times."""
    starts = np.union1d(data.episode_starts, rows).astype(np.int64)
    owners = np.searchsorted(data.episode_starts, starts[:-1], "right") - 1
    into = starts[:-1] - data.episode_starts[owners]
    is_own, finals = starts[1:] == data.episode_starts[owners + 1], data.final_observations
    if finals is not None:
        finals = finals[owners]
        finals[~is_own] = data.observations[starts[1:][~is_own]]
    return dataclasses.replace(
        data,
        episode_starts=starts,
        end_causes=np.where(is_own, data.end_causes[owners], np.int8(Cause.CUT)),
        final_observations=finals,
        held_out=tuple(np.flatnonzero(np.isin(owners, data.held_out)).tolist()),
        first_steps=into if data.first_steps is None else into + data.first_steps[owners],
        sampling_weights=None if data.sampling_weights is None else data.sampling_weights[owners],
    )


def even_cuts(data: Dataset, longer_than: int, steps: int) -> np.ndarray:
    """The rows that split each episode `longer_than` that into stretches of about `steps`."""
    starts, lengths = data.episode_starts[:-1], np.diff(data.episode_starts)
    counts = np.where(lengths > longer_than, np.maximum(lengths // steps, 1), 1)
    owners = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return starts[owners] + places * lengths[owners] // counts[owners]
