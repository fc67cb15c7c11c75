"""The gradients of a trunk's weights, in one launch.

The tokens are cut into a few splits. A program sums one split, in order, into a tile that it alone
writes, and the optimiser adds the splits. So there are no atomics, and a result repeats exactly.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cdt_fast.ops.triton.embed import step_gradient
from cdt_fast.ops.triton.layer.tiles import (
    DELTAS,
    DOWN,
    HIDDEN,
    INPUTS,
    MIXED,
    NORM_SUMS,
    NORMED_1,
    NORMED_2,
    OUT,
    TILES,
    UP,
    K,
    pick,
    row_stride,
)


class Grads(NamedTuple):
    """Each is [splits, ...], with one stride between splits."""

    tiles: tuple[Any, ...]  # twelve for each block
    biases: tuple[Any, ...]  # of each tile's outputs; any tensor where a tile has none
    norms: tuple[Any, ...]  # two for each block, then the last
    inputs: Any
    time: Any


@triton.jit
def _share(COUNT: tl.constexpr, SHARE: tl.constexpr, at: int, CHUNK: tl.constexpr) -> tl.tuple:
    """The next CHUNK of this split's rows, and which of them exist; both [CHUNK, 1]."""
    rows = (tl.program_id(0) * SHARE + at + tl.arange(0, CHUNK))[:, None]
    return rows, rows < COUNT


@triton.jit
def _tile_gradient(
    inputs: tl.tensor, deltas: tl.tensor, grads: Grads, split: tl.tensor, index: tl.tensor,
    ROWS: tl.constexpr, SHARE: tl.constexpr, W: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tile, cols = index % TILES, tl.arange(0, W)
    source = tl.where(tile < OUT, NORMED_1, tl.where(tile < UP, MIXED, NORMED_2))
    source = tl.where(tile < DOWN, source, HIDDEN + tile - DOWN)
    start = (index // TILES).to(tl.int64) * ROWS + tl.program_id(0) * SHARE
    inputs += (start * INPUTS + source) * W
    deltas += (start * DELTAS + tl.minimum(tile, DOWN)) * W
    chunk = tl.arange(0, CHUNK)[:, None]

    # The bias is a weight on an input of 1, so tensor cores sum its gradient too.
    ones = tl.full([CHUNK, 16], 1, tl.float32).to(deltas.dtype.element_ty)
    d_bias = tl.zeros([W, 16], tl.float32)
    d_tile = tl.zeros([W, W], tl.float32)
    for at in range(0, SHARE, CHUNK):
        _, exists = _share(ROWS, SHARE, at, CHUNK)
        left = tl.trans(tl.load(deltas + chunk * (DELTAS * W) + cols[None, :], exists, 0.0))
        right = tl.load(inputs + chunk * (INPUTS * W) + cols[None, :], exists, 0.0)
        d_tile = tl.dot(left, right, d_tile, input_precision=PRECISION)
        d_bias = tl.dot(left, ones, d_bias, input_precision=PRECISION)
        deltas += CHUNK * DELTAS * W
        inputs += CHUNK * INPUTS * W

    cells = cols[:, None] * row_stride(tile, W) + cols[None, :]
    tl.store(pick(grads.tiles, index) + split + cells, d_tile)
    if (tile != K) & (tile <= DOWN):
        tl.store(pick(grads.biases, index) + split + cols, tl.sum(d_bias, 1) / 16)


@triton.jit
def _feature_gradient(
    features: tl.tensor, d_raw: tl.tensor, grad: tl.tensor, index: tl.tensor,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, SHARE: tl.constexpr, W: tl.constexpr,
    SIDE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """SIDE rows of the embedding's matrix."""
    own, cols = index * SIDE + tl.arange(0, SIDE), tl.arange(0, W)[None, :]
    d_table = tl.zeros([SIDE, W], tl.float32)
    for at in range(0, SHARE, 32):
        rows, exists = _share(ROWS, SHARE, at, 32)
        known = exists & (own[None, :] < FEATURES)
        left = tl.load(features + rows * FEATURES + own[None, :], known, 0.0)
        right = tl.load(d_raw + rows * W + cols, exists, 0.0)
        d_table = tl.dot(tl.trans(left), right, d_table, input_precision=PRECISION)
    tl.store(grad + own[:, None] * W + cols, d_table, own[:, None] < FEATURES)


@triton.jit
def _window(
    first_steps: tl.tensor, windows: int, SEQUENCES: tl.constexpr, SHARE: tl.constexpr, at: int,
    STEPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This split's next sequence, its first step, and its count of steps: 0 if there is none."""
    sequence = tl.program_id(0) * SHARE + at
    first = tl.load(first_steps + sequence % windows)
    return sequence, first, tl.where(sequence < SEQUENCES, STEPS, 0)


@triton.jit
def _time_gradient(
    first_steps: tl.tensor, d_raw: tl.tensor, grad: tl.tensor, index: tl.tensor, windows: int,
    TIMES: tl.constexpr, SEQUENCES: tl.constexpr, SHARE: tl.constexpr, STEPS: tl.constexpr,
    KINDS: tl.constexpr, W: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """SIDE rows of the time table, each of which gathers its own step of every sequence.

    Not a product with one-hot rows: Triton 3.6 would rewrite those while Hopper still reads them.
    """
    tl.static_assert(STEPS <= SIDE)
    own, cols = index * SIDE + tl.arange(0, SIDE), tl.arange(0, W)
    sums = tl.zeros([SIDE, W], tl.float32)
    if index == (TIMES - 1) // SIDE:  # the last row also serves all later steps
        for at in range(SHARE):
            sequence, first, steps = _window(first_steps, windows, SEQUENCES, SHARE, at, STEPS)
            step = tl.arange(0, SIDE)
            wanted = (first + step >= TIMES) & (step < steps)
            sums += step_gradient(d_raw, sequence, step, wanted, cols, STEPS, KINDS, W)
        sums = tl.where(own[:, None] == TIMES - 1, tl.sum(sums, 0)[None, :], 0.0)
    for at in range(SHARE):
        sequence, first, steps = _window(first_steps, windows, SEQUENCES, SHARE, at, STEPS)
        wanted = (own >= first) & (own < first + steps)
        sums += step_gradient(d_raw, sequence, own - first, wanted, cols, STEPS, KINDS, W)
    tl.store(grad + own[:, None] * W + cols[None, :], sums, own[:, None] < TIMES)


@triton.jit
def _norm_gradient(
    norm_sums: tl.tensor, grads: Grads, split: tl.tensor, index: tl.tensor,
    SEQUENCES: tl.constexpr, SHARE: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    layer = tl.minimum(index // 2, len(grads.norms) // 2 - 1)
    cols = tl.arange(0, 2 * W)
    norm_sums += (layer * SEQUENCES * NORM_SUMS + 2 * (index - 2 * layer)) * W
    sums = tl.zeros([16, 2 * W], tl.float32)
    for at in range(0, SHARE, 16):
        rows, exists = _share(SEQUENCES, SHARE, at, 16)
        sums += tl.load(norm_sums + rows * (NORM_SUMS * W) + cols[None, :], exists, 0.0)
    tl.store(pick(grads.norms, index) + split + cols, tl.sum(sums, 0))


@triton.jit
def weight_gradients(
    inputs: tl.tensor, deltas: tl.tensor, norm_sums: tl.tensor,
    features: tl.tensor, first_steps: tl.tensor, d_raw: tl.tensor,
    grads: Grads, split_stride: int, windows: int,
    SEQUENCES: tl.constexpr, TOKENS: tl.constexpr, KINDS: tl.constexpr,
    FEATURES: tl.constexpr, TIMES: tl.constexpr, SPLITS: tl.constexpr,
    W: tl.constexpr, FEATURE_SIDE: tl.constexpr, TIME_SIDE: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (splits, parts): the blocks' tiles, the embedding's two tables, the norms."""
    ROWS: tl.constexpr = SEQUENCES * TOKENS
    SHARE: tl.constexpr = (ROWS + SPLITS * CHUNK - 1) // (SPLITS * CHUNK) * CHUNK
    AT_FEATURES: tl.constexpr = len(grads.tiles)
    AT_TIMES: tl.constexpr = AT_FEATURES + (FEATURES + FEATURE_SIDE - 1) // FEATURE_SIDE
    AT_NORMS: tl.constexpr = AT_TIMES + (TIMES + TIME_SIDE - 1) // TIME_SIDE
    split, part = tl.program_id(0).to(tl.int64) * split_stride, tl.program_id(1)
    if part < AT_FEATURES:
        _tile_gradient(inputs, deltas, grads, split, part, ROWS, SHARE, W, CHUNK, PRECISION)
    elif part < AT_TIMES:
        _feature_gradient(
            features, d_raw, grads.inputs + split, part - AT_FEATURES,
            FEATURES, ROWS, SHARE, W, FEATURE_SIDE, PRECISION,
        )  # fmt: skip
    elif part < AT_NORMS:
        _time_gradient(
            first_steps, d_raw, grads.time + split, part - AT_TIMES, windows, TIMES,
            SEQUENCES, (SEQUENCES + SPLITS - 1) // SPLITS, TOKENS // KINDS, KINDS, W, TIME_SIDE,
        )  # fmt: skip
    else:
        EACH: tl.constexpr = (SEQUENCES + SPLITS * 16 - 1) // (SPLITS * 16) * 16
        _norm_gradient(norm_sums, grads, split, part - AT_NORMS, SEQUENCES, EACH, W)
