"""Causal attention with dropout, for all tokens or only those that are read.

Scores live in [BLOCK_Q, BLOCK_K] tiles of at most 64 x 64, so one tile holds the paper's 60 or 40
tokens; longer sequences walk through tiles with a running softmax. A program writes COLS columns
of one head and redoes the scores, CHUNK columns at a time. That bounds its registers at any width,
and gives a batch of 64 enough programs to fill a GPU.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops.interface import Dropout, Read, Weight
from cdt_fast.ops.kernels import Attended
from cdt_fast.ops.triton.common import keep_factor, load_vector, store_shard
from cdt_fast.ops.triton.launcher import Launcher, block, dropout_args, shard_stride


@triton.jit
def _load(
    base: tl.tensor, stride: int, rows: tl.tensor, count: int, cols: tl.tensor, bias: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = (rows[:, None] < count) & (cols[None, :] < HEAD)
    tile = tl.load(base + rows[:, None] * stride + cols[None, :], mask=inside, other=0.0)
    if bias is not None:
        tile += load_vector(bias, cols, HEAD)
    return tile


@triton.jit
def _store(
    base: tl.tensor, stride: int, rows: tl.tensor, count: int, cols: tl.tensor, tile: tl.tensor,
    HEAD: tl.constexpr,
) -> None:  # fmt: skip
    inside = (rows[:, None] < count) & (cols[None, :] < HEAD)
    tl.store(base + rows[:, None] * stride + cols[None, :], tile, mask=inside)


@triton.jit
def _products(
    a: tl.tensor, a_stride: int, a_rows: tl.tensor, a_count: int, a_bias: tl.tensor,
    b: tl.tensor, b_stride: int, b_rows: tl.tensor, b_count: int, b_bias: tl.tensor,
    HEAD: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(a + a_bias) @ (b + b_bias).T over a whole head."""
    products = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
    for start in range(0, HEAD, CHUNK):
        cols = start + tl.arange(0, CHUNK)
        left = _load(a, a_stride, a_rows, a_count, cols, a_bias, HEAD)
        right = _load(b, b_stride, b_rows, b_count, cols, b_bias, HEAD)
        products = tl.dot(left, tl.trans(right), products, input_precision=PRECISION)
    return products


@triton.jit(do_not_specialize=["site", "tokens", "queries", "first", "stride"])
def attention_forward(
    q: tl.tensor, q_stride: int, kv: tl.tensor, kv_stride: int, bias: tl.tensor,
    mixed: tl.tensor, log_sums: tl.tensor, tokens: int, queries: int, first: int, stride: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, K_BLOCKS: tl.constexpr,
    COLS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    width: tl.constexpr = HEADS * HEAD
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    q_rows = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    cols = tl.program_id(2) * COLS + tl.arange(0, COLS)
    q += sequence * queries * q_stride + head * HEAD
    kv += sequence * tokens * kv_stride + head * HEAD
    bias += head * HEAD
    softmax_rows = tl.program_id(0) * queries + q_rows
    position = tl.minimum(first + q_rows * stride, tokens - 1)

    peak = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    denominator = tl.zeros([BLOCK_Q], tl.float32)
    out = tl.zeros([BLOCK_Q, COLS], tl.float32)
    for k_block in range(K_BLOCKS):
        if K_BLOCKS == 1 or k_block * BLOCK_K <= tl.max(position, 0):
            k_rows = k_block * BLOCK_K + tl.arange(0, BLOCK_K)
            scores = SCALE * _products(
                q, q_stride, q_rows, queries, bias, kv, kv_stride, k_rows, tokens, None,
                HEAD, CHUNK, PRECISION,
            )  # fmt: skip
            scores = tl.where(k_rows[None, :] <= position[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            peak = new_peak
            denominator = denominator * decay + tl.sum(weights, 1)
            index = softmax_rows[:, None] * tokens + k_rows[None, :]
            weights *= keep_factor(index, clock, site, THRESHOLD, GAIN)
            v = _load(kv + width, kv_stride, k_rows, tokens, cols, bias + width, HEAD)
            out = tl.dot(weights, v, out * decay[:, None], input_precision=PRECISION)

    mixed += sequence * queries * width + head * HEAD
    _store(mixed, width, q_rows, queries, cols, out / denominator[:, None], HEAD)
    if tl.program_id(2) == 0:
        tl.store(log_sums + softmax_rows, peak + tl.log(denominator), mask=q_rows < queries)


@triton.jit
def _tile_gradients(
    q: tl.tensor, q_stride: int, kv: tl.tensor, kv_stride: int, bias: tl.tensor,
    mixed: tl.tensor, d_mixed: tl.tensor, log_sums: tl.tensor, first_softmax: tl.tensor,
    q_rows: tl.tensor, k_rows: tl.tensor, tokens: int, queries: int, first: int, stride: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    K_BLOCKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One tile's attention weights after dropout, and the gradient of its q @ k.T."""
    exists = q_rows < queries
    softmax_rows = first_softmax + q_rows
    scores = SCALE * _products(
        q, q_stride, q_rows, queries, bias, kv, kv_stride, k_rows, tokens, None,
        HEAD, CHUNK, PRECISION,
    )  # fmt: skip
    scores -= tl.load(log_sums + softmax_rows, mask=exists, other=0.0)[:, None]
    seen = exists[:, None] & (k_rows[None, :] <= (first + q_rows * stride)[:, None])
    weights = tl.exp(tl.where(seen, scores, float("-inf")))
    index = softmax_rows[:, None] * tokens + k_rows[None, :]
    kept = weights * keep_factor(index, clock, site, THRESHOLD, GAIN)
    d_weights = kept * _products(
        d_mixed, WIDTH, q_rows, queries, None, kv + WIDTH, kv_stride, k_rows, tokens, bias + WIDTH,
        HEAD, CHUNK, PRECISION,
    )  # fmt: skip
    if K_BLOCKS == 1:
        row_sum = tl.sum(d_weights, 1)
    else:  # the same sum over all tiles of the row, which equals mixed · d_mixed
        row_sum = tl.zeros([q_rows.shape[0]], tl.float32)
        for start in range(0, HEAD, CHUNK):
            cols = start + tl.arange(0, CHUNK)
            out = _load(mixed, WIDTH, q_rows, queries, cols, None, HEAD)
            row_sum += tl.sum(out * _load(d_mixed, WIDTH, q_rows, queries, cols, None, HEAD), 1)
    return kept, (d_weights - weights * row_sum[:, None]) * SCALE


@triton.jit(do_not_specialize=["site", "tokens", "queries", "first", "stride"])
def attention_backward(
    all_q: tl.tensor, q_stride: int, all_kv: tl.tensor, kv_stride: int, bias: tl.tensor,
    all_mixed: tl.tensor, log_sums: tl.tensor, all_d_mixed: tl.tensor,
    d_q: tl.tensor, d_kv: tl.tensor, bias_grad: tl.tensor, shard_stride: int,
    sequences: int, tokens: int, queries: int, first: int, stride: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, Q_BLOCKS: tl.constexpr, K_BLOCKS: tl.constexpr,
    COLS: tl.constexpr, CHUNK: tl.constexpr, TURNS: tl.constexpr,
) -> None:  # fmt: skip
    """A turn owns one block of a sequence's keys, and the block of queries of the same number."""
    width: tl.constexpr = HEADS * HEAD
    head = tl.program_id(1)
    cols = tl.program_id(2) * COLS + tl.arange(0, COLS)
    bias += head * HEAD
    d_q_bias = tl.zeros([COLS], tl.float32)
    d_v_bias = tl.zeros([COLS], tl.float32)
    for turn in range(TURNS):
        item = turn * tl.num_programs(0) + tl.program_id(0)
        sequence, own = item // K_BLOCKS, item % K_BLOCKS
        if sequence < sequences:
            q_start = sequence * queries * q_stride + head * HEAD
            kv_start = sequence * tokens * kv_stride + head * HEAD
            mixed_start = sequence * queries * width + head * HEAD
            q, kv = all_q + q_start, all_kv + kv_start
            mixed, d_mixed = all_mixed + mixed_start, all_d_mixed + mixed_start
            first_softmax = (sequence * HEADS + head) * queries
            own_q = own * BLOCK_Q + tl.arange(0, BLOCK_Q)
            own_k = own * BLOCK_K + tl.arange(0, BLOCK_K)

            d_keys = tl.zeros([BLOCK_K, COLS], tl.float32)
            d_values = tl.zeros([BLOCK_K, COLS], tl.float32)
            d_queries = tl.zeros([BLOCK_Q, COLS], tl.float32)
            for q_block in range(Q_BLOCKS):
                if K_BLOCKS == 1 or own * BLOCK_K < (q_block + 1) * BLOCK_Q * stride:
                    q_rows = q_block * BLOCK_Q + tl.arange(0, BLOCK_Q)
                    kept, d_scores = _tile_gradients(
                        q, q_stride, kv, kv_stride, bias, mixed, d_mixed, log_sums, first_softmax,
                        q_rows, own_k, tokens, queries, first, stride, clock, site, THRESHOLD, GAIN,
                        width, HEAD, SCALE, PRECISION, K_BLOCKS, CHUNK,
                    )  # fmt: skip
                    tile = _load(d_mixed, width, q_rows, queries, cols, None, HEAD)
                    d_values = tl.dot(tl.trans(kept), tile, d_values, input_precision=PRECISION)
                    tile = _load(q, q_stride, q_rows, queries, cols, bias, HEAD)
                    d_keys = tl.dot(tl.trans(d_scores), tile, d_keys, input_precision=PRECISION)
                    if K_BLOCKS == 1:  # the only tile serves the queries too
                        keys = _load(kv, kv_stride, own_k, tokens, cols, None, HEAD)
                        d_queries = tl.dot(d_scores, keys, input_precision=PRECISION)
            _store(d_kv + kv_start, kv_stride, own_k, tokens, cols, d_keys, HEAD)
            _store(d_kv + kv_start + width, kv_stride, own_k, tokens, cols, d_values, HEAD)
            d_v_bias += tl.sum(d_values, 0)

            if K_BLOCKS > 1:
                for k_block in range(K_BLOCKS):
                    if (own < Q_BLOCKS) & (k_block * BLOCK_K < (own + 1) * BLOCK_Q * stride):
                        k_rows = k_block * BLOCK_K + tl.arange(0, BLOCK_K)
                        _, d_scores = _tile_gradients(
                            q, q_stride, kv, kv_stride, bias, mixed, d_mixed, log_sums,
                            first_softmax, own_q, k_rows, tokens, queries, first, stride,
                            clock, site, THRESHOLD, GAIN,
                            width, HEAD, SCALE, PRECISION, K_BLOCKS, CHUNK,
                        )  # fmt: skip
                        keys = _load(kv, kv_stride, k_rows, tokens, cols, None, HEAD)
                        d_queries = tl.dot(d_scores, keys, d_queries, input_precision=PRECISION)
            _store(d_q + q_start, q_stride, own_q, queries, cols, d_queries, HEAD)
            d_q_bias += tl.sum(d_queries, 0)
    if bias_grad is not None:
        store_shard(bias_grad + head * HEAD, shard_stride, cols, d_q_bias, HEAD)
        store_shard(bias_grad + width + head * HEAD, shard_stride, cols, d_v_bias, HEAD)


class AttentionKernels(Launcher):
    def empty_softmax(self, sequences: int, heads: int, queries: int, tokens: int) -> Tensor:
        """Only the log of each denominator."""
        return self.empty(sequences, heads, queries)

    def _sizes(self, io: Attended, read: Read) -> dict[str, Any]:
        _, heads, queries = io.softmax.shape
        head, tokens = io.mixed.shape[1] // heads, queries * read.stride
        # Without tensor cores a product holds its operands in registers, so tiles must be smaller.
        side = 64 if self.dot_precision == "tf32" else 32
        block_k = min(side, block(tokens))
        return {
            "tokens": tokens,
            "queries": queries,
            "first": read.first,
            "stride": read.stride,
            "HEADS": heads,
            "HEAD": head,
            "SCALE": head**-0.5,
            "PRECISION": self.dot_precision,
            "BLOCK_Q": min(side, block(queries)),
            "BLOCK_K": block_k,
            "K_BLOCKS": triton.cdiv(tokens, block_k),
            "COLS": min(side, block(head)),
            "CHUNK": min(side // 2, block(head)),
            "num_warps": side // 8,
        }

    def attention_forward(self, io: Attended, bias: Weight, read: Read, dropout: Dropout) -> None:
        sequences, heads, queries = io.softmax.shape
        sizes = self._sizes(io, read)
        q_blocks = triton.cdiv(queries, sizes["BLOCK_Q"])
        self.launch(
            attention_forward,
            (sequences * heads, q_blocks, triton.cdiv(sizes["HEAD"], sizes["COLS"])),
            io.q, io.q.stride(0), io.kv, io.kv.stride(0), bias.value, io.mixed, io.softmax,
            **dropout_args(dropout), **sizes,
        )  # fmt: skip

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
        sequences, heads, queries = saved.softmax.shape
        sizes = self._sizes(saved, read)
        self.launch(
            attention_backward, (self.shards, heads, triton.cdiv(sizes["HEAD"], sizes["COLS"])),
            saved.q, saved.q.stride(0), saved.kv, saved.kv.stride(0), bias.value,
            saved.mixed, saved.softmax, d_mixed, d_q, d_kv, bias.grad, shard_stride(bias),
            sequences, **dropout_args(dropout), **sizes,
            Q_BLOCKS=triton.cdiv(queries, sizes["BLOCK_Q"]),
            TURNS=self.turns(sequences * sizes["K_BLOCKS"]),
        )  # fmt: skip
