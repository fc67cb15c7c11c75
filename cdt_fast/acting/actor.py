"""The networks' part of acting: scaled windows in, actions and rewards out."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from cdt_fast.acting.step import columns
from cdt_fast.config import check_indexable
from cdt_fast.engine import graph, host
from cdt_fast.engine.runtime import Runtime
from cdt_fast.method.declaration import Network
from cdt_fast.method.losses import estimated_rewards, proposed_actions
from cdt_fast.method.networks import EVERY_STEP, LAST_STEP, Architecture, Transformer, weight_shapes
from cdt_fast.ops.cpu import tape
from cdt_fast.ops.interface import Batch, Head, Weight

Answer = tuple[np.ndarray, np.ndarray]  # actions and rewards; with no reward model, those are zeros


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
            return Transformer(size, networks[role], own, runtime.ops)

        self.size, self.runtime = size, runtime
        self.policy = transformer("policy")
        self.reward = transformer("reward") if "reward" in networks else None
        self._graph: tuple[Batch, Callable[[], None]] | None = None
        self._tape = tape.Tape()
        self._tape_inputs: list[np.ndarray] = []

    @torch.no_grad()
    def answer(self, batch: Batch, steps: slice | Tensor, out: Batch | None = None) -> None:
        """Writes those steps' actions, then their rewards, into `out`.

        By default that is the batch itself, so that the reward model sees the policy's action.
        """
        shape = self.size.features, self.size.width, self.size.heads, self.size.context
        check_indexable(3 * batch.rewards.numel(), *shape, "Give a policy fewer episodes at once.")
        out = out or batch
        for network, head, field in (
            (self.policy, proposed_actions, out.actions),
            (self.reward, estimated_rewards, out.rewards),
        ):
            if network is not None:
                hidden = network.hidden(batch, (batch.actions,), steps)
                tape.run(_write, field, steps, head, hidden, network.head)

    def predict(self, batch: Batch) -> Answer:
        """For every step of logged windows, given the logged history: [B, K, A] and [B, K]."""
        with self.runtime.active():
            batch = self._moved(batch)
            out = Batch(*map(torch.zeros_like, batch))
            self.answer(batch, EVERY_STEP, out)
        return out.actions.cpu().numpy(), out.rewards.cpu().numpy()

    @torch.no_grad()
    def reward_features(self, batch: Batch) -> Tensor:
        """What the reward model's head reads, for every step of logged windows: [B, K, W]."""
        assert self.reward is not None
        with self.runtime.active():
            return self.reward(self._moved(batch)).cpu()

    def __call__(self, window: np.ndarray, steps: int, first_step: int) -> Answer:
        """As `step.Networks`. The next call may overwrite the answer."""
        if host.has_foreign_modes():
            with host.own_modes():
                return self(window, steps, first_step)
        recent = columns(window[:, -steps:], self.size.action_dim)
        first_step = min(first_step, self.size.time_steps)
        if self.runtime.taped:
            return self._from_tape(recent, first_step)
        batch = Batch(*map(torch.from_numpy, _fields(recent, first_step)))
        if self.runtime.graphed and steps == self.size.context:
            batch = self._from_graph(batch)
        else:  # with Triton on a GPU, only while the window fills and its shape still changes
            with self.runtime.active():
                self.answer(batch := self._moved(batch), LAST_STEP)
        count = len(window)
        return batch.actions[:count, -1].cpu().numpy(), batch.rewards[:count, -1].cpu().numpy()

    def _moved(self, batch: Batch) -> Batch:
        return Batch(*(field.to(self.runtime.device) for field in batch))

    def _from_tape(self, recent: tuple[np.ndarray, ...], first_step: int) -> Answer:
        """Recording costs no more than running, so each new shape gets a recording of its own."""
        fixed = self._tape_inputs
        if fixed and fixed[0].shape == recent[0].shape:
            fixed[0][...], fixed[1][...], fixed[2][...] = recent
            fixed[4].fill(first_step)
            self._tape.replay()
        else:
            self._tape_inputs = []  # an interrupted recording must not be replayed
            fixed = _fields(recent, first_step)
            self._tape.record(lambda: self.answer(Batch(*map(torch.from_numpy, fixed)), LAST_STEP))
            self._tape_inputs = fixed
        return fixed[2][:, -1], fixed[3][:, -1]

    def _from_graph(self, batch: Batch) -> Batch:
        """One graph serves fewer episodes too: the rows left over are computed and ignored."""
        count, device = len(batch.lengths), self.runtime.device
        if self._graph is None or len(self._graph[0].lengths) < count:
            own = self._moved(batch)
            with self.runtime.active():
                self._graph = own, graph.capture(lambda: self.answer(own, LAST_STEP), device)
        fixed, replay = self._graph
        for target, field in zip(fixed, batch, strict=True):
            target[:count].copy_(field)
        replay()
        return fixed


def _fields(recent: tuple[np.ndarray, ...], first_step: int) -> list[np.ndarray]:
    """Those of a `Batch` with no padding, in memory of their own."""
    count, steps = shape = recent[0].shape
    counts = (np.full(count, x, np.int32) for x in (first_step, steps))
    return [*(field.copy() for field in recent), np.zeros(shape, np.float32), *counts]


def _write(
    out: Tensor, steps: slice | Tensor, function: Callable[..., Tensor], hidden: Tensor, head: Head
) -> None:
    out[:, steps] = function(hidden, head)
