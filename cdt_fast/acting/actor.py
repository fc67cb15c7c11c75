"""The networks' part of acting: scaled windows in, actions and rewards out."""

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdt_fast.acting.step import columns
from cdt_fast.config import check_indexable
from cdt_fast.engine import graph, host
from cdt_fast.engine.runtime import Runtime
from cdt_fast.method.declaration import Network
from cdt_fast.method.losses import FUSED, estimated_rewards, proposed_actions
from cdt_fast.method.networks import EVERY_STEP, LAST_STEP, Architecture, Transformer, weight_shapes
from cdt_fast.ops.cpu import tape
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.interface import Batch, Head, Weight

HEADS = {"policy": proposed_actions, "reward": estimated_rewards}
SMALL_WINDOWS = 2**14  # numbers in all; with more, recording again costs little beside the work


class _Graph(NamedTuple):
    inputs: Batch
    answer: Tensor
    replay: Callable[[], None]


class _Recording(NamedTuple):
    inputs: list[np.ndarray]  # a batch's fields, then all else whose address the calls hold
    answer: np.ndarray
    replay: Callable[[], None]


class Actor:
    """For one caller at a time: recorded calls hold the addresses of its buffers."""

    def __init__(
        self,
        size: Architecture,
        networks: Mapping[str, Network],
        weights: Mapping[str, Tensor],
        runtime: Runtime,
    ) -> None:
        def transformer(role: str) -> Transformer:
            names = weight_shapes(size, networks[role])
            own = {name: Weight(weights[f"{role}.{name}"].to(runtime.device)) for name in names}
            network = Transformer(size, networks[role], own, runtime.ops)
            network.trunk = runtime.ops.prepared(network.trunk, size.heads)
            return network

        self.size, self.runtime = size, runtime
        self.networks = {role: transformer(role) for role in HEADS if role in networks}
        self.reward = self.networks.get("reward")
        self._graphs: dict[str, _Graph] = {}
        self._tape = tape.Tape()
        self._recordings: dict[tuple[str, int], _Recording] = {}

    @torch.no_grad()
    def answer(self, role: str, batch: Batch, steps: slice | Tensor) -> Tensor:
        """At those steps, the `policy`'s actions [B, S, A] or the `reward`'s estimates [B, S]."""
        return HEADS[role](self._hidden(role, batch, steps), self.networks[role].head)

    def ask(self, role: str, batch: Batch, steps: slice) -> np.ndarray:
        """The same, from the host and to it."""
        with self.runtime.active():
            return self.answer(role, self._moved(batch), steps).cpu().numpy()

    def predict(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Actions and rewards for every step of logged windows. With no model, those are zeros."""
        actions = self.ask("policy", batch, EVERY_STEP)
        if self.reward is None:
            return actions, np.zeros(actions.shape[:2], np.float32)
        return actions, self.ask("reward", batch, EVERY_STEP)

    @torch.no_grad()
    def reward_features(self, batch: Batch) -> Tensor:
        """What the reward model's head reads, for every step of logged windows: [B, K, W]."""
        assert self.reward is not None
        with self.runtime.active():
            return self.reward(self._moved(batch)).cpu()

    def __call__(self, role: str, window: np.ndarray, steps: int, first_step: int) -> np.ndarray:
        """As `step.Networks`. The next call may overwrite the answer."""
        if host.has_foreign_modes():
            with host.own_modes():
                return self(role, window, steps, first_step)
        recent = columns(window[:, -steps:], self.size.action_dim)
        first_step = min(first_step, self.size.time_steps)
        if self.runtime.taped:
            return self._from_tape(role, recent, first_step)
        batch = unpadded_batch(recent, first_step)
        if self.runtime.graphed and steps == window.shape[1]:
            return self._from_graph(role, batch)
        # With Triton on a GPU, only while the window fills and its shape still changes.
        return self.ask(role, batch, LAST_STEP)[:, 0]

    def _hidden(self, role: str, batch: Batch, steps: slice | Tensor) -> Tensor:
        shape = self.size.features, self.size.width, self.size.heads, self.size.context
        check_indexable(3 * batch.rewards.numel(), *shape, "Give a policy fewer episodes at once.")
        return self.networks[role].hidden(batch, (batch.actions,), steps)

    def _moved(self, batch: Batch) -> Batch:
        """Kernels take addresses, and know no strides."""
        return Batch(*(field.to(self.runtime.device).contiguous() for field in batch))

    def _from_tape(self, role: str, recent: tuple[np.ndarray, ...], first_step: int) -> np.ndarray:
        """Small windows keep a recording for each length, which serves later episodes too."""
        count, steps = shape = recent[0].shape
        key = role, steps if count * steps * self.size.features <= SMALL_WINDOWS else 0
        recording = self._recordings.get(key)
        if recording is None or recording.inputs[0].shape != shape:
            recording = self._record(role, unpadded_batch(recent, first_step))
            self._recordings[key] = recording
        else:
            fixed = recording.inputs
            fixed[0][...], fixed[1][...], fixed[2][...] = recent
            fixed[4].fill(first_step)
            recording.replay()
        return recording.answer

    @torch.no_grad()
    def _record(self, role: str, batch: Batch) -> _Recording:
        def write() -> None:
            hidden, head = self._hidden(role, batch, LAST_STEP), self.networks[role].head
            # The losses' kernels have the heads in them. One PyTorch op would cost far more.
            if role == "policy" and "action_error" in FUSED:
                kernels.action_forward(hidden, head, last, answer, kernels.empty(len(answer)))
            elif role == "reward" and "reward_loss" in FUSED:
                shares = kernels.empty(2, len(answer))
                kernels.reward_forward(hidden, head, last, False, answer, shares)
            else:
                tape.run(_write, answer, HEADS[role], hidden, head)

        assert isinstance(self.runtime.ops, FusedOps)
        kernels, answer = self.runtime.ops.kernels, _room_for_answer(role, batch)
        last = unpadded_batch(tuple(x[:, LAST_STEP].numpy() for x in batch[:3]), 0)
        own = copy.copy(self._tape)  # calls of its own, on the buffers that all of them share
        own.record(write)
        return _Recording([x.numpy() for x in (*batch, *last)], answer.numpy()[:, 0], own.replay)

    def _from_graph(self, role: str, batch: Batch) -> np.ndarray:
        """One graph serves fewer episodes too: the rows left over are computed and ignored."""
        count = len(batch.lengths)
        if role not in self._graphs or len(self._graphs[role].answer) < count:
            self._graphs[role] = self._capture(role, self._moved(batch))
        fixed, answer, replay = self._graphs[role]
        for name in ("returns_to_go", "observations", "actions", "first_steps"):
            getattr(fixed, name)[:count].copy_(getattr(batch, name))
        replay()
        return answer[:count, 0].cpu().numpy()

    def _capture(self, role: str, batch: Batch) -> _Graph:
        def write() -> None:
            answer.copy_(self.answer(role, batch, LAST_STEP))

        answer = _room_for_answer(role, batch)
        with self.runtime.active():
            return _Graph(batch, answer, graph.capture(write, self.runtime.device))


def unpadded_batch(recent: tuple[np.ndarray, ...], first_steps: int | np.ndarray) -> Batch:
    """From whole windows' `columns`, in memory of its own."""
    count, steps = shape = recent[0].shape
    counts = (np.full(count, x, np.int32) for x in (first_steps, steps))
    fields = *(field.copy() for field in recent), np.zeros(shape, np.float32), *counts
    return Batch(*map(torch.from_numpy, fields))


def _room_for_answer(role: str, batch: Batch) -> Tensor:
    return (batch.actions if role == "policy" else batch.rewards)[:, LAST_STEP].clone()


def _write(out: Tensor, function: Callable[..., Tensor], hidden: Tensor, head: Head) -> None:
    out.copy_(function(hidden, head))
