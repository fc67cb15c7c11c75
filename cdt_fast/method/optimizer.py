"""Clip and AdamW on flat buffers, and the schedule of rates."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cdt_fast.config import Settings
from cdt_fast.ops.autograd import backward
from cdt_fast.ops.interface import BETA1, BETA2, AdamState, Ops, Schedule, Weight

ALIGNMENT = 16  # floats: each weight starts on a cache line, which also allows wide GPU loads
SETTLED = 20_000  # steps after which Adam's bias corrections are 1 in float32


def make_schedule(settings: Settings, device: torch.device) -> Schedule:
    step = torch.arange(max(settings.steps, SETTLED), dtype=torch.float64)
    factor = torch.zeros_like(step)
    # A restart leaves the steps before it alone, so an extended run can be made again in one go.
    for start, end in itertools.pairwise([0, *settings.restarts, settings.steps]):
        warmup = min(settings.warmup_steps, (end - start) // 10) if start else settings.warmup_steps
        since = step[start:] - start
        factor[start:] = ((since + 1) / max(warmup, 1)).clamp(max=1)
        if settings.decay == "cosine":
            progress = (since - warmup) / max(end - start - warmup, 1)
            factor[start:] *= (1 + torch.cos(math.pi * progress.clamp(0, 1))) / 2
    columns = [factor, 1 / (1 - BETA1 ** (step + 1)), (1 - BETA2 ** (step + 1)).rsqrt()]
    table = torch.stack([column.float() for column in columns], dim=1)
    return Schedule(torch.tensor([settings.seed, 0], device=device), table.to(device))


class FlatAdamW:
    """Owns a network's weights, as views of one buffer, so that an update is one pass."""

    def __init__(
        self,
        initial: Mapping[str, Tensor],
        sharded: set[str],
        split_count: int,
        settings: Settings,
        schedule: Schedule,
        ops: Ops,
    ) -> None:
        """Gradients of the `sharded` come in shards, and the others in splits: see `Weight`."""
        self.ops, self.schedule = ops, schedule
        self._places: dict[str, tuple[slice, torch.Size]] = {}
        self._written: set[int] = set()
        size = vector_size = 0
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
            buffer = grads[place].view(shape)
            if name in sharded and ops.shards:
                buffer = shards[:, place].unflatten(1, shape)
            elif split_count:
                start = place.start - vector_size
                buffer = splits.narrow(1, start, buffer.numel()).unflatten(1, shape)
            value = nn.Parameter(values[place].view(shape).copy_(initial[name]))
            self.weights[name] = Weight(value, buffer, self._written)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """One of the flat buffers, as a view for each weight."""
        return {name: flat[place].view(shape) for name, (place, shape) in self._places.items()}

    def frozen(self) -> dict[str, Weight]:
        """The same, live weights, for a pass that gives them no gradient."""
        return {name: Weight(value) for name, value in self.named(self.state.values).items()}

    @staticmethod
    def descend(
        optimizers: Sequence["FlatAdamW"], outputs: list[Tensor], grad_outputs: list[Tensor]
    ) -> None:
        """One step of each, from these gradients of these outputs."""
        weights = [weight for optimizer in optimizers for weight in optimizer.weights.values()]
        for optimizer in optimizers:
            optimizer._written.clear()
        plain = backward(outputs, grad_outputs, [x.value for x in weights])
        for weight, grad in zip(weights, plain, strict=True):
            _complete(weight, grad)
        for optimizer in optimizers:
            optimizer.ops.adamw(optimizer.state, optimizer.schedule)
            # A kernel's write is unseen. With this, autograd refuses a pass of the old weights.
            torch.autograd.graph.increment_version(optimizer.state.values)


def _complete(weight: Weight, grad: Tensor | None) -> None:
    """Makes the buffer the whole gradient: what fused ops wrote, and `grad` from all other ops."""
    buffer, is_written = weight.live_grad, weight.is_written
    first = buffer[0] if buffer.dim() > weight.value.dim() else buffer
    if not is_written and (grad is None or first is not buffer):
        buffer.zero_()
    if grad is not None:
        first.add_(grad) if is_written else first.copy_(grad)
