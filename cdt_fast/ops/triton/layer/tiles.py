"""Where the layer kernels keep things, and how a program reaches its own part."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cdt_fast.ops.triton.common import keep_factor

# A block's matrices are twelve W x W tiles. The MLP's two have four each.
Q, K, V, OUT, UP, DOWN, TILES = map(tl.constexpr, (0, 1, 2, 3, 4, 8, 12))
# A token's row of `inputs`, in units of W: what each matrix was multiplied with.
NORMED_1, MIXED, NORMED_2, HIDDEN, INPUTS = map(tl.constexpr, (0, 1, 2, 3, 7))
# Its row of `deltas` has the gradient of each tile's product, up to the first tile of DOWN.
DELTAS = tl.constexpr(9)
# A sequence's row of `norm_sums`: the gain and shift of the block's two LayerNorms and the last.
NORM_1, NORM_2, LAST_NORM, NORM_SUMS = map(tl.constexpr, (0, 2, 4, 6))


class Vectors(NamedTuple):
    """A block's small weights, as tensors at a launch and as pointers in a kernel."""

    attention_norm: Any
    qv_bias: Any
    out_bias: Any
    mlp_norm: Any
    up_bias: Any
    down_bias: Any
    last_norm: Any


@triton.jit
def sequence_start(tokens: int, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * tokens * STRIDE


@triton.jit
def load_rows(
    base: tl.tensor, tokens: int, STRIDE: tl.constexpr, T: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """[T, COLS] of this program's sequence, zero past its tokens."""
    rows = tl.arange(0, T)[:, None]
    base += sequence_start(tokens, STRIDE)
    return tl.load(base + rows * STRIDE + tl.arange(0, COLS)[None, :], rows < tokens, 0.0)


@triton.jit
def store_rows(base: tl.tensor, tokens: int, STRIDE: tl.constexpr, tile: tl.tensor) -> None:
    rows = tl.arange(0, tile.shape[0])[:, None]
    base += sequence_start(tokens, STRIDE)
    tl.store(base + rows * STRIDE + tl.arange(0, tile.shape[1])[None, :], tile, rows < tokens)


@triton.jit
def read_cells(
    base: tl.tensor, tokens: int, first: int, stride: int, T: tl.constexpr, W: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each token, its row in a tensor that has only the tokens read, and whether it has one."""
    rows = tl.arange(0, T)[:, None]
    base += sequence_start(tokens // stride, W)
    is_read = (rows < tokens) & (rows % stride == first)
    return base + rows // stride * W + tl.arange(0, W)[None, :], is_read


@triton.jit
def vector(base: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    return tl.load(base + tl.arange(0, COLS))[None, :]


@triton.jit
def fence(HOPPER: tl.constexpr) -> None:
    """Goes before each loop of products, whose buffers were just scratch for ordinary stores.

    Hopper's tensor cores read shared memory by another path, and Triton 3.6 does not order the two.
    """
    if HOPPER:
        code: tl.constexpr = "fence.proxy.async.shared::cta; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def to_chunk(
    x: tl.tensor, tiles: tl.tensor, at: int, CHUNK: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """[T, W] -> [T, CHUNK]: the outputs from `at` on, of tiles that share their input."""
    W: tl.constexpr = x.shape[1]
    block = tl.load(tiles + at * W + tl.arange(0, W)[:, None] + tl.arange(0, CHUNK)[None, :] * W)
    return tl.dot(x, block, input_precision=PRECISION)


@triton.jit
def from_chunk(
    total: tl.tensor, x: tl.tensor, tiles: tl.tensor, at: int, PRECISION: tl.constexpr
) -> tl.tensor:
    """Adds to [T, W] what the inputs from `at` on give, in tiles that share their output."""
    W: tl.constexpr = total.shape[1]
    tiles += at + at // W * (W * W - W)  # past each tile that is done
    block = tl.load(tiles + tl.arange(0, x.shape[1])[:, None] + tl.arange(0, W)[None, :] * W)
    return tl.dot(x, block, total, input_precision=PRECISION)


@triton.jit
def dropped(
    x: tl.tensor, width: int, tokens: int, stride: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where one token in `stride` is read, the masks number only those."""
    rows = (tl.program_id(0) * tokens + tl.arange(0, x.shape[0])) // stride
    index = rows[:, None] * width + tl.arange(0, x.shape[1])[None, :]
    return x * keep_factor(index, clock, site, THRESHOLD, GAIN)


@triton.jit
def pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`pointers[index]`, for an index known only at run time. All are aligned to 16 bytes."""
    address = tl.zeros([], tl.int64)
    for i in tl.static_range(len(pointers)):  # a sum, so that each argument is read by its name
        address += tl.where(index == i, pointers[i].to(tl.int64), 0)
    return tl.multiple_of(address.to(pointers[0].dtype), 16)


@triton.jit
def row_stride(tile: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Of a tile within its own matrix. The tiles of DOWN lie side by side."""
    return tl.where(tile % TILES < DOWN, 1, 4) * W


@triton.jit
def pack_weights(
    sources: tl.tuple, packed: tl.tensor, transposed: tl.tensor,
    W: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Copies each tile, in the operands' type. Hopper wants TF32 contiguous along each sum."""
    tile = tl.program_id(0)
    rows, cols = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, W)[None, :]
    strip = tl.load(pick(sources, tile) + rows * row_stride(tile, W) + cols)
    strip = strip.to(packed.dtype.element_ty)
    tl.store(packed + tile * W * W + rows * W + cols, strip)
    if transposed is not None:
        tl.store(transposed + tile * W * W + rows + cols * W, strip)
