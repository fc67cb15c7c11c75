"""A fitted critic, and the way in which it moves a policy. docs/value.md gives the reasons."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cdt_fast.method.cdt_v import perceptron
from cdt_fast.method.networks import Architecture
from cdt_fast.ops.autograd import backward
from cdt_fast.ops.interface import Ops, Weight


def blank_critic(size: Architecture) -> dict[str, Tensor]:
    """All of a critic's tensors. Until they are fitted, it moves no action."""
    generator, seen = torch.Generator(), size.observation_dim
    tensors = {
        f"{role}.{name}": weight
        for role, inputs in (("value", seen), ("advantage", seen + size.action_dim))
        for name, weight in perceptron.initial_weights(inputs, 1, generator).items()
    }
    others = {"noise": (size.action_dim,), "gain": (), "bound": ()}
    tensors |= {name: torch.zeros(x, dtype=torch.float32) for name, x in others.items()}
    return {f"critic.{name}": x for name, x in tensors.items()}


class Critic:
    """V(s), and the advantage A(s, a) of an action over those logged, each in a unit of its own."""

    def __init__(self, tensors: Mapping[str, Tensor], ops: Ops) -> None:
        self.tensors = {name.removeprefix("critic."): x for name, x in tensors.items()}
        self._ops = ops

    def network(self, role: str) -> perceptron.Perceptron:
        parts = ((*name.partition("."), x) for name, x in self.tensors.items())
        own = {name: Weight(x) for owner, _, name, x in parts if owner == role}
        return perceptron.Perceptron(own, self._ops)

    def slope(self, observations: Tensor, actions: Tensor) -> Tensor:
        """∂A/∂a, with each action measured in its logged noise: [B, K, A]."""
        advantage = self.network("advantage")
        inputs = torch.cat([observations, actions.detach()], -1).requires_grad_()
        hidden = advantage(inputs)
        grad_output = advantage.head.weight.value.expand_as(hidden)
        (slope,) = backward([hidden], [grad_output], [inputs])
        return slope[..., observations.shape[-1] :] * self.tensors["noise"]

    def shift(self, observations: Tensor, actions: Tensor) -> Tensor:
        """A step uphill from these actions, of at most `bound` times the noise: [B, K, A]."""
        step = self.slope(observations, actions) * self.tensors["gain"]
        length = torch.linalg.vector_norm(step, dim=-1, keepdim=True).clamp(min=1e-20)
        return step * (self.tensors["bound"] / length).clamp(max=1) * self.tensors["noise"]
