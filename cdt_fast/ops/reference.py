"""Every op in plain PyTorch, differentiated by autograd: the twin that fast ops must match."""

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
    Dual,
    Embedding,
    Head,
    Mlp,
    Read,
    Schedule,
    TrunkSize,
    Weight,
    tokens_per_step,
)
from cdt_fast.ops.parts import trunk_by_parts
from cdt_fast.ops.stream import keep_mask


def _drop(x: Tensor, dropout: Dropout) -> Tensor:
    return x * keep_mask(dropout, x.shape).to(x.dtype).mul_(dropout.gain) if dropout.rate else x


def _norm(x: Tensor, norm: Weight) -> Tensor:
    gain, shift = norm.value
    return functional.layer_norm(x, gain.shape, gain, shift, NORM_EPSILON)


def _shares(per_step: Tensor, batch: Batch) -> Tensor:
    """[..., B, K] -> [..., B]."""
    real = torch.arange(per_step.shape[-1], device=per_step.device) < batch.lengths[:, None]
    return torch.where(real, per_step, 0).sum(-1) / batch.lengths.sum()


def _rewards(x: Tensor, head: Head) -> Tensor:
    # Not a matrix product, which TF32 would round enough to flip the hinge.
    return (x * head.weight.value).sum(-1) + head.bias.value


def _rates(schedule: Schedule) -> Tensor:
    """[3]: this step's row of the table."""
    return schedule.table[schedule.clock[1:].clamp(max=len(schedule.table) - 1)][0]


def _adam_direction(grad: Tensor, mean: Tensor, variance: Tensor, rates: Tensor) -> Tensor:
    mean.lerp_(grad, 1 - BETA1)
    variance.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
    return (mean * rates[1]).div_(variance.sqrt().mul_(rates[2]).add_(ADAM_EPSILON))


class ReferenceOps:
    shards = 0
    trunk = trunk_by_parts

    def splits(self, size: TrunkSize) -> int:
        return 0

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
        _, tokens, width = x.shape
        to_q, to_kv = weights.qkv.value.split([width, 2 * width])
        q_bias, v_bias = weights.bias.value
        q = functional.linear(x[:, read.first :: read.stride], to_q) + q_bias
        k, v = functional.linear(x, to_kv).chunk(2, dim=-1)
        q, k, v = (y.unflatten(-1, (heads, -1)).transpose(1, 2) for y in (q, k, v + v_bias))
        position = torch.arange(tokens, device=x.device)
        future = position > position[read.first :: read.stride, None]
        scores = (q @ k.mT * (width // heads) ** -0.5).masked_fill(future, -torch.inf)
        mixed = _drop(scores.softmax(-1), dropout) @ v
        return functional.linear(mixed.transpose(1, 2).flatten(2), weights.out.value)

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
        stream = stream[:, read.first :: read.stride] + _drop(branch + bias.value, dropout)
        return stream, _norm(stream, norm)

    def action_head(self, x: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Tensor]:
        actions = functional.linear(x, head.weight.value, head.bias.value).tanh()
        return actions, _shares((actions - batch.actions).square().sum(-1), batch)

    def reward_loss(self, x: Tensor, head: Head, batch: Batch) -> Tensor:
        logged, *generated = _rewards(x, head).split(len(batch.rewards))
        hinge = (generated[0] - logged).relu() if generated else torch.zeros_like(logged)
        return _shares(torch.stack([(logged - batch.rewards).square(), hinge]), batch)

    def mean_reward(self, x: Tensor, head: Head, batch: Batch) -> Tensor:
        return _shares(_rewards(x, head), batch)

    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        rates = _rates(schedule)
        rate = rates[0] * state.learning_rate
        norm = state.grads.square().sum().sqrt()
        state.grads.mul_((state.clip / (norm + CLIP_EPSILON)).clamp(max=1))
        direction = _adam_direction(state.grads, state.mean, state.variance, rates)
        state.values.mul_(1 - rate * state.weight_decay).sub_(direction.mul_(rate))
        state.grads.zero_()  # in place: autograd adds into views of this buffer

    def finish_step(
        self,
        error: Tensor,
        reward_terms: Tensor | None,
        dual: Dual | None,
        totals: Tensor,
        schedule: Schedule,
    ) -> None:
        error = error.sum()
        if dual is not None:
            alpha, log_alpha, mean, variance = dual.state
            direction = _adam_direction(dual.threshold - error, mean, variance, _rates(schedule))
            log_alpha.sub_(dual.learning_rate * direction).clamp_(dual.log_min, dual.log_max)
            alpha.copy_(log_alpha.exp())
        if reward_terms is not None:
            totals[:2].add_(reward_terms.sum(-1))
        totals[2].add_(error)
        totals[3].add_(1)
        schedule.clock[1].add_(1)
