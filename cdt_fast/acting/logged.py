"""A policy's networks on logged steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from cdt_fast.acting import step
from cdt_fast.acting.actor import Actor, unpadded_batch
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import STEP_ARRAYS, Dataset
from cdt_fast.engine import host
from cdt_fast.engine.runtime import Runtime
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import reward_sources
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


def scaled_rows(data: Dataset, scaling: Scaling, name: str, rows: np.ndarray) -> np.ndarray:
    shift, factor = scaling.affine()[STEP_ARRAYS.index(name)]
    scaled = (np.asarray(getattr(data, name))[rows] - shift) * factor
    return scaled.clip(-1, 1) if name == "actions" else scaled


def shadow_actions(
    contents: PolicyFile, data: Dataset, runtime: Runtime, episodes: np.ndarray
) -> np.ndarray:
    """The scaled action [steps, A] that the policy would give at each of `episode_rows`.

    That is, deployed beside the logged controller and told what was applied: it aims for its own
    target, and its return-to-go falls as its reward source has it. `data` must be `matched`.
    """
    shadow = _Shadow(contents, data, runtime, episodes)
    rules, to_go = shadow.rules, np.zeros(len(shadow.rows), np.float32)
    if contents.takes_target:
        rewards = shadow.rewards() if rules.reward_source == "model" else data.rewards[shadow.rows]
        earned = np.cumsum(rewards, dtype=np.float64) - rewards
        banked = earned[np.arange(len(earned)) - shadow.times]
        to_go = step.returns_to_go(np, rules, contents.target_return, earned - banked)
    return step.scaled_actions(np, rules, step.user_actions(np, rules, shadow.ask("policy", to_go)))


def shadow_rewards(
    contents: PolicyFile, data: Dataset, runtime: Runtime, episodes: np.ndarray
) -> np.ndarray:
    """Likewise the reward model's estimate [steps] for each logged action, in the user's units."""
    return _Shadow(contents, data, runtime, episodes).rewards()


def episode_rows(data: Dataset, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These episodes' rows of the data, end to end, and how far into its episode each is."""
    starts = np.asarray(data.episode_starts)
    lengths = starts[episodes + 1] - starts[episodes]
    steps = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(starts[episodes], lengths) + steps, steps


class _Shadow:
    """Gives each logged step the window that acting would have there, and batches those."""

    def __init__(
        self, contents: PolicyFile, data: Dataset, runtime: Runtime, episodes: np.ndarray
    ) -> None:
        self.data, self.scaling = data, contents.scaling
        self.actor = Actor(contents.size, contents.networks, contents.weights, runtime)
        self.rules = step.Rules.of(np, contents, reward_sources(contents.networks)[0])
        self.rows, steps = episode_rows(data, episodes)
        self.times = step.time_at(self.rules, steps)

    def rewards(self) -> np.ndarray:
        unread = np.zeros(len(self.rows), np.float32)
        return self.scaling.user_rewards(self.ask("reward", unread))

    def ask(self, role: str, to_go: np.ndarray) -> np.ndarray:
        lengths, first_steps = step.span_at(self.rules, self.times)
        shape = self.data.actions.shape[1:] if role == "policy" else ()
        answers = np.empty((len(self.rows), *shape), np.float32)
        with host.own_modes():
            for length in np.unique(lengths).tolist():
                for ends in _batches(np.flatnonzero(lengths == length), length):
                    places = ends[:, None] + np.arange(1 - length, 1)
                    batch = unpadded_batch(self._columns(to_go, places), first_steps[ends])
                    answers[ends] = self.actor.ask(role, batch, LAST_STEP)[:, 0]
        if not np.isfinite(answers).all():
            row = self.rows[np.argwhere(~np.isfinite(answers))[0, 0]]
            raise InputError(
                f"{self.data.source}: step {row:,} is so far from the policy's training data that "
                "the networks overflow."
            )
        return answers

    def _columns(self, to_go: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, ...]:
        names, rows = ("observations", "actions"), self.rows[places]
        return to_go[places], *(scaled_rows(self.data, self.scaling, x, rows) for x in names)


def _batches(windows: np.ndarray, steps: int) -> list[np.ndarray]:
    size = max(TOKENS_A_BATCH // (3 * steps), 1)
    return np.split(windows, range(size, len(windows), size))
