"""Clip and AdamW on flat buffers, and the schedule of rates."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.method.networks import in_shards
from cdt_fast.ops.interface import BETA1, BETA2, AdamState, Ops, Schedule, Weight

ALIGNMENT = 16  # floats: each weight starts on a cache line, which also allows wide GPU loads
SETTLED = 20_000  # steps after which Adam's bias corrections are 1 in float32


def make_schedule(settings: Settings, device: torch.device) -> Schedule:
    step = torch.arange(max(settings.steps, SETTLED), dtype=torch.float64)
    factor = ((step + 1) / max(settings.warmup_steps, 1)).clamp(max=1)
    if settings.decay == "cosine":
        progress = (step - settings.warmup_steps) / max(settings.steps - settings.warmup_steps, 1)
        factor *= (1 + torch.cos(math.pi * progress.clamp(0, 1))) / 2
    columns = [factor, 1 / (1 - BETA1 ** (step + 1)), (1 - BETA2 ** (step + 1)).rsqrt()]
    table = torch.stack([column.float() for column in columns], dim=1)
    return Schedule(torch.tensor([settings.seed, 0], device=device), table.to(device))


class FlatAdamW:
    """Owns a network's weights, as views of one buffer, so that an update is one pass."""

    def __init__(
        self,
        initial: Mapping[str, Tensor],
        settings: Settings,
        schedule: Schedule,
        ops: Ops,
        split_count: int,
    ) -> None:
        self.ops, self.schedule = ops, schedule
        self._places: dict[str, tuple[slice, torch.Size]] = {}
        size = vector_size = 0
        sharded = {name for name in initial if in_shards(name, split_count > 0)}
        for name in sorted(initial, key=lambda name: name not in sharded):
            count = initial[name].numel()
            self._places[name] = slice(size, size + count), initial[name].shape
            size += math.ceil(count / ALIGNMENT) * ALIGNMENT
            vector_size = size if name in sharded else vector_size

        zeros = schedule.table.new_zeros  # float32 on the device, whatever the default type is
        values, grads, mean, variance = (zeros(size) for _ in range(4))
        shards, splits = zeros(ops.shards, vector_size), zeros(split_count, size - vector_size)
        rates = settings.learning_rate, settings.weight_decay, settings.gradient_clip
        self.state = AdamState(values, grads, shards, splits, mean, variance, *rates)

        self.weights: dict[str, Weight] = {}
        for name, (place, shape) in self._places.items():
            value = values[place].view(shape).copy_(initial[name]).detach().requires_grad_()
            value.grad = grads[place].view(shape)
            sink = value.grad
            if name in sharded:
                sink = shards[:, place].unflatten(1, shape)
            elif split_count:
                sink = splits.narrow(1, place.start - vector_size, value.numel()).unflatten(
                    1, shape
                )
            self.weights[name] = Weight(value, sink)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """One of the flat buffers, as a view for each weight."""
        return {name: flat[place].view(shape) for name, (place, shape) in self._places.items()}

    def frozen(self) -> dict[str, Weight]:
        """The same, live weights, for a pass that gives them no gradient."""
        return {name: Weight(value) for name, value in self.named(self.state.values).items()}

    def descend(self, *terms: tuple[Tensor, Tensor]) -> None:
        """One step down the sum of coefficient × loss; each loss comes as its shares."""
        # Coefficients enter as the shares' gradients, so forming the sum launches nothing.
        losses = [shares for _, shares in terms]
        torch.autograd.backward(losses, [factor.expand_as(shares) for factor, shares in terms])
        self.ops.adamw(self.state, self.schedule)
