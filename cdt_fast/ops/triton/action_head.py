"""The policy's head, its tanh and softmax, and its error over real steps.

Products are [16 steps, 32 of the width, all actions], too small to be worth rounding to TF32.
"""

import itertools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops.interface import Batch, Head
from cdt_fast.ops.triton.common import load_vector, store_shard, total
from cdt_fast.ops.triton.launcher import Launcher, block, shard_stride

TILE_ROWS, COLUMNS = 16, 32


@triton.jit
def _in_choice(outputs: tl.tensor, BOUNDS: tl.constexpr, group: tl.constexpr) -> tl.tensor:
    """[1, BLOCK_A]. `BOUNDS` has where each choice's options begin, and where the last end."""
    return (outputs[None, :] >= BOUNDS[group]) & (outputs[None, :] < BOUNDS[group + 1])


@triton.jit
def action_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, logged: tl.tensor, lengths: tl.tensor,
    actions: tl.tensor, error: tl.tensor,
    WINDOWS: tl.constexpr, STEPS: tl.constexpr, ACT: tl.constexpr, BLOCK_A: tl.constexpr,
    BOUNDS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    window = tl.program_id(0)
    outputs = tl.arange(0, BLOCK_A)
    errors = tl.zeros([ROWS, BLOCK_A], tl.float32)
    for first in range(0, STEPS, ROWS):
        step = (first + tl.arange(0, ROWS))[:, None]
        rows = window * STEPS + step
        z = tl.zeros([ROWS, BLOCK_A], tl.float32)
        for start in range(0, WIDTH, COLS):
            cols = (start + tl.arange(0, COLS))[None, :]
            tile = tl.load(x + rows * WIDTH + cols, (step < STEPS) & (cols < WIDTH), 0.0)
            known = (outputs[:, None] < ACT) & (cols < WIDTH)
            w = tl.load(weight + outputs[:, None] * WIDTH + cols, known, 0.0)
            z = tl.dot(tile, tl.trans(w), z, input_precision="ieee")
        z += load_vector(bias, outputs, ACT)
        decay = tl.exp(-2 * tl.abs(z))
        action = tl.where(z < 0, decay - 1, 1 - decay) / (1 + decay)  # tanh
        index = rows * ACT + outputs[None, :]
        real = (step < tl.load(lengths + window)) & (outputs[None, :] < ACT)
        target = tl.load(logged + index, real, 0.0)
        term = (action - target) * (action - target)
        for group in tl.static_range(len(BOUNDS) - 1):
            own = _in_choice(outputs, BOUNDS, group)
            below = z - tl.max(tl.where(own, z, float("-inf")), 1)[:, None]
            odds = tl.where(own, tl.exp(tl.where(own, below, 0.0)), 0.0)
            whole = tl.sum(odds, 1)[:, None]
            action = tl.where(own, odds / whole, action)
            term = tl.where(own, target * (tl.log(whole) - below), term)
        tl.store(actions + index, action, (step < STEPS) & (outputs[None, :] < ACT))
        errors += tl.where(real, term, 0.0)
    tl.store(error + window, tl.sum(errors) / total(lengths, WINDOWS))


@triton.jit
def action_backward(
    x: tl.tensor, weight: tl.tensor, logged: tl.tensor, lengths: tl.tensor, actions: tl.tensor,
    d_actions: tl.tensor, d_error: tl.tensor, d_error_stride: int, d_x: tl.tensor,
    weight_grad: tl.tensor, bias_grad: tl.tensor, shard_stride: int,
    WINDOWS: tl.constexpr, STEPS: tl.constexpr, ACT: tl.constexpr, BLOCK_A: tl.constexpr,
    BOUNDS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:  # fmt: skip
    outputs = tl.arange(0, BLOCK_A)
    cols = (tl.program_id(1) * COLS + tl.arange(0, COLS))[None, :]
    cells = outputs[:, None] * WIDTH + cols
    known = (outputs[:, None] < ACT) & (cols < WIDTH)
    w = tl.load(weight + cells, known, 0.0)
    per_step = 1 / total(lengths, WINDOWS)
    d_weight = tl.zeros([BLOCK_A, COLS], tl.float32)
    d_bias = tl.zeros([BLOCK_A], tl.float32)
    for turn in range(TURNS):
        tile = turn * tl.num_programs(0) + tl.program_id(0)
        rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
        window = rows // STEPS
        exists = window < WINDOWS
        index = rows * ACT + outputs[None, :]
        is_action = exists & (outputs[None, :] < ACT)
        action = tl.load(actions + index, is_action, 0.0)
        real = is_action & (rows % STEPS < tl.load(lengths + window, exists, 0))
        target = tl.load(logged + index, real, 0.0)
        share = tl.load(d_error + window * d_error_stride, exists, 0.0) * per_step
        d_action = tl.zeros_like(action)
        if d_actions is not None:
            d_action = tl.load(d_actions + index, is_action, 0.0)
        d_z = (tl.where(real, 2 * (action - target) * share, 0.0) + d_action) * (
            1 - action * action
        )
        for group in tl.static_range(len(BOUNDS) - 1):
            own = _in_choice(outputs, BOUNDS, group)
            weight_of_row = tl.sum(tl.where(own, target, 0.0), 1)[:, None]
            mean = tl.sum(tl.where(own, action * d_action, 0.0), 1)[:, None]
            of_error = (weight_of_row * action - target) * share
            d_z = tl.where(own, action * (d_action - mean) + of_error, d_z)
        inside = exists & (cols < WIDTH)
        tl.store(d_x + rows * WIDTH + cols, tl.dot(d_z, w, input_precision="ieee"), inside)
        inputs = tl.load(x + rows * WIDTH + cols, inside, 0.0)
        d_weight = tl.dot(tl.trans(d_z), inputs, d_weight, input_precision="ieee")
        d_bias += tl.sum(d_z, 0)
    if weight_grad is not None:
        tl.store(weight_grad + tl.program_id(0) * shard_stride + cells, d_weight, known)
        if tl.program_id(1) == 0:
            store_shard(bias_grad, shard_stride, outputs, d_bias, ACT)


def _sizes(x: Tensor, head: Head, batch: Batch) -> dict[str, Any]:
    windows, steps, action_dim = batch.actions.shape
    return {
        "WINDOWS": windows,
        "STEPS": steps,
        "ACT": action_dim,
        "BLOCK_A": block(action_dim),
        "BOUNDS": tuple(itertools.accumulate(head.choices, initial=action_dim - sum(head.choices))),
        "WIDTH": x.shape[2],
        "ROWS": TILE_ROWS,
        "COLS": COLUMNS,
    }


class ActionHeadKernels(Launcher):
    def action_forward(
        self, x: Tensor, head: Head, batch: Batch, actions: Tensor, error: Tensor
    ) -> None:
        self.launch(
            action_forward, (len(x),),
            x, head.weight.value, head.bias.value, batch.actions, batch.lengths, actions, error,
            **_sizes(x, head, batch),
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
        windows, steps, width = x.shape
        self.launch(
            action_backward, (self.shards, triton.cdiv(width, COLUMNS)),
            x, head.weight.value, batch.actions, batch.lengths, actions,
            d_actions, d_error, d_error.stride(0), d_x,
            head.weight.grad, head.bias.grad, shard_stride(head.bias),
            **_sizes(x, head, batch), TURNS=self.turns(triton.cdiv(windows * steps, TILE_ROWS)),
        )  # fmt: skip
