"""Every op in plain PyTorch, differentiated by autograd: the twin that fast ops must match."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cdt_fast.ops.interface import (
    ADAM_EPSILON,
    BETA1,
    BETA2,
    CLIP_EPSILON,
    NORM_EPSILON,
    AdamState,
    Attention,
    Batch,
    Dropout,
    Embedding,
    Mlp,
    Read,
    Schedule,
    Trunk,
    TrunkSize,
    Weight,
    tokens_per_step,
)
from cdt_fast.ops.parts import perceptron_by_parts, trunk_by_parts
from cdt_fast.ops.stream import keep_mask


def _drop(x: Tensor, dropout: Dropout) -> Tensor:
    return x * keep_mask(dropout, x.shape).to(x.dtype).mul_(dropout.gain) if dropout.rate else x


def _norm(x: Tensor, norm: Weight) -> Tensor:
    gain, shift = norm.value
    return functional.layer_norm(x, gain.shape, gain, shift, NORM_EPSILON)


def rates_now(schedule: Schedule) -> Tensor:
    """[3]: this step's row of the table."""
    return schedule.table[schedule.clock[1:].clamp(max=len(schedule.table) - 1)][0]


def adam_direction(grad: Tensor, moments: Sequence[Tensor], rates: Tensor) -> Tensor:
    mean, variance = moments
    mean.lerp_(grad, 1 - BETA1)
    variance.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
    return (mean * rates[1]).div_(variance.sqrt().mul_(rates[2]).add_(ADAM_EPSILON))


class ReferenceOps:
    shards = 0
    trunk, perceptron = trunk_by_parts, perceptron_by_parts

    def splits(self, size: TrunkSize) -> int:
        return 0

    def runs_whole(self, size: TrunkSize) -> bool:
        return False

    def prepared(self, weights: Trunk, heads: int) -> Trunk:
        return weights

    def embed(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor]:
        kinds = tokens_per_step(batch, weights)
        inputs = [batch.returns_to_go[..., None], batch.observations, torch.stack(actions)][-kinds:]
        *matrices, biases = weights.inputs.value.split([x.shape[-1] for x in inputs] + [kinds])
        steps = torch.arange(batch.actions.shape[1], device=batch.actions.device)
        rows = (batch.first_steps[:, None] + steps).clamp(max=len(weights.time.value) - 1)
        time = functional.embedding(rows, weights.time.value)
        by_kind = [x @ w + b + time for x, w, b in zip(inputs, matrices, biases, strict=True)]
        tokens = torch.stack(torch.broadcast_tensors(*by_kind), dim=-2)  # [copies, B, K, kinds, W]
        stream = _drop(_norm(tokens.flatten(2, 3).flatten(0, 1), weights.norm), dropout)
        return stream, _norm(stream, norm)

    def attention(
        self, x: Tensor, weights: Attention, heads: int, read: Read, dropout: Dropout
    ) -> Tensor:
        tokens, width = x.shape[-2:]
        to_q, to_kv = weights.qkv.value.split([width, 2 * width])
        q_bias, v_bias = weights.bias.value
        q = functional.linear(read.of(x), to_q) + q_bias
        k, v = functional.linear(x, to_kv).split([width, width], dim=-1)
        q, k, v = (y.unflatten(-1, (heads, -1)).transpose(-3, -2) for y in (q, k, v + v_bias))
        position = torch.arange(tokens, device=x.device)
        future = position > read.of(position[:, None])
        scores = (q @ k.mT * (width // heads) ** -0.5).masked_fill(future, -torch.inf)
        mixed = _drop(scores.softmax(-1), dropout) @ v
        return functional.linear(mixed.transpose(-3, -2).flatten(-2), weights.out.value)

    def mlp(self, x: Tensor, weights: Mlp) -> Tensor:
        hidden = self.relu(functional.linear(x, weights.up.value).add_(weights.bias.value))
        return functional.linear(hidden, weights.down.value)

    def relu(self, x: Tensor) -> Tensor:
        return x.relu_()

    def add_norm(
        self,
        stream: Tensor,
        branch: Tensor,
        bias: Weight,
        norm: Weight,
        read: Read,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor]:
        stream = read.of(stream) + _drop(branch + bias.value, dropout)
        return stream, _norm(stream, norm)

    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        rates = rates_now(schedule)
        rate = rates[0] * state.learning_rate
        norm = state.grads.square().sum().sqrt()
        state.grads.mul_((state.clip / (norm + CLIP_EPSILON)).clamp(max=1))
        direction = adam_direction(state.grads, (state.mean, state.variance), rates)
        state.values.mul_(1 - rate * state.weight_decay).sub_(direction.mul_(rate))
