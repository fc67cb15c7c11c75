"""The reward model's head with Eq. 1's squared error and hinge, or with Eq. 2's mean reward.

FIT chooses Eq. 1. With COPIES == 2, sequence B + b is window b with generated actions.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops.interface import Batch, Head
from cdt_fast.ops.triton.common import load_vector, store_shard, total
from cdt_fast.ops.triton.launcher import Launcher, shard_stride


@triton.jit
def _estimate(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, rewards: tl.tensor,
    rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    cols = tl.arange(0, COLS)
    inside = exists[:, None] & (cols[None, :] < WIDTH)
    tile = tl.load(x + rows[:, None] * WIDTH + cols[None, :], inside, 0.0)
    estimate = tl.sum(tile * load_vector(weight, cols, WIDTH), 1) + tl.load(bias)
    tl.store(rewards + rows, estimate, mask=exists)
    return estimate


@triton.jit
def reward_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor, lengths: tl.tensor,
    rewards: tl.tensor, shares: tl.tensor,
    FIT: tl.constexpr, COPIES: tl.constexpr, WINDOWS: tl.constexpr, STEPS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    window = tl.program_id(0)
    terms = tl.zeros([ROWS], tl.float32)
    hinges = tl.zeros([ROWS], tl.float32)
    for first in range(0, STEPS, ROWS):
        step = first + tl.arange(0, ROWS)
        rows = window * STEPS + step
        real = step < tl.load(lengths + window)
        estimate = _estimate(x, weight, bias, rewards, rows, step < STEPS, WIDTH, COLS)
        if FIT:
            miss = estimate - tl.load(targets + rows, real, 0.0)
            terms += tl.where(real, miss * miss, 0.0)
        else:
            terms += tl.where(real, estimate, 0.0)
        if COPIES == 2:
            rows += WINDOWS * STEPS
            excess = _estimate(x, weight, bias, rewards, rows, step < STEPS, WIDTH, COLS) - estimate
            hinges += tl.where(~real | (excess < 0), 0.0, excess)
    count = total(lengths, WINDOWS)
    tl.store(shares + window, tl.sum(terms, 0) / count)
    tl.store(shares + WINDOWS + window, tl.sum(hinges, 0) / count)


@triton.jit
def reward_backward(
    x: tl.tensor, weight: tl.tensor, targets: tl.tensor, lengths: tl.tensor, rewards: tl.tensor,
    d_term: tl.tensor, term_stride: int, d_hinges: tl.tensor, hinge_stride: int, d_x: tl.tensor,
    weight_grad: tl.tensor, bias_grad: tl.tensor, shard_stride: int,
    FIT: tl.constexpr, COPIES: tl.constexpr, WINDOWS: tl.constexpr, STEPS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, TURNS: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.arange(0, COLS)
    count = total(lengths, WINDOWS)
    d_weight = tl.zeros([COLS], tl.float32)
    d_bias = tl.zeros([ROWS], tl.float32)
    for turn in range(TURNS):
        rows = (turn * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
        exists = rows < COPIES * WINDOWS * STEPS
        logged_rows = rows % (WINDOWS * STEPS)
        window = logged_rows // STEPS
        d_reward = tl.load(d_term + window * term_stride)
        if FIT:
            logged = tl.load(rewards + logged_rows)
            d_reward *= 2 * (logged - tl.load(targets + logged_rows))
            if COPIES == 2:
                d_hinge = tl.load(d_hinges + window * hinge_stride)
                # Strictly above: like ReLU's, the hinge's gradient is 0 at a tie.
                above = tl.load(rewards + WINDOWS * STEPS + logged_rows) > logged
                d_hinge = tl.where(above, d_hinge, 0.0)
                d_reward = tl.where(rows == logged_rows, d_reward - d_hinge, d_hinge)
        real = exists & (logged_rows % STEPS < tl.load(lengths + window))
        d_reward = tl.where(real, d_reward / count, 0.0)

        index = rows[:, None] * WIDTH + cols[None, :]
        inside = exists[:, None] & (cols[None, :] < WIDTH)
        tl.store(d_x + index, d_reward[:, None] * load_vector(weight, cols, WIDTH), inside)
        d_weight += tl.sum(d_reward[:, None] * tl.load(x + index, inside, 0.0), 0)
        d_bias += d_reward
    if weight_grad is not None:
        store_shard(weight_grad, shard_stride, cols, d_weight, WIDTH)
        tl.store(bias_grad + tl.program_id(0) * shard_stride, tl.sum(d_bias, 0))


def _mode(x: Tensor, batch: Batch, fit: bool) -> dict[str, Any]:
    windows, steps = batch.rewards.shape
    return {
        "FIT": fit,
        "COPIES": len(x) // windows,
        "WINDOWS": windows,
        "STEPS": steps,
    }


class RewardHeadKernels(Launcher):
    def reward_forward(
        self, x: Tensor, head: Head, batch: Batch, fit: bool, rewards: Tensor, shares: Tensor
    ) -> None:
        self.launch(
            reward_forward, (len(batch.lengths),),
            x, head.weight.value, head.bias.value, batch.rewards, batch.lengths, rewards, shares,
            **_mode(x, batch, fit), **self.row_tiles(*x.shape[1:])[1],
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
        tiles, sizes = self.row_tiles(rewards.numel(), x.shape[2])
        self.launch(
            reward_backward, (self.shards,),
            x, head.weight.value, batch.rewards, batch.lengths, rewards,
            d_term, d_term.stride(0), d_hinge, d_hinge.stride(0), d_x,
            head.weight.grad, head.bias.grad, shard_stride(head.bias),
            **_mode(x, batch, fit), **sizes, TURNS=self.turns(tiles),
        )  # fmt: skip
