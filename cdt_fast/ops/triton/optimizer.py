"""Gradient norm, clip and AdamW over a network's flat buffers, and the α update."""

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops import interface
from cdt_fast.ops.interface import AdamState, Dual, Schedule
from cdt_fast.ops.triton.common import total
from cdt_fast.ops.triton.launcher import TILE, Launcher

BETA1, BETA2 = tl.constexpr(interface.BETA1), tl.constexpr(interface.BETA2)
ADAM_EPSILON = tl.constexpr(interface.ADAM_EPSILON)
CLIP_EPSILON = tl.constexpr(interface.CLIP_EPSILON)


@triton.jit
def gradient_squares(
    grads: tl.tensor, shards: tl.tensor, splits: tl.tensor, squares: tl.tensor,
    size: int, vector_size: int, VECTOR_TILES: tl.constexpr, SHARDS: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile's sum of squares. On the way it adds shards and splits up, into `grads`."""
    tile = tl.program_id(0)
    if tile < VECTOR_TILES:
        cols = tile * COLS + tl.arange(0, COLS)
        rows = tl.arange(0, ROWS)[:, None]
        inside = (rows < SHARDS) & (cols[None, :] < vector_size)
        summed = tl.sum(tl.load(shards + rows * vector_size + cols[None, :], inside, 0.0), 0)
        tl.store(grads + cols, summed, mask=cols < vector_size)
        tl.store(squares + tile, tl.sum(summed * summed, 0))
    else:
        index = vector_size + (tile - VECTOR_TILES) * ROWS * COLS + tl.arange(0, ROWS * COLS)
        if splits is None:
            grad = tl.load(grads + index, mask=index < size, other=0.0)
        else:
            grad = tl.zeros([ROWS * COLS], tl.float32)
            cells = splits + (index - vector_size)
            for _ in tl.static_range(SPLITS):
                grad += tl.load(cells, mask=index < size, other=0.0)
                cells += size - vector_size
            tl.store(grads + index, grad, mask=index < size)
        tl.store(squares + tile, tl.sum(grad * grad, 0))


@triton.jit
def _rates(clock: tl.tensor, table: tl.tensor, table_rows: int) -> tl.tensor:
    return table + 3 * tl.minimum(tl.load(clock + 1), table_rows - 1)


@triton.jit
def _adam(
    grad: tl.tensor, mean: tl.tensor, variance: tl.tensor, rates: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The direction of the step, and the new moments."""
    mean += (1 - BETA1) * (grad - mean)
    variance = BETA2 * variance + (1 - BETA2) * grad * grad
    spread = tl.sqrt(variance) * tl.load(rates + 2) + ADAM_EPSILON
    return mean * tl.load(rates + 1) / spread, mean, variance


@triton.jit
def adamw(
    values: tl.tensor, grads: tl.tensor, means: tl.tensor, variances: tl.tensor,
    squares: tl.tensor, size: int, learning_rate: float, weight_decay: float, clip: float,
    clock: tl.tensor, table: tl.tensor, table_rows: int, SQUARES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    shrink = clip / (tl.sqrt(total(squares, SQUARES)) + CLIP_EPSILON)
    grad = tl.load(grads + index, inside, 0.0) * tl.where(shrink > 1, 1.0, shrink)
    rates = _rates(clock, table, table_rows)
    mean, variance = tl.load(means + index, inside, 0.0), tl.load(variances + index, inside, 0.0)
    direction, mean, variance = _adam(grad, mean, variance, rates)
    rate = learning_rate * tl.load(rates)
    value = tl.load(values + index, inside, 0.0) * (1 - rate * weight_decay) - rate * direction
    tl.store(values + index, value, inside)
    tl.store(means + index, mean, inside)
    tl.store(variances + index, variance, inside)


@triton.jit
def finish_step(
    metrics: tl.tuple, totals: tl.tensor, error_shares: tl.tensor,
    clock: tl.tensor, table: tl.tensor, table_rows: int,
    dual: tl.tensor, threshold: float, learning_rate: float, log_min: float, log_max: float,
    COUNTS: tl.constexpr, ERRORS: tl.constexpr,
) -> None:  # fmt: skip
    """One program of one warp: all threads load each scalar before one of them stores it."""
    if dual is not None:
        error = total(error_shares, ERRORS)
        rates = _rates(clock, table, table_rows)
        direction, mean, variance = _adam(
            threshold - error, tl.load(dual + 2), tl.load(dual + 3), rates
        )
        log_alpha = tl.load(dual + 1) - learning_rate * direction
        log_alpha = tl.minimum(tl.maximum(log_alpha, log_min), log_max)
        tl.store(dual, tl.exp(log_alpha))
        tl.store(dual + 1, log_alpha)
        tl.store(dual + 2, mean)
        tl.store(dual + 3, variance)
    for i in tl.static_range(len(metrics)):
        tl.store(totals + i, tl.load(totals + i) + total(metrics[i], COUNTS[i]))
    tl.store(totals + len(metrics), tl.load(totals + len(metrics)) + 1)
    tl.store(clock + 1, tl.load(clock + 1) + 1)


class OptimizerKernels(Launcher):
    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        size, vector_size = len(state.values), state.shards.shape[1]
        rows = triton.next_power_of_2(self.shards)
        vector_tiles = triton.cdiv(vector_size, TILE // rows)
        squares = self.empty(vector_tiles + triton.cdiv(size - vector_size, TILE))
        self.launch(
            gradient_squares, (len(squares),),
            state.grads, state.shards, state.splits if len(state.splits) else None, squares,
            size, vector_size, VECTOR_TILES=vector_tiles, SHARDS=self.shards,
            SPLITS=len(state.splits), ROWS=rows, COLS=TILE // rows,
        )  # fmt: skip
        self.launch(
            adamw, (triton.cdiv(size, TILE),),
            state.values, state.grads, state.mean, state.variance, squares, size,
            state.learning_rate, state.weight_decay, state.clip, *schedule, len(schedule.table),
            SQUARES=len(squares), BLOCK=TILE,
        )  # fmt: skip

    def finish_step(
        self,
        metrics: tuple[Tensor, ...],
        totals: Tensor,
        constraint: tuple[Tensor, Dual] | None,
        schedule: Schedule,
    ) -> None:
        error, dual = constraint or (None, None)
        self.launch(
            finish_step, (1,),
            metrics, totals, error, *schedule, len(schedule.table),
            *((dual.state, *dual.numbers) if dual else (None, 0.0, 0.0, 0.0, 0.0)),
            COUNTS=tuple(map(len, metrics)), ERRORS=0 if error is None else len(error), num_warps=1,
        )  # fmt: skip
