"""The gradient of a block's input. For its weights' it leaves `deltas` and `norm_sums`."""

import triton
import triton.language as tl

from cdt_fast.ops.triton.common import layer_norm_backward
from cdt_fast.ops.triton.layer.tiles import (
    DELTAS,
    DOWN,
    HIDDEN,
    INPUTS,
    LAST_NORM,
    NORM_1,
    NORM_2,
    NORM_SUMS,
    OUT,
    UP,
    K,
    Q,
    V,
    Vectors,
    dropped,
    fence,
    from_chunk,
    load_rows,
    read_cells,
    store_rows,
    to_chunk,
)


@triton.jit
def _through_norm(
    x: tl.tensor, d_normed: tl.tensor, norm: tl.tensor, norm_sums: tl.tensor, tokens: int,
    PLACE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    W: tl.constexpr = d_normed.shape[1]
    cols = tl.arange(0, W)
    stream = load_rows(x, tokens, W, d_normed.shape[0], W)
    d_x, d_gain, d_shift = layer_norm_backward(stream, d_normed, norm, cols, W)
    if norm_sums is not None:
        sums = norm_sums + (tl.program_id(0) * NORM_SUMS + PLACE) * W + cols
        tl.store(sums, d_gain)
        tl.store(sums + W, d_shift)
    return d_x


@triton.jit(do_not_specialize=["tokens", "first", "stride", "is_last", "site"])
def layer_backward(
    x: tl.tensor, middle: tl.tensor, y: tl.tensor, d_out: tl.tensor,
    tiles: tl.tensor, vectors: Vectors, inputs: tl.tensor, qkv: tl.tensor, softmax: tl.tensor,
    d_stream: tl.tensor, d_middle: tl.tensor, deltas: tl.tensor, norm_sums: tl.tensor,
    tokens: int, first: int, stride: int, is_last: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    T: tl.constexpr, W: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """Turns `d_stream` from y's gradient into x's; the last block begins from `d_out` instead.

    `tiles` are transposed, and `norm_sums` is None for a frozen network. Each barrier lets threads
    read what others have stored.
    """
    operand: tl.constexpr = tiles.dtype.element_ty
    if is_last:
        cells, is_read = read_cells(d_out, tokens, first, stride, T, W)
        d_read = tl.load(cells, is_read, 0.0)
        d_y = _through_norm(y, d_read, vectors.last_norm, norm_sums, tokens, LAST_NORM)
        store_rows(d_stream, tokens, W, d_y)
    tl.debug_barrier()

    d_branch = load_rows(d_stream, tokens, W, T, W)
    d_branch = dropped(d_branch, W, tokens, stride, clock, site + 3, THRESHOLD, GAIN).to(operand)
    if norm_sums is not None:
        store_rows(deltas + DOWN * W, tokens, DELTAS * W, d_branch)
    d_normed = tl.zeros([T, W], tl.float32)
    fence(HOPPER)
    for at in range(0, 4 * W, CHUNK):
        hidden = load_rows(inputs + HIDDEN * W + at, tokens, INPUTS * W, T, CHUNK)
        d_hidden = to_chunk(d_branch, tiles + DOWN * W * W, at, CHUNK, PRECISION)
        d_hidden = tl.where(hidden > 0, d_hidden, 0.0).to(operand)
        if norm_sums is not None:
            store_rows(deltas + UP * W + at, tokens, DELTAS * W, d_hidden)
        d_normed = from_chunk(d_normed, d_hidden, tiles + UP * W * W, at, PRECISION)
    d_x = _through_norm(middle, d_normed, vectors.mlp_norm, norm_sums, tokens, NORM_2)
    store_rows(d_middle, tokens, W, load_rows(d_stream, tokens, W, T, W) + d_x)
    tl.debug_barrier()

    d_branch = load_rows(d_middle, tokens, W, T, W)
    d_branch = dropped(d_branch, W, tokens, stride, clock, site + 2, THRESHOLD, GAIN).to(operand)
    if norm_sums is not None:
        store_rows(deltas + OUT * W, tokens, DELTAS * W, d_branch)
    kept = load_rows(softmax, tokens, T, T, T)
    kept = dropped(kept, tokens, tokens, stride, clock, site + 1, THRESHOLD, GAIN)
    kept_by_key = tl.trans(kept.to(operand))
    d_kept = tl.zeros([T, T], tl.float32)
    fence(HOPPER)
    for at in range(0, W, CHUNK):
        d_mixed = to_chunk(d_branch, tiles + OUT * W * W, at, CHUNK, PRECISION).to(operand)
        v = load_rows(qkv + V * W + at, tokens, 3 * W, T, CHUNK)
        d_kept = tl.dot(d_mixed, tl.trans(v), d_kept, input_precision=PRECISION)
        d_v = tl.dot(kept_by_key, d_mixed, input_precision=PRECISION)
        store_rows(deltas + V * W + at, tokens, DELTAS * W, d_v)

    d_weights = kept * d_kept
    d_scores = d_weights - load_rows(softmax, tokens, T, T, T) * tl.sum(d_weights, 1)[:, None]
    d_scores = (d_scores * W**-0.5).to(operand)
    fence(HOPPER)
    for at in range(0, W, CHUNK):
        k = load_rows(qkv + K * W + at, tokens, 3 * W, T, CHUNK)
        d_q = tl.dot(d_scores, k, input_precision=PRECISION)
        store_rows(deltas + Q * W + at, tokens, DELTAS * W, d_q)
        q = load_rows(qkv + Q * W + at, tokens, 3 * W, T, CHUNK)
        d_k = tl.dot(tl.trans(d_scores), q, input_precision=PRECISION)
        store_rows(deltas + K * W + at, tokens, DELTAS * W, d_k)
    tl.debug_barrier()

    # Reading these back keeps a T x W sum out of the registers in the two loops above.
    d_normed = tl.zeros([T, W], tl.float32)
    fence(HOPPER)
    for at in range(0, 3 * W, CHUNK):
        d_qkv = load_rows(deltas + Q * W + at, tokens, DELTAS * W, T, CHUNK)
        d_normed = from_chunk(d_normed, d_qkv, tiles + Q * W * W, at, PRECISION)
    d_x = _through_norm(x, d_normed, vectors.attention_norm, norm_sums, tokens, NORM_1)
    store_rows(d_stream, tokens, W, load_rows(d_middle, tokens, W, T, W) + d_x)
