"""The C++ kernels of `csrc/cpu/`, as `ops.kernels.Kernels`. They take addresses."""

from typing import Any

from torch import Tensor

from cdt_fast import _C
from cdt_fast.ops.cpu import tape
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

_at = Tensor.data_ptr


def _optional(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _dropout(d: Dropout) -> tuple[int, int, int, float]:
    return (_optional(d.clock), d.site, d.threshold, d.gain) if d.rate else (0, 0, 0, 1.0)


def _weight(weight: Weight) -> tuple[int, int, int]:
    value, sink, _ = weight
    return (_at(value), 0, 0) if sink is None else (_at(value), _at(sink), sink.stride(0))


def _batch(batch: Batch) -> tuple[int, ...]:
    return (*map(_at, batch), *batch.observations.shape, batch.actions.shape[2])


def _attention(io: Attended, read: Read) -> tuple[int, ...]:
    q, kv, _, softmax = io
    sequences, heads, tokens, _ = softmax.shape
    sizes = sequences, heads, q.shape[1] // heads, tokens
    return (_at(q), q.stride(0), _at(kv), kv.stride(0), _at(softmax), *sizes, *read[:2])


def _schedule(schedule: Schedule) -> tuple[int, int, int]:
    return _at(schedule.clock), _at(schedule.table), schedule.table.shape[0]


class CpuKernels:
    def __init__(self, simd: str, library: str, precision: str, shards: int) -> None:
        self.shards, self._simd = shards, simd
        self._lanes = self._native.lanes()
        self._library = "bf16" if precision == "bf16" else library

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
            self.shards, _batch(batch), _at(actions[0]), _at(actions[1]) if actions[1:] else 0,
            tokens_per_step(batch, weights), time.shape[1], _at(weights.inputs.value),
            _at(time), time.shape[0], _at(weights.norm.value), _at(norm.value), _dropout(dropout),
            *map(_at, out), _at(normed),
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
            self.shards, saved.features.shape[0], d_raw.shape[2], _at(saved.raw), _at(saved.stream),
            _weight(inner), _weight(norm), _dropout(dropout),
            _at(d_stream), _at(d_normed), _at(d_raw),
        )  # fmt: skip

    def time_backward(self, batch: Batch, d_raw: Tensor, d_time: Tensor) -> None:
        sequences, tokens, width = d_raw.shape
        run(
            self._native.time_backward,
            self.shards, _batch(batch), sequences, tokens // batch.rewards.shape[1], width,
            _at(d_raw), _at(d_time), d_time.shape[0],
        )  # fmt: skip

    def attention_forward(self, io: Attended, bias: Weight, read: Read, dropout: Dropout) -> None:
        run(
            self._native.attention_forward,
            self.shards,
            _attention(io, read),
            _at(bias.value),
            _dropout(dropout),
            _at(io.mixed),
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
            self.shards, _attention(saved, read), _weight(bias), _dropout(dropout),
            _at(d_mixed), _at(d_q), _at(d_kv),
        )  # fmt: skip

    def relu_forward(self, hidden: Tensor, bias: Weight) -> None:
        run(self._native.relu_forward, self.shards, *hidden.shape, _at(hidden), _at(bias.value))

    def relu_backward(self, hidden: Tensor, bias: Weight, d_hidden: Tensor) -> None:
        run(
            self._native.relu_backward,
            self.shards,
            *hidden.shape,
            _at(hidden),
            _weight(bias),
            _at(d_hidden),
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
            self.shards, *stream_rows.shape, _at(stream_rows), stream_rows.stride(0), _at(branch),
            _at(bias.value), _at(norm.value), _dropout(dropout), _at(total), _at(normed),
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
            self.shards, sequences * queries, width, _at(total), _weight(bias), _weight(norm),
            *read[:2], _dropout(dropout), _optional(d_total), _at(d_normed),
            _at(d_stream), _optional(d_branch),
        )  # fmt: skip

    def action_forward(
        self, x: Tensor, head: Head, batch: Batch, actions: Tensor, error: Tensor
    ) -> None:
        run(
            self._native.action_forward,
            self.shards, _batch(batch), x.shape[2], _at(x),
            _at(head.weight.value), _at(head.bias.value), _at(actions), _at(error),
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
            self.shards, _batch(batch), x.shape[2], _at(x), *map(_weight, head), _at(actions),
            _optional(d_actions), _at(d_error), d_error.stride(0), _at(d_x),
        )  # fmt: skip

    def reward_forward(
        self, x: Tensor, head: Head, batch: Batch, fit: bool, rewards: Tensor, shares: Tensor
    ) -> None:
        run(
            self._native.reward_forward,
            self.shards, _batch(batch), len(x) // len(batch.lengths), fit, x.shape[2],
            _at(x), _at(head.weight.value), _at(head.bias.value), _at(rewards), _at(shares),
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
            self.shards, _batch(batch), len(x) // len(batch.lengths), fit,
            x.shape[2], _at(x), *map(_weight, head), _at(rewards),
            _at(d_term), d_term.stride(0), _at(d_hinge), d_hinge.stride(0), _at(d_x),
        )  # fmt: skip

    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        buffers = state.values, state.grads, state.shards, state.mean, state.variance
        run(
            self._native.adamw,
            self.shards, len(state.values), state.shards.shape[1], *map(_at, buffers),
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
            shares = _at(error), len(error)
            run(native.update_alpha, *shares, _at(dual.state), *dual.numbers, *_schedule(schedule))
        for total, metric in zip(totals, metrics, strict=False):
            run(native.add_up, _at(metric), len(metric), _at(total))
        run(native.count_step, _at(totals[-1]), _at(schedule.clock))
