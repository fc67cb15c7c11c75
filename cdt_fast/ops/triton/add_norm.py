"""Bias, dropout, residual add and LayerNorm in one pass over [ROWS, COLS] tiles."""

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops.interface import Dropout, Read, Weight
from cdt_fast.ops.triton.common import (
    keep_factor,
    layer_norm,
    layer_norm_backward,
    load_vector,
    store_shard,
)
from cdt_fast.ops.triton.launcher import Launcher, dropout_args, shard_stride


@triton.jit(do_not_specialize=["site"])
def add_norm_forward(
    stream: tl.tensor, stream_stride: int, branch: tl.tensor, bias: tl.tensor, norm: tl.tensor,
    total: tl.tensor, normed: tl.tensor, row_count: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = tl.arange(0, COLS)
    inside = (rows < row_count) & (cols[None, :] < WIDTH)
    index = rows * WIDTH + cols[None, :]
    x = tl.load(branch + index, mask=inside, other=0.0) + load_vector(bias, cols, WIDTH)
    x *= keep_factor(index, clock, site, THRESHOLD, GAIN)
    x += tl.load(stream + rows * stream_stride + cols[None, :], mask=inside, other=0.0)
    tl.store(total + index, x, mask=inside)
    tl.store(normed + index, layer_norm(x, norm, cols, WIDTH), mask=inside)


@triton.jit(do_not_specialize=["site"])
def add_norm_backward(
    total: tl.tensor, norm: tl.tensor, d_total: tl.tensor, d_normed: tl.tensor,
    d_stream: tl.tensor, d_branch: tl.tensor, bias_grad: tl.tensor, norm_grad: tl.tensor,
    shard_stride: int, row_count: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    FIRST: tl.constexpr, STRIDE: tl.constexpr, TURNS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.arange(0, COLS)
    d_bias = tl.zeros([COLS], tl.float32)
    d_gain = tl.zeros([COLS], tl.float32)
    d_shift = tl.zeros([COLS], tl.float32)
    for turn in range(TURNS):
        tile = turn * tl.num_programs(0) + tl.program_id(0)
        rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (rows < row_count) & (cols[None, :] < WIDTH)
        index = rows * WIDTH + cols[None, :]
        x = tl.load(total + index, mask=inside, other=0.0)
        d_y = tl.load(d_normed + index, mask=inside, other=0.0)
        d_x, gain_part, shift_part = layer_norm_backward(x, d_y, norm, cols, WIDTH)
        if d_total is not None:
            d_x += tl.load(d_total + index, mask=inside, other=0.0)
        for token in tl.static_range(STRIDE):
            target = d_stream + (rows * STRIDE + token) * WIDTH + cols[None, :]
            tl.store(target, d_x if token == FIRST else tl.zeros_like(d_x), mask=inside)
        if d_branch is not None:
            d_x *= keep_factor(index, clock, site, THRESHOLD, GAIN)
            tl.store(d_branch + index, d_x, mask=inside)
        d_bias += tl.sum(d_x, 0)
        d_gain += gain_part
        d_shift += shift_part
    if norm_grad is not None:
        store_shard(bias_grad, shard_stride, cols, d_bias, WIDTH)
        store_shard(norm_grad, shard_stride, cols, d_gain, WIDTH)
        store_shard(norm_grad + WIDTH, shard_stride, cols, d_shift, WIDTH)


class AddNormKernels(Launcher):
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
        rows, width = stream_rows.shape
        tiles, sizes = self.row_tiles(rows, width)
        self.launch(
            add_norm_forward, (tiles,),
            stream_rows, stream_rows.stride(0), branch, bias.value, norm.value, total, normed, rows,
            **dropout_args(dropout), **sizes,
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
        rows = total.shape[0] * total.shape[1]
        tiles, sizes = self.row_tiles(rows, total.shape[2])
        self.launch(
            add_norm_backward, (self.shards,),
            total, norm.value, d_total, d_normed, d_stream, d_branch,
            bias.grad, norm.grad, shard_stride(norm), rows,
            **dropout_args(dropout), FIRST=read.first, STRIDE=read.stride,
            TURNS=self.turns(tiles), **sizes,
        )  # fmt: skip
