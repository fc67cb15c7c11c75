"""A fitted critic, and the way in which it moves a policy. docs/value.md gives the reasons."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cdt_fast.method.cdt_v import perceptron
from cdt_fast.method.networks import Architecture
from cdt_fast.ops.autograd import backward
from cdt_fast.ops.interface import Batch, Ops, Weight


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
        count = proposed.shape[-1] - self._options
        weighted = batch.actions[..., count:] * self.weight(batch.observations, batch.actions)
        if not count:
            return weighted
        own = torch.cat([proposed[..., :count].detach(), batch.actions[..., count:]], -1)
        moved = batch.actions + self.shift(batch.observations, own)
        return torch.cat([moved[..., :count], weighted], -1)

    @torch.no_grad()
    def weight(self, observations: Tensor, actions: Tensor) -> Tensor:
        """exp(sharpness × A), within `most_weight` and its inverse: [B, K, 1]."""
        network, most = self.network("advantage"), self.tensors["most_weight"]
        weight, bias, _ = network.head
        hidden = network(torch.cat([observations, actions], -1))
        advantage = torch.nn.functional.linear(hidden, weight.value, bias.value)
        return (advantage * self.tensors["sharpness"]).exp().clamp(1 / most, most)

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
