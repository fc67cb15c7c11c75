"""The kernels that a fused back end supplies; `ops.fused` wires them into differentiable ops.

A kernel writes every element of its outputs and of the grads of its unfrozen weights. Tensors are
contiguous unless a shape says "rows", which allows a stride between rows.
"""

import enum
from typing import NamedTuple, Protocol

from torch import Tensor

from cdt_fast.ops.interface import (
    AdamState,
    Batch,
    Dropout,
    Dual,
    Embedding,
    Head,
    Read,
    Residual,
    Schedule,
    Trunk,
    TrunkSize,
    Weight,
)


class Embedded(NamedTuple):
    features: Tensor  # [S * T, features]: each token's inputs, zero in other tokens' columns
    raw: Tensor  # [S, T, W]: before the first LayerNorm
    stream: Tensor  # [S, T, W]


class Attended(NamedTuple):
    q: Tensor  # [S * Q rows, W], before its bias
    kv: Tensor  # [S * T rows, 2W], before its bias
    mixed: Tensor  # [S * Q, W]
    softmax: Tensor  # from `empty_softmax`


class Passed(NamedTuple):
    """What a forward pass through L whole layers keeps for the backward pass."""

    streams: list[Tensor]  # [S, T, W]: before each half of each block, and at the end
    transposed: Tensor  # the matrices
    inputs: Tensor  # [L, S * T, 7W]: what the matrices were multiplied with
    hidden: Tensor  # [L, S * T rows, 4W]: the part of `inputs` that the ReLU gave
    qkv: Tensor  # [L, S * T, 3W]
    softmax: Tensor


class Use(enum.IntEnum):
    """What a trunk's weights are packed for."""

    ONE_PASS = 0
    TRAINING = 1  # a pass and its backward pass
    ACTING = 2  # many passes without dropout


class Pass(NamedTuple):
    """The arguments of `Ops.trunk`, with the weights packed for `use`."""

    batch: Batch
    actions: tuple[Tensor, ...]
    weights: Trunk
    heads: int
    read: Read
    dropout: Dropout
    use: Use


class Kernels(Protocol):
    shards: int

    def empty(self, *shape: int) -> Tensor: ...

    def empty_softmax(self, sequences: int, heads: int, queries: int, tokens: int) -> Tensor:
        """Room for what attention's backward pass needs to know of the softmax."""

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        """a @ b, written or added to `out` if given. Any may be rows, and a or b transposed."""

    def embed_forward(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight,
        dropout: Dropout,
        out: Embedded,
        normed: Tensor,
    ) -> None: ...

    def embed_backward(
        self,
        saved: Embedded,
        inner: Weight,
        norm: Weight,
        dropout: Dropout,
        d_stream: Tensor,
        d_normed: Tensor,
        d_raw: Tensor,
    ) -> None:
        """Back through `norm`, dropout, and the embedding's own LayerNorm `inner`."""

    def time_backward(self, batch: Batch, d_raw: Tensor, d_time: Tensor) -> None: ...

    def attention_forward(self, io: Attended, bias: Weight, read: Read, dropout: Dropout) -> None:
        """Fill `io.mixed` and `io.softmax`."""

    def attention_backward(
        self,
        saved: Attended,
        bias: Weight,
        read: Read,
        dropout: Dropout,
        d_mixed: Tensor,
        d_q: Tensor,
        d_kv: Tensor,
    ) -> None:
        """`d_q` and `d_kv` have the strides of `saved.q` and `saved.kv`."""

    def relu_forward(self, hidden: Tensor, bias: Weight) -> None:
        """In place."""

    def relu_backward(self, hidden: Tensor, bias: Weight, d_hidden: Tensor) -> None:
        """In place."""

    def add_norm_forward(
        self,
        stream_rows: Tensor,
        branch: Tensor,
        bias: Weight,
        norm: Weight,
        dropout: Dropout,
        total: Tensor,
        normed: Tensor,
    ) -> None: ...

    def add_norm_backward(
        self,
        total: Tensor,
        bias: Weight,
        norm: Weight,
        read: Read,
        dropout: Dropout,
        d_total: Tensor | None,
        d_normed: Tensor,
        d_stream: Tensor,
        d_branch: Tensor | None,
    ) -> None:
        """`d_stream` is [S, T, W], zero where unread. `d_branch` is None if it would be equal."""

    def action_forward(
        self, x: Tensor, head: Head, batch: Batch, actions: Tensor, error: Tensor
    ) -> None: ...

    def action_backward(
        self,
        x: Tensor,
        head: Head,
        batch: Batch,
        actions: Tensor,
        d_actions: Tensor | None,
        d_error: Tensor,
        d_x: Tensor,
    ) -> None:
        """`d_error` may have any stride."""

    def reward_forward(
        self, x: Tensor, head: Head, batch: Batch, fit: bool, rewards: Tensor, shares: Tensor
    ) -> None:
        """`shares` is [2, B]. With `fit`, Eq. 1's two terms; without, the mean reward and zeros."""

    def reward_backward(
        self,
        x: Tensor,
        head: Head,
        batch: Batch,
        fit: bool,
        rewards: Tensor,
        d_term: Tensor,
        d_hinge: Tensor,
        d_x: Tensor,
    ) -> None:
        """`d_term` and `d_hinge` are [B], with any stride."""

    def adamw(self, state: AdamState, schedule: Schedule) -> None: ...

    def finish_step(
        self,
        metrics: tuple[Tensor, ...],
        totals: Tensor,
        constraint: tuple[Tensor, Dual] | None,
        schedule: Schedule,
    ) -> None: ...


class LayerKernels(Kernels, Protocol):
    """What a back end adds to take a sequence through a whole block at once."""

    def obstacle(self, size: TrunkSize) -> str | None:
        """What such a network lacks for these kernels, if anything."""

    def splits(self, size: TrunkSize) -> int:
        """As `Ops.splits`."""

    def embed_forward(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight | None,
        dropout: Dropout,
        out: Embedded,
        normed: Tensor | None,
    ) -> None:
        """Here the first block's LayerNorm may be left out."""

    def embed_backward(
        self,
        saved: Embedded,
        inner: Weight,
        norm: Weight | None,
        dropout: Dropout,
        d_stream: Tensor,
        d_normed: Tensor | None,
        d_raw: Tensor,
        action_rows: Tensor | None = None,
        d_actions: Tensor | None = None,
    ) -> None:
        """Given `d_actions` [B, K, A], it also goes back through the actions' rows [A, W]."""

    def layers_forward(
        self, x: Tensor, trunk: Trunk, read: Read, dropout: Dropout, out: Tensor, keep: bool
    ) -> Passed | None:
        """[S, T, W] -> `out` [S, Q, W]. Without `keep`, it overwrites `x` and returns None."""

    def layers_backward(
        self, saved: Passed, trunk: Trunk, read: Read, dropout: Dropout, d_out: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The gradient of x, and the factors that `weight_gradients` takes."""

    def weight_gradients(
        self,
        batch: Batch,
        trunk: Trunk,
        embedded: Embedded,
        d_raw: Tensor,
        factors: tuple[Tensor, ...],
    ) -> None: ...


class ChunkKernels(Kernels, Protocol):
    """What a back end adds to take a few sequences through the whole trunk at once."""

    def pack(self, weights: Trunk, heads: int, use: Use) -> Tensor:
        """For `Trunk.packed`, which the passes need."""

    def trunk_forward(self, this: Pass) -> tuple[Tensor, Tensor | None]:
        """[S, Q, W], and in training all that the backward pass needs."""

    def trunk_backward(
        self, this: Pass, saved: Tensor, d_out: Tensor, d_actions: Tensor | None
    ) -> None: ...

    def saved_hidden(self, this: Pass, saved: Tensor) -> list[Tensor]:
        """What each block's ReLU gave: [S, T or Q, 4W]."""

    def perceptron_forward(
        self, x: Tensor, blocks: tuple[Residual, ...], keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """[S, T, W], and with `keep` all that the backward pass needs."""

    def perceptron_backward(
        self,
        x: Tensor,
        blocks: tuple[Residual, ...],
        saved: Tensor,
        d_out: Tensor,
        d_x: Tensor | None,
    ) -> None: ...

    def perceptron_hidden(self, blocks: tuple[Residual, ...], saved: Tensor) -> list[Tensor]:
        """What each block's ReLU gave."""
