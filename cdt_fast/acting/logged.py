"""A policy's networks on logged steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from cdt_fast.acting import step
from cdt_fast.acting.actor import Actor, unpadded_batch
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.draws import scaled_rows
from cdt_fast.data.store import STEP_ARRAYS, Dataset
from cdt_fast.engine import host
from cdt_fast.engine.runtime import Runtime
from cdt_fast.errors import InputError
from cdt_fast.method.networks import LAST_STEP
from cdt_fast.ops.interface import Batch

TOKENS_A_BATCH = 4_096


class Windows(NamedTuple):
    batch: Batch
    owners: np.ndarray  # [B], indices into the episodes that were asked for
    rows: np.ndarray  # [B, K], of the data
    real: np.ndarray  # [B, K]; the rest is padding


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
    for part in _batches(chosen, context):
        owners = np.searchsorted(ends, part, "right")
        first_steps = (part - (ends - counts)[owners]) * context
        steps = first_steps[:, None] + np.arange(context)
        last = lengths[owners, None] - 1
        rows, real = starts[episodes[owners], None] + np.minimum(steps, last), steps <= last
        fields = [scaled_rows(data, contents.scaling, name, rows) for name in STEP_ARRAYS]
        if data.first_steps is not None:
            first_steps = first_steps + data.first_steps[episodes[owners]]
        fields += [x.astype(np.int32) for x in (first_steps, real.sum(1))]
        yield Windows(Batch(*map(torch.from_numpy, fields)), owners, rows, real)


@host.own_modes()
def shadow_rewards(contents: PolicyFile, data: Dataset, runtime: Runtime) -> np.ndarray:
    """The reward model's estimate [steps] for each logged action, in the user's units.

    Each step gets the window that acting would have there. `data` must be `matched`.
    """
    actor = Actor(contents.size, contents.networks, contents.weights, runtime)
    constants, starts = step.Constants.of(np, contents, "model"), np.asarray(data.episode_starts)
    steps = np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
    lengths, first_steps = step.span_at(constants, step.time_at(constants, steps))
    rewards, names = np.empty(len(steps), np.float32), ("observations", "actions")
    for length in np.unique(lengths).tolist():
        for ends in _batches(np.flatnonzero(lengths == length), length):
            rows = ends[:, None] + np.arange(1 - length, 1)
            columns = [scaled_rows(data, contents.scaling, x, rows) for x in names]
            unread = np.zeros(rows.shape, np.float32)
            batch = unpadded_batch((unread, *columns), first_steps[ends])
            rewards[ends] = actor.ask("reward", batch, LAST_STEP)[:, 0]
    if not np.isfinite(rewards).all():
        raise InputError(
            f"{data.source}: step {np.isfinite(rewards).argmin():,} is so far from the policy's "
            "training data that the networks overflow."
        )
    return contents.scaling.user_rewards(rewards)


def _batches(windows: np.ndarray, steps: int) -> list[np.ndarray]:
    size = max(TOKENS_A_BATCH // (3 * steps), 1)
    return np.split(windows, range(size, len(windows), size))
