"""x -> middle -> y through one block, keeping what a backward pass will need."""

import triton
import triton.language as tl

from cdt_fast.ops.triton.common import layer_norm
from cdt_fast.ops.triton.layer.tiles import (
    DOWN,
    HIDDEN,
    INPUTS,
    MIXED,
    NORMED_1,
    NORMED_2,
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
    vector,
)


@triton.jit(do_not_specialize=["tokens", "first", "stride", "is_last", "site"])
def layer_forward(
    x: tl.tensor, middle: tl.tensor, y: tl.tensor, out: tl.tensor,
    tiles: tl.tensor, vectors: Vectors, inputs: tl.tensor, qkv: tl.tensor, softmax: tl.tensor,
    tokens: int, first: int, stride: int, is_last: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    TRAINED: tl.constexpr, T: tl.constexpr, W: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """`inputs`, `qkv` and `softmax` are None if no backward pass follows.

    The last block also writes `out`: the tokens that are read, through the last LayerNorm. That is
    decided at run time, so that one compiled kernel serves all blocks.
    """
    operand: tl.constexpr = tiles.dtype.element_ty
    cols = tl.arange(0, W)

    normed = layer_norm(load_rows(x, tokens, W, T, W), vectors.attention_norm, cols, W).to(operand)
    if TRAINED:
        store_rows(inputs + NORMED_1 * W, tokens, INPUTS * W, normed)
    scores = tl.zeros([T, T], tl.float32)
    fence(HOPPER)
    for at in range(0, W, CHUNK):
        q = to_chunk(normed, tiles + Q * W * W, at, CHUNK, PRECISION)
        q = (q + vector(vectors.qv_bias + at, CHUNK)).to(operand)
        k = to_chunk(normed, tiles + K * W * W, at, CHUNK, PRECISION).to(operand)
        if qkv is not None:
            store_rows(qkv + Q * W + at, tokens, 3 * W, q)
            store_rows(qkv + K * W + at, tokens, 3 * W, k)
        scores = tl.dot(q, tl.trans(k), scores, input_precision=PRECISION)

    causal = tl.arange(0, T)[None, :] <= tl.arange(0, T)[:, None]
    scores = tl.where(causal, scores * W**-0.5, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights *= 1 / tl.sum(weights, 1)[:, None]
    if softmax is not None:
        store_rows(softmax, tokens, T, weights)
    kept = dropped(weights, tokens, tokens, stride, clock, site + 1, THRESHOLD, GAIN).to(operand)

    branch = tl.zeros([T, W], tl.float32)
    fence(HOPPER)
    for at in range(0, W, CHUNK):
        v = to_chunk(normed, tiles + V * W * W, at, CHUNK, PRECISION)
        v = (v + vector(vectors.qv_bias + W + at, CHUNK)).to(operand)
        if qkv is not None:
            store_rows(qkv + V * W + at, tokens, 3 * W, v)
        mixed = tl.dot(kept, v, input_precision=PRECISION).to(operand)
        if TRAINED:
            store_rows(inputs + MIXED * W + at, tokens, INPUTS * W, mixed)
        branch = from_chunk(branch, mixed, tiles + OUT * W * W, at, PRECISION)
    branch += vector(vectors.out_bias, W)
    branch = dropped(branch, W, tokens, stride, clock, site + 2, THRESHOLD, GAIN)
    store_rows(middle, tokens, W, load_rows(x, tokens, W, T, W) + branch)

    tl.debug_barrier()  # the stream waits in memory, not in registers, and changes threads there
    normed = layer_norm(load_rows(middle, tokens, W, T, W), vectors.mlp_norm, cols, W).to(operand)
    if TRAINED:
        store_rows(inputs + NORMED_2 * W, tokens, INPUTS * W, normed)
    branch = tl.zeros([T, W], tl.float32)
    fence(HOPPER)
    for at in range(0, 4 * W, CHUNK):
        hidden = to_chunk(normed, tiles + UP * W * W, at, CHUNK, PRECISION)
        hidden += vector(vectors.up_bias + at, CHUNK)
        hidden = tl.where(hidden < 0, 0.0, hidden).to(operand)  # unlike a maximum, keeps a NaN
        if inputs is not None:
            store_rows(inputs + HIDDEN * W + at, tokens, INPUTS * W, hidden)
        branch = from_chunk(branch, hidden, tiles + DOWN * W * W, at, PRECISION)
    branch += vector(vectors.down_bias, W)
    branch = dropped(branch, W, tokens, stride, clock, site + 3, THRESHOLD, GAIN)
    stream = load_rows(middle, tokens, W, T, W) + branch
    store_rows(y, tokens, W, stream)

    if is_last:
        cells, is_read = read_cells(out, tokens, first, stride, T, W)
        tl.store(cells, layer_norm(stream, vectors.last_norm, cols, W), is_read)
