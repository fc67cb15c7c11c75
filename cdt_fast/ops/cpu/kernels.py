"""The C++ kernels of `csrc/cpu/`, as `ops.kernels.Kernels`. They take addresses."""

import array
from typing import Any

from torch import Tensor

from cdt_fast import _C
from cdt_fast.ops.cpu import tape
from cdt_fast.ops.cpu.arguments import at, batch_fields, dropout_fields, optional, weight_fields
from cdt_fast.ops.cpu.matmul import multiply
from cdt_fast.ops.cpu.tape import run
from cdt_fast.ops.interface import (
    AdamState,
    Batch,
    Dropout,
    Dual,
    Embedding,
    Head,
    Read,
    Schedule,
    Weight,
    tokens_per_step,
)
from cdt_fast.ops.kernels import Attended, Embedded


def _attention(io: Attended, read: Read) -> tuple[int, ...]:
    q, kv, _, softmax = io
    sequences, heads, tokens, _ = softmax.shape
    sizes = sequences, heads, q.shape[1] // heads, tokens
    return (at(q), q.stride(0), at(kv), kv.stride(0), at(softmax), *sizes, *read[:2])


def _choices(head: Head) -> tuple[bytes, int]:
    return array.array("i", head.choices).tobytes(), len(head.choices)


def _schedule(schedule: Schedule) -> tuple[int, int, int]:
    return at(schedule.clock), at(schedule.table), schedule.table.shape[0]


class CpuKernels:
    def __init__(self, simd: str, library: str, shards: int) -> None:
        self.shards, self._simd, self._library = shards, simd, library
        self._lanes = self._native.lanes()

    @property
    def _native(self) -> Any:
        """Not an attribute, since a module cannot be pickled."""
        return _C.SIMD_LEVELS[self._simd]

    def empty(self, *shape: int) -> Tensor:
        return tape.empty(*shape)

    def empty_softmax(self, sequences: int, heads: int, queries: int, tokens: int) -> Tensor:
        """All the weights, before dropout: on a CPU they cost less to keep than to redo."""
        return self.empty(sequences, heads, tokens, -(-queries // self._lanes) * self._lanes)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        out = self.empty(a.shape[0], b.shape[1]) if out is None else out
        multiply(self._library, self._native, self.shards, a, b, out, add)
        return out

    def embed_forward(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight,
        dropout: Dropout,
        out: Embedded,
        normed: Tensor,
    ) -> None:
        time = weights.time.value
        run(
            self._native.embed_forward,
            self.shards, batch_fields(batch), at(actions[0]), at(actions[1]) if actions[1:] else 0,
            tokens_per_step(batch, weights), time.shape[1], at(weights.inputs.value),
            at(time), time.shape[0], at(weights.norm.value), at(norm.value),
            dropout_fields(dropout), *map(at, out), at(normed),
        )  # fmt: skip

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
        run(
            self._native.embed_backward,
            self.shards, saved.features.shape[0], d_raw.shape[2], at(saved.raw), at(saved.stream),
            weight_fields(inner), weight_fields(norm), dropout_fields(dropout),
            at(d_stream), at(d_normed), at(d_raw),
        )  # fmt: skip

    def time_backward(self, batch: Batch, d_raw: Tensor, d_time: Tensor) -> None:
        sequences, tokens, width = d_raw.shape
        run(
            self._native.time_backward,
            self.shards, batch_fields(batch), sequences, tokens // batch.rewards.shape[1], width,
            at(d_raw), at(d_time), d_time.shape[0],
        )  # fmt: skip

    def attention_forward(self, io: Attended, bias: Weight, read: Read, dropout: Dropout) -> None:
        run(
            self._native.attention_forward,
            self.shards,
            _attention(io, read),
            at(bias.value),
            dropout_fields(dropout),
            at(io.mixed),
        )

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
        run(
            self._native.attention_backward,
            self.shards, _attention(saved, read), weight_fields(bias), dropout_fields(dropout),
            at(d_mixed), at(d_q), at(d_kv),
        )  # fmt: skip

    def relu_forward(self, hidden: Tensor, bias: Weight) -> None:
        run(self._native.relu_forward, self.shards, *hidden.shape, at(hidden), at(bias.value))

    def relu_backward(self, hidden: Tensor, bias: Weight, d_hidden: Tensor) -> None:
        run(
            self._native.relu_backward,
            self.shards,
            *hidden.shape,
            at(hidden),
            weight_fields(bias),
            at(d_hidden),
        )

    def add_norm_forward(
        self,
        stream_rows: Tensor,
        branch: Tensor,
        bias: Weight,
        norm: Weight,
        dropout: Dropout,
        total: Tensor,
        normed: Tensor,
    ) -> None:
        run(
            self._native.add_norm_forward,
            self.shards, *stream_rows.shape, at(stream_rows), stream_rows.stride(0), at(branch),
            at(bias.value), at(norm.value), dropout_fields(dropout), at(total), at(normed),
        )  # fmt: skip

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
        sequences, queries, width = total.shape
        run(
            self._native.add_norm_backward,
            self.shards, sequences * queries, width, at(total), weight_fields(bias),
            weight_fields(norm), *read[:2], dropout_fields(dropout), optional(d_total),
            at(d_normed), at(d_stream), optional(d_branch),
        )  # fmt: skip

    def action_forward(
        self, x: Tensor, head: Head, batch: Batch, actions: Tensor, error: Tensor
    ) -> None:
        run(
            self._native.action_forward,
            self.shards, batch_fields(batch), x.shape[2], at(x),
            at(head.weight.value), at(head.bias.value), _choices(head), at(actions), at(error),
        )  # fmt: skip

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
        run(
            self._native.action_backward,
            self.shards, batch_fields(batch), x.shape[2], at(x), *map(weight_fields, head[:2]),
            _choices(head), at(actions), optional(d_actions), at(d_error), d_error.stride(0),
            at(d_x),
        )  # fmt: skip

    def reward_forward(
        self, x: Tensor, head: Head, batch: Batch, fit: bool, rewards: Tensor, shares: Tensor
    ) -> None:
        run(
            self._native.reward_forward,
            self.shards, batch_fields(batch), len(x) // len(batch.lengths), fit, x.shape[2],
            at(x), at(head.weight.value), at(head.bias.value), at(rewards), at(shares),
        )  # fmt: skip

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
        run(
            self._native.reward_backward,
            self.shards, batch_fields(batch), len(x) // len(batch.lengths), fit,
            x.shape[2], at(x), *map(weight_fields, head[:2]), at(rewards),
            at(d_term), d_term.stride(0), at(d_hinge), d_hinge.stride(0), at(d_x),
        )  # fmt: skip

    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        buffers = state.values, state.grads, state.shards, state.mean, state.variance
        run(
            self._native.adamw,
            self.shards, len(state.values), state.shards.shape[1], *map(at, buffers),
            state.learning_rate, state.weight_decay, state.clip, *_schedule(schedule),
        )  # fmt: skip

    def finish_step(
        self,
        metrics: tuple[Tensor, ...],
        totals: Tensor,
        constraint: tuple[Tensor, Dual] | None,
        schedule: Schedule,
    ) -> None:
        native = self._native
        if constraint is not None:
            error, dual = constraint
            shares = at(error), len(error)
            run(native.update_alpha, *shares, at(dual.state), *dual.numbers, *_schedule(schedule))
        for total, metric in zip(totals, metrics, strict=False):
            run(native.add_up, at(metric), len(metric), at(total))
        run(native.count_step, at(totals[-1]), at(schedule.clock))
