"""A fitted critic, and the way in which it moves a policy. docs/value.md gives the reasons."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from cdt_fast.method.cdt_v import perceptron
from cdt_fast.method.networks import Architecture
from cdt_fast.ops.autograd import backward
from cdt_fast.ops.interface import Batch, Ops, Weight

Lazy = Callable[[], Tensor]  # computed only if it is wanted


def blank_critic(size: Architecture) -> dict[str, Tensor]:
    """All of a critic's tensors. Until they are fitted, it moves no action."""
    generator, seen = torch.Generator(), size.observation_dim
    tensors = {
        f"{role}.{name}": weight
        for role, inputs in (("value", seen), ("advantage", seen + size.action_dim))
        for name, weight in perceptron.initial_weights(inputs, 1, generator).items()
    }
    others = {"noise": (size.action_dim,), "gain": (), "bound": ()}
    others |= {"sharpness": (), "most_weight": ()} if size.choices else {}
    tensors |= {name: torch.zeros(x, dtype=torch.float32) for name, x in others.items()}
    return {f"critic.{name}": x for name, x in tensors.items()}


class Critic:
    """V(s), and the advantage A(s, a) of an action over those logged, each in a unit of its own."""

    def __init__(
        self, tensors: Mapping[str, Tensor], ops: Ops, choices: tuple[int, ...] = ()
    ) -> None:
        self.tensors = {name.removeprefix("critic."): x for name, x in tensors.items()}
        self._ops, self._options = ops, sum(choices)

    def network(self, role: str) -> perceptron.Perceptron:
        parts = ((*name.partition("."), x) for name, x in self.tensors.items())
        own = {name: Weight(x) for owner, _, name, x in parts if owner == role}
        return perceptron.Perceptron(own, self._ops)

    def targets(self, batch: Batch, proposed: Tensor) -> Tensor:
        """The logged actions, with amounts moved uphill and one-hots weighted: [B, K, A]."""
        if not self._options:
            return batch.actions + self.shift(batch.observations, proposed)
        count, most = proposed.shape[-1] - self._options, self.tensors["most_weight"]
        advantage, slope = self.judge(batch.observations, self.with_logged(proposed, batch.actions))
        weight = (advantage() * self.tensors["sharpness"]).exp().clamp(1 / most, most)
        one_hots = batch.actions[..., count:] * weight
        if not count:
            return one_hots
        return torch.cat([(batch.actions + self._bounded(slope()))[..., :count], one_hots], -1)

    def shift(self, observations: Tensor, actions: Tensor) -> Tensor:
        """A step uphill from these actions, of at most `bound` times the noise: [B, K, A]."""
        return self._bounded(self.judge(observations, actions)[1]())

    def with_logged(self, proposed: Tensor, logged: Tensor) -> Tensor:
        """The proposed amounts, beside the logged choices."""
        count = proposed.shape[-1] - self._options
        return torch.cat([proposed[..., :count], logged[..., count:]], -1) if count else logged

    def judge(self, observations: Tensor, actions: Tensor) -> tuple[Lazy, Lazy]:
        """From one pass: A, [B, K, 1], and ∂A/∂a with each action in its noise, [B, K, A]."""
        network = self.network("advantage")
        weight, bias, _ = network.head
        inputs = torch.cat([observations, actions.detach()], -1).requires_grad_()
        hidden = network(inputs)

        def slope() -> Tensor:
            (gradient,) = backward([hidden], [weight.value.expand_as(hidden)], [inputs])
            return gradient[..., observations.shape[-1] :] * self.tensors["noise"]

        return lambda: functional.linear(hidden.detach(), weight.value, bias.value), slope

    def _bounded(self, slope: Tensor) -> Tensor:
        step = slope * self.tensors["gain"]
        length = torch.linalg.vector_norm(step, dim=-1, keepdim=True).clamp(min=1e-20)
        return step * (self.tensors["bound"] / length).clamp(max=1) * self.tensors["noise"]
