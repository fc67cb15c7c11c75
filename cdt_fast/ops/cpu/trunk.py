"""The C++ kernels for whole networks, as `ops.kernels.ChunkKernels`."""

import array
from typing import Any

import torch
from torch import Tensor

from cdt_fast.ops.attach import leaves
from cdt_fast.ops.cpu import matmul
from cdt_fast.ops.cpu.arguments import at, batch_fields, dropout_fields, optional, weight_fields
from cdt_fast.ops.cpu.kernels import CpuKernels
from cdt_fast.ops.cpu.tape import run
from cdt_fast.ops.interface import Residual, Trunk, tokens_per_step
from cdt_fast.ops.kernels import Pass, Use


class TrunkKernels(CpuKernels):
    def __init__(self, simd: str, library: str, shards: int, precision: str) -> None:
        super().__init__(simd, library, shards)
        self._bf16 = precision == "bf16"

    def _trunk(self, weights: Trunk, heads: int, use: Use) -> tuple[Any, ...]:
        inputs, time, _ = weights.embedding
        features, width = inputs.value.shape
        return (
            matmul.entry_points(self._library), self._bf16, int(use),
            *map(weight_fields, weights.embedding), _packed_fields(weights.blocks),
            weight_fields(weights.last_norm), width, heads, len(weights.blocks), features,
            len(time.value),
        )  # fmt: skip

    def _leading(self, this: Pass) -> tuple[Any, ...]:
        """The arguments that every kernel of a pass begins with."""
        batch, actions, weights, heads, read, dropout, use = this
        copies = at(actions[0]), at(actions[1]) if actions[1:] else 0
        kinds = tokens_per_step(batch, weights.embedding)
        fields = batch_fields(batch), *copies, kinds, *read[:2], dropout_fields(dropout)
        return self.shards, self._trunk(weights, heads, use), fields

    def pack(self, weights: Trunk, heads: int, use: Use) -> Tensor:
        trunk = self._trunk(weights, heads, use)
        packed = self.empty(self._native.packed_size(trunk))
        run(self._native.pack_trunk, self.shards, trunk, at(packed))
        return packed

    def trunk_forward(self, this: Pass) -> tuple[Tensor, Tensor | None]:
        leading, (sequences, tokens, width) = self._leading(this), _shape(this)
        saved = self.empty(self._native.saved_size(*leading)) if this.use == Use.TRAINING else None
        out = self.empty(sequences, tokens // this.read.stride, width)
        buffers = this.weights.packed, saved, out
        run(self._native.trunk_forward, *leading, *map(optional, buffers))
        return out, saved

    def trunk_backward(
        self, this: Pass, saved: Tensor, d_out: Tensor, d_actions: Tensor | None
    ) -> None:
        shards, trunk, _ = leading = self._leading(this)
        (sequences, _, width), weights = _shape(this), this.weights
        sums = d_steps = None
        if weights.trained:
            sums = self.empty(shards, self._native.sums_size(trunk))
            d_steps = self.empty(sequences, this.batch.rewards.shape[1], width)
        buffers = weights.packed, saved, d_out, sums, d_steps, d_actions
        run(self._native.trunk_backward, *leading, *map(optional, buffers))
        if sums is not None and d_steps is not None:
            run(self._native.unpack_gradients, shards, trunk, at(sums))
            self.time_backward(this.batch, d_steps, weights.embedding.time.live_grad)

    def saved_hidden(self, this: Pass, saved: Tensor) -> list[Tensor]:
        (sequences, tokens, width), layers = _shape(this), len(this.weights.blocks)
        rows = [tokens] * (layers - 1) + [tokens // this.read.stride]
        hidden = [self.empty(sequences, count, 4 * width) for count in rows]
        for layer, out in enumerate(hidden):
            self._native.saved_hidden(*self._leading(this), at(saved), layer, at(out))
        return hidden

    def _perceptron(self, x: Tensor, blocks: tuple[Residual, ...]) -> tuple[Any, ...]:
        """The arguments that both of its kernels begin with."""
        (width, hidden), library = blocks[0].mlp.down.value.shape, self._library
        sizes = len(blocks), x.shape[2], width, hidden, _saved_pitch(blocks)
        network = matmul.entry_points(library), self._bf16, _packed_fields(blocks), *sizes
        return self.shards, network, x.shape[0] * x.shape[1], at(x)

    def perceptron_forward(
        self, x: Tensor, blocks: tuple[Residual, ...], keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        saved = self.empty(len(blocks), *x.shape[:2], _saved_pitch(blocks)) if keep else None
        out = self.empty(*x.shape[:2], len(blocks[0].bias.value))
        run(self._native.perceptron_forward, *self._perceptron(x, blocks), optional(saved), at(out))
        return out, saved

    def perceptron_backward(
        self,
        x: Tensor,
        blocks: tuple[Residual, ...],
        saved: Tensor,
        d_out: Tensor,
        d_x: Tensor | None,
    ) -> None:
        buffers = map(optional, (saved, d_out, d_x))
        run(self._native.perceptron_backward, *self._perceptron(x, blocks), *buffers)

    def perceptron_hidden(self, blocks: tuple[Residual, ...], saved: Tensor) -> list[Tensor]:
        width, hidden = blocks[0].mlp.down.value.shape
        rest = saved[..., 2 * width :].view(torch.bfloat16 if self._bf16 else torch.float32)
        return list(rest[..., :hidden])


def _packed_fields(weights: Any) -> bytes:
    return array.array("q", [x for w in leaves(weights) for x in weight_fields(w)]).tobytes()


def _saved_pitch(blocks: tuple[Residual, ...]) -> int:
    """A block's stream, its LayerNorm's result and its ReLU's; then a line, to spread the rows."""
    width, hidden = blocks[0].mlp.down.value.shape
    return 2 * width + hidden + 16


def _shape(this: Pass) -> tuple[int, int, int]:
    """S, T and W."""
    (windows, steps), embedding = this.batch.rewards.shape, this.weights.embedding
    tokens = steps * tokens_per_step(this.batch, embedding)
    return windows * len(this.actions), tokens, embedding.time.value.shape[1]
