"""The networks' part of acting: scaled windows in, the last step's action and reward out."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from cdt_fast.config import check_indexable
from cdt_fast.engine import graph, host
from cdt_fast.engine.runtime import Runtime
from cdt_fast.method.networks import Architecture, Role, Transformer, weight_shapes
from cdt_fast.ops.cpu import tape
from cdt_fast.ops.interface import Batch, Weight

Answer = tuple[np.ndarray, np.ndarray]  # actions [N, A], rewards [N]


class Actor:
    """For one caller at a time: recorded calls hold the addresses of its buffers."""

    def __init__(self, size: Architecture, weights: Mapping[str, Tensor], runtime: Runtime) -> None:
        def network(role: Role) -> Transformer:
            names = weight_shapes(size, role)
            own = {name: Weight(weights[f"{role}.{name}"].to(runtime.device)) for name in names}
            return Transformer(size, role, own, runtime.ops)

        self.size, self.runtime = size, runtime
        self.policy = network("policy")
        self.reward = network("reward") if "reward.head.bias" in weights else None
        self._graph: tuple[Batch, Callable[[], None]] | None = None
        self._tape = tape.Tape()
        self._tape_inputs: list[np.ndarray] = []

    @torch.no_grad()
    def device_act(self, batch: Batch) -> None:
        """Fill in the last step's action and, if there is a reward model, its reward."""
        shape = self.size.features, self.size.width, self.size.heads, self.size.context
        check_indexable(3 * batch.rewards.numel(), *shape, "Give a policy fewer episodes at once.")
        for network, out in (
            (self.policy, batch.actions[:, -1]),
            (self.reward, batch.rewards[:, -1:]),
        ):
            if network is not None:
                hidden = network(batch, (batch.actions,), last_step_only=True)[:, 0]
                weight, bias = (part.value for part in network.head)
                tape.run(_head, hidden, weight.T, bias, out, network is self.policy)

    @torch.no_grad()
    def predict(self, batch: Batch) -> Answer:
        """For every step of logged windows: [B, K, A] and [B, K]. With no reward model, zeros."""
        with self.runtime.active():
            batch = Batch(*(field.to(self.runtime.device) for field in batch))
            actions, rewards = torch.zeros_like(batch.actions), torch.zeros_like(batch.rewards)
            for network, out in ((self.policy, actions), (self.reward, rewards)):
                if network is not None:
                    hidden = network(batch, (batch.actions,)).flatten(0, 1)
                    weight, bias = (part.value for part in network.head)
                    _head(hidden, weight.T, bias, out.view(len(hidden), -1), out is actions)
        return actions.cpu().numpy(), rewards.cpu().numpy()

    @torch.no_grad()
    def reward_features(self, batch: Batch) -> Tensor:
        """What the reward model's head reads, for every step of logged windows: [B, K, W]."""
        assert self.reward is not None
        with self.runtime.active():
            batch = Batch(*(field.to(self.runtime.device) for field in batch))
            return self.reward(batch, (batch.actions,)).cpu()

    def __call__(self, windows: list[np.ndarray]) -> Answer:
        """`windows` has the fields of a `Batch` with no padding."""
        if host.has_foreign_modes():
            with host.own_modes():
                return self(windows)
        if self.runtime.taped:
            return self._from_tape(windows)
        batch = Batch(*map(torch.from_numpy, windows))
        count, steps = batch.rewards.shape
        if self.runtime.graphed and steps == self.size.context:
            batch = self._from_graph(batch)
        else:  # with Triton on a GPU, only while the window fills and its shape still changes
            with self.runtime.active():
                batch = Batch(*(field.to(self.runtime.device) for field in batch))
                self.device_act(batch)
        return batch.actions[:count, -1].cpu().numpy(), batch.rewards[:count, -1].cpu().numpy()

    def _from_tape(self, windows: list[np.ndarray]) -> Answer:
        """Recording costs no more than running, so each new shape gets a recording of its own."""
        fixed = self._tape_inputs
        if fixed and fixed[0].shape == windows[0].shape:
            for target, field in zip(fixed, windows, strict=True):
                target[...] = field
            self._tape.replay()
        else:
            self._tape_inputs = []  # an interrupted recording must not be replayed
            fixed = [field.copy() for field in windows]
            self._tape.record(lambda: self.device_act(Batch(*map(torch.from_numpy, fixed))))
            self._tape_inputs = fixed
        _, _, actions, rewards, _, _ = fixed
        return actions[:, -1].copy(), rewards[:, -1].copy()

    def _from_graph(self, batch: Batch) -> Batch:
        """One graph serves fewer episodes too: the rows left over are computed and ignored."""
        count = len(batch.lengths)
        if self._graph is None or len(self._graph[0].lengths) < count:
            own = Batch(*(field.to(self.runtime.device, copy=True) for field in batch))
            with self.runtime.active():
                self._graph = own, graph.capture(lambda: self.device_act(own), self.runtime.device)
        fixed, replay = self._graph
        for target, field in zip(fixed, batch, strict=True):
            target[:count].copy_(field)
        replay()
        return fixed


def _head(hidden: Tensor, matrix: Tensor, bias: Tensor, out: Tensor, squash: bool) -> None:
    result = torch.addmm(bias, hidden, matrix)
    out.copy_(result.tanh_() if squash else result)
