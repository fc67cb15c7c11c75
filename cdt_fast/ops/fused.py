"""Differentiable ops made of a back end's kernels and library matrix products.

Weights' gradients go straight to their grads in the optimiser's flat buffers, so nothing is zeroed,
accumulated or copied for a weight used once.
The losses are twins of the functions of the same names in `method/losses.py`.
"""

from typing import Any

import torch
from torch import Tensor

from cdt_fast.errors import InputError
from cdt_fast.ops.attach import attach
from cdt_fast.ops.interface import (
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
    Trunk,
    TrunkSize,
    Weight,
    tokens_per_step,
)
from cdt_fast.ops.kernels import Attended, Embedded, Kernels
from cdt_fast.ops.parts import perceptron_by_parts, trunk_by_parts


def _head_inputs(x: Tensor, head: Head, batch: Batch, outputs: int, copies: int = 1) -> Any:
    """As kernels can take them. A variant may have made these by itself."""
    (windows, steps), width = batch.rewards.shape, head.weight.value.shape[1]
    shapes = [(n * windows, steps, width) for n in range(1, copies + 1)]
    logged = batch.actions, batch.rewards
    types = [y.dtype for y in (x, *logged, batch.lengths)] == [torch.float32] * 3 + [torch.int32]
    sizes = len(head.weight.value), batch.actions.shape[:2], batch.lengths.shape
    if x.shape not in shapes or not types or sizes != (outputs, (windows, steps), (windows,)):
        raise InputError(
            f"this loss takes a head of {outputs} output(s), its network's float32 result of shape "
            f"{' or '.join(map(str, shapes))}, and that pass's batch; it got {tuple(x.shape)}."
        )
    return x.contiguous(), Batch(*(field.contiguous() for field in batch))


def _flat(x: Tensor) -> Tensor:
    """[..., W] -> [rows, W], outside autograd."""
    return x.detach().view(-1, x.shape[-1])


def action_rows(batch: Batch, weights: Embedding) -> Tensor:
    """[A, W]: the part of the embedding that reads the actions."""
    kinds = tokens_per_step(batch, weights)
    return weights.inputs.value.detach()[-kinds - batch.actions.shape[2] : -kinds]


class FusedOps:
    trunk, perceptron = trunk_by_parts, perceptron_by_parts
    relu_outputs: list[Tensor] | None = None  # a parity check sets this, to see which units were on

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.shards = kernels.shards
        self._zero = kernels.empty(1).zero_()

    def splits(self, size: TrunkSize) -> int:
        return 0

    def runs_whole(self, size: TrunkSize) -> bool:
        return False

    def prepared(self, weights: Trunk, heads: int) -> Trunk:
        return weights

    def _embedded(self, batch: Batch, copies: int, weights: Embedding) -> Embedded:
        k, (windows, steps) = self.kernels, batch.rewards.shape
        features, width = weights.inputs.value.shape
        shape = (windows * copies, steps * tokens_per_step(batch, weights), width)
        return Embedded(k.empty(shape[0] * shape[1], features), k.empty(*shape), k.empty(*shape))

    def _linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self.kernels.matmul(x, weight.value.detach().T)

    def _linear_backward(
        self, x: Tensor, weight: Weight, d_y: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        k = self.kernels
        if weight.grad is not None:
            k.matmul(d_y.T, x, weight.grad)
        return k.matmul(d_y, weight.value, add_to, add=add_to is not None)

    def embed(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor]:
        k = self.kernels
        kinds = tokens_per_step(batch, weights)
        saved = self._embedded(batch, len(actions), weights)
        shape = saved.stream.shape
        normed = k.empty(*shape)
        k.embed_forward(batch, actions, weights, norm, dropout, saved, normed)
        wants_d_actions = actions[0].requires_grad

        def backward(d_stream: Tensor, d_normed: Tensor) -> tuple[Tensor | None]:
            d_raw = k.empty(*shape)
            k.embed_backward(saved, weights.norm, norm, dropout, d_stream, d_normed, d_raw)
            if weights.inputs.grad is not None and weights.time.grad is not None:
                k.matmul(saved.features.T, _flat(d_raw), weights.inputs.grad)
                k.time_backward(batch, d_raw, weights.time.grad)
            if not wants_d_actions:
                return (None,)
            matrix = Weight(action_rows(batch, weights))
            d_actions = self._linear(Read(kinds - 1, kinds).rows(d_raw), matrix)
            return (d_actions.view(batch.actions.shape),)

        stream, normed = attach(backward, (saved.stream, normed), actions[:1], (weights, norm))
        return stream, normed

    def attention(
        self, x: Tensor, weights: Attention, heads: int, read: Read, dropout: Dropout
    ) -> Tensor:
        k = self.kernels
        shape = sequences, tokens, width = x.shape
        queries = tokens // read.stride
        x_rows = _flat(x)
        if read.stride == 1:
            q, kv = self._linear(x_rows, weights.qkv).split([width, 2 * width], dim=1)
        else:
            value, grad, _ = weights.qkv
            to_q, to_kv = (
                Weight(value[rows], None if grad is None else grad[rows])
                for rows in (slice(width), slice(width, None))
            )
            q, kv = self._linear(read.rows(x_rows), to_q), self._linear(x_rows, to_kv)
        softmax = k.empty_softmax(sequences, heads, queries, tokens)
        saved = Attended(q, kv, k.empty(*q.shape), softmax)
        k.attention_forward(saved, weights.bias, read, dropout)
        y = self._linear(saved.mixed, weights.out).view(sequences, queries, width)

        def backward(d_y: Tensor) -> tuple[Tensor]:
            d_mixed = self._linear_backward(saved.mixed, weights.out, _flat(d_y))
            if read.stride == 1:
                d_qkv = k.empty(len(x_rows), 3 * width)
                d_q, d_kv = d_qkv.split([width, 2 * width], dim=1)
            else:
                d_q, d_kv = k.empty(*q.shape), k.empty(*kv.shape)
            k.attention_backward(saved, weights.bias, read, dropout, d_mixed, d_q, d_kv)
            if read.stride == 1:
                d_x = self._linear_backward(x_rows, weights.qkv, d_qkv)
            else:
                d_x = self._linear_backward(x_rows, to_kv, d_kv)
                self._linear_backward(read.rows(x_rows), to_q, d_q, add_to=read.rows(d_x))
            return (d_x.view(shape),)

        return attach(backward, (y,), (x,), weights)[0]

    def mlp(self, x: Tensor, weights: Mlp) -> Tensor:
        x_rows, shape = _flat(x), x.shape
        hidden = self._linear(x_rows, weights.up)
        self.kernels.relu_forward(hidden, weights.bias)
        if self.relu_outputs is not None:
            self.relu_outputs.append(hidden.view(*x.shape[:2], -1))

        def backward(d_y: Tensor) -> tuple[Tensor]:
            d_hidden = self._linear_backward(hidden, weights.down, _flat(d_y))
            self.kernels.relu_backward(hidden, weights.bias, d_hidden)
            return (self._linear_backward(x_rows, weights.up, d_hidden).view(shape),)

        y = self._linear(hidden, weights.down).view(*shape[:-1], -1)
        return attach(backward, (y,), (x,), weights)[0]

    def add_norm(
        self,
        stream: Tensor,
        branch: Tensor,
        bias: Weight,
        norm: Weight,
        read: Read,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor]:
        k = self.kernels
        stream_shape = stream.shape
        total, normed = k.empty(*branch.shape), k.empty(*branch.shape)
        k.add_norm_forward(read.rows(stream.detach()), branch, bias, norm, dropout, total, normed)

        def backward(d_total: Tensor | None, d_normed: Tensor) -> tuple[Tensor, Tensor]:
            d_normed = d_normed.contiguous()  # the last one comes from the variant's own ops
            d_stream = k.empty(*stream_shape)
            d_branch = k.empty(*total.shape) if dropout.rate or read.stride > 1 else None
            k.add_norm_backward(
                total, bias, norm, read, dropout, d_total, d_normed, d_stream, d_branch
            )
            return d_stream, d_stream if d_branch is None else d_branch

        new_stream, normed = attach(backward, (total, normed), (stream, branch), (bias, norm))
        return new_stream, normed

    def _grad_or_zero(self, grad: Tensor | None, like: Tensor) -> Tensor:
        """The gradient of shares that a loss may have left out."""
        return self._zero.expand(len(like)) if grad is None else grad

    def action_error(self, x: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Tensor]:
        k, (x, batch) = self.kernels, _head_inputs(x, head, batch, batch.actions.shape[-1])
        actions, error = k.empty(*batch.actions.shape), k.empty(len(x))
        k.action_forward(x, head, batch, actions, error)

        def backward(d_actions: Tensor | None, d_error: Tensor | None) -> tuple[Tensor]:
            d_x, d_actions = (
                k.empty(*x.shape),
                None if d_actions is None else d_actions.contiguous(),
            )
            k.action_backward(
                x, head, batch, actions, d_actions, self._grad_or_zero(d_error, error), d_x
            )
            return (d_x,)

        proposed, shares = attach(backward, (actions, error), (x,), head, (x, actions))
        return proposed, shares

    def _reward_head(self, x: Tensor, head: Head, batch: Batch, fit: bool) -> tuple[Tensor, Tensor]:
        k, (x, batch) = self.kernels, _head_inputs(x, head, batch, 1, copies=2 if fit else 1)
        rewards, shares = k.empty(*x.shape[:2]), k.empty(2, len(batch.lengths))
        k.reward_forward(x, head, batch, fit, rewards, shares)

        def backward(*d_shares: Tensor | None) -> tuple[Tensor]:
            d_term, d_hinge = (self._grad_or_zero(grad, batch.lengths) for grad in d_shares)
            d_x = k.empty(*x.shape)
            k.reward_backward(x, head, batch, fit, rewards, d_term, d_hinge, d_x)
            return (d_x,)

        term, hinge = attach(backward, tuple(shares), (x,), head, (x,))
        return term, hinge

    def reward_loss(self, x: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._reward_head(x, head, batch, fit=True)

    def mean_reward(self, x: Tensor, head: Head, batch: Batch) -> Tensor:
        return self._reward_head(x, head, batch, fit=False)[0]

    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        self.kernels.adamw(state, schedule)

    def finish_step(
        self,
        metrics: tuple[Tensor, ...],
        totals: Tensor,
        constraint: tuple[Tensor, Dual] | None,
        schedule: Schedule,
    ) -> None:
        self.kernels.finish_step(metrics, totals, constraint, schedule)
