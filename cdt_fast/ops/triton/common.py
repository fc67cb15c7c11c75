"""Device functions that several kernels use.

Loop bounds are compile-time constants everywhere, and tanh is spelled out, because the interpreter
of Triton 3.6 has neither run-time bounds nor libdevice.
"""

import triton
import triton.language as tl

from cdt_fast.ops import interface

NORM_EPSILON = tl.constexpr(interface.NORM_EPSILON)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def keep_factor(
    index: tl.tensor, clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr
) -> tl.tensor:
    """What dropout multiplies each element by. The bits are those of `ops.stream`."""
    if clock is None:
        factor = 1.0
    else:
        seed, step = tl.load(clock).to(tl.uint32), tl.load(clock + 1).to(tl.uint32)
        key = _mix(_mix(_mix(seed) + step) + tl.cast(site, tl.uint32))
        bits = _mix(index.to(tl.uint32) * 0x9E3779B9 + key)
        factor = tl.where((bits >> 8) >= THRESHOLD, GAIN, 0.0)
    return factor


@triton.jit
def load_vector(vector: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, COLS], zero past the width."""
    return tl.load(vector + cols, mask=cols < WIDTH, other=0.0)[None, :]


@triton.jit
def store_shard(
    grad: tl.tensor, shard_stride: int, cols: tl.tensor, value: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Write the partial gradient [COLS] of the shard that is this program's first index."""
    tl.store(grad + tl.program_id(0) * shard_stride + cols, value, mask=cols < WIDTH)


@triton.jit
def _standardise(x: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(cols[None, :] < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + NORM_EPSILON)[:, None]
    return centred * scale, scale


@triton.jit
def layer_norm(x: tl.tensor, norm: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[ROWS, COLS], zero past the width on the way in and out."""
    unit, _ = _standardise(x, cols, WIDTH)
    return unit * load_vector(norm, cols, WIDTH) + load_vector(norm + WIDTH, cols, WIDTH)


@triton.jit
def layer_norm_backward(
    x: tl.tensor, d_y: tl.tensor, norm: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gradients of x, gain and shift. The statistics cost less to redo than to load."""
    unit, scale = _standardise(x, cols, WIDTH)
    d_unit = d_y * load_vector(norm, cols, WIDTH)
    mean = (tl.sum(d_unit, 1)[:, None] + unit * tl.sum(d_unit * unit, 1)[:, None]) / WIDTH
    d_x = tl.where(cols[None, :] < WIDTH, (d_unit - mean) * scale, 0.0)
    return d_x, tl.sum(d_y * unit, 0), tl.sum(d_y, 0)


@triton.jit
def total(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The float32 sum of a short array, in a fixed order."""
    sums = tl.zeros([256], tl.float32)
    for start in range(0, COUNT, 256):
        index = start + tl.arange(0, 256)
        sums += tl.load(values + index, mask=index < COUNT, other=0).to(tl.float32)
    return tl.sum(sums, 0)
