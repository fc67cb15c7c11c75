"""Bias and ReLU, in place, over [ROWS, COLS] tiles."""

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops.interface import Weight
from cdt_fast.ops.triton.common import load_vector, store_shard
from cdt_fast.ops.triton.launcher import TILE, Launcher, shard_stride

COLUMNS = 128
TILE_ROWS = TILE // COLUMNS


@triton.jit
def relu_forward(
    hidden: tl.tensor, bias: tl.tensor, row_count: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    inside = (rows < row_count) & (cols[None, :] < WIDTH)
    cells = hidden + rows * WIDTH + cols[None, :]
    x = tl.load(cells, mask=inside, other=0.0) + load_vector(bias, cols, WIDTH)
    tl.store(cells, tl.where(x < 0, 0.0, x), mask=inside)  # unlike a maximum, this keeps a NaN


@triton.jit
def relu_backward(
    hidden: tl.tensor, d_hidden: tl.tensor, bias_grad: tl.tensor, shard_stride: int, row_count: int,
    TURNS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    d_bias = tl.zeros([COLS], tl.float32)
    for turn in range(TURNS):
        tile = turn * tl.num_programs(0) + tl.program_id(0)
        rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (rows < row_count) & (cols[None, :] < WIDTH)
        index = rows * WIDTH + cols[None, :]
        active = tl.load(hidden + index, mask=inside, other=0.0) > 0
        d_x = tl.where(active, tl.load(d_hidden + index, mask=inside, other=0.0), 0.0)
        tl.store(d_hidden + index, d_x, mask=inside)
        d_bias += tl.sum(d_x, 0)
    if bias_grad is not None:
        store_shard(bias_grad, shard_stride, cols, d_bias, WIDTH)


class ReluKernels(Launcher):
    def relu_forward(self, hidden: Tensor, bias: Weight) -> None:
        rows, width = hidden.shape
        self.launch(
            relu_forward, (triton.cdiv(rows, TILE_ROWS), triton.cdiv(width, COLUMNS)),
            hidden, bias.value, rows, WIDTH=width, ROWS=TILE_ROWS, COLS=COLUMNS,
        )  # fmt: skip

    def relu_backward(self, hidden: Tensor, bias: Weight, d_hidden: Tensor) -> None:
        rows, width = hidden.shape
        self.launch(
            relu_backward, (self.shards, triton.cdiv(width, COLUMNS)),
            hidden, d_hidden, bias.grad, shard_stride(bias), rows,
            TURNS=self.turns(triton.cdiv(rows, TILE_ROWS)),
            WIDTH=width, ROWS=TILE_ROWS, COLS=COLUMNS,
        )  # fmt: skip
