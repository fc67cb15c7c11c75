"""Matrix products on a CPU, from the fastest library at hand."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdt_fast import _C
from cdt_fast.ops.cpu import tape

MIN_ROWS_PER_SHARD = 16  # below this, a thread would spend its time packing the weights
# Acting on one observation makes such products, where a call through PyTorch outweighs the work.
FEW_ROWS, FEW_PRODUCTS = 64, 2**20


@functools.cache
def _mkl() -> tuple[int, ...] | None:
    """The addresses of sgemm and of its limit on threads, in the MKL that PyTorch has loaded."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        functions = library.sgemm_, library.MKL_Set_Num_Threads_Local
    except (OSError, AttributeError):
        return None
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def libraries() -> list[str]:
    """Those that this build of PyTorch has."""
    found = {"mm": True, "mkl": _mkl(), "onednn": torch.backends.mkldnn.is_available()}
    return [name for name, available in found.items() if available]


def has_bf16() -> bool:
    """In hardware; elsewhere it is emulated, slower than fp32."""
    features = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.backends.mkldnn.is_available() and features


def default_library() -> str:
    """By the kind of processor, not by a timing, so that one machine always chooses alike.

    MKL leaves AVX-512 unused on AMD's processors. There oneDNN is over twice as fast; elsewhere it
    is no faster, and its results must be copied into place.
    """
    mkl_is_slow = _C.IS_AMD and "avx512" in _C.SIMD_LEVELS
    ranking = ("onednn", "mkl", "mm") if mkl_is_slow else ("mkl", "mm")
    return next(name for name in ranking if name in libraries())


def _mm(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    out.addmm_(a, b) if add else torch.mm(a, b, out=out)


def _onednn(a: Tensor, b_transposed: Tensor, out: Tensor, add: bool) -> None:
    product = torch.ops.mkldnn._linear_pointwise.default(a, b_transposed, None, "none", [], "")
    (out.add_ if add else out.copy_)(product)


def _bf16(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    (out.add_ if add else out.copy_)(torch.mm(a.bfloat16(), b.bfloat16()))


def _matrix(x: Tensor) -> tuple[int, int, bool]:
    transposed = x.stride(1) != 1
    length = x.shape[0 if transposed else 1]  # a lone row's stride may be anything
    return x.data_ptr(), max(*x.stride(), length), transposed


def multiply(
    library: str, native: Any, shards: int, a: Tensor, b: Tensor, out: Tensor, add: bool
) -> None:
    """out = a @ b, or out += a @ b. `library` may also be "bf16"; `native` is a SIMD level."""
    (m, k), n = a.shape, b.shape[1]
    is_tiny = a.stride(1) == 1 and m <= FEW_ROWS and m * n * k <= FEW_PRODUCTS
    if is_tiny and library == "onednn":
        library = "mkl" if _mkl() else "mm"
    if library == "mkl":
        shards = 1 if is_tiny else shards
        product = shards, _mkl(), m, n, k, _matrix(a), _matrix(b), out.data_ptr()
        if is_tiny or (a.stride(1) == 1 and m >= MIN_ROWS_PER_SHARD * shards):
            return tape.run(native.matmul_by_rows, *product, max(out.stride(0), n), add)
        is_weight_gradient = a.stride(0) == b.stride(1) == 1 and out.is_contiguous() and not add
        if is_weight_gradient and a.stride(1) > 1 and k >= MIN_ROWS_PER_SHARD * shards:
            partials = tape.empty(max(shards - 1, 1), m, n)
            return tape.run(native.matmul_by_sum, *product, partials.data_ptr())
    if library == "onednn":
        if not (b.is_contiguous() or b.T.is_contiguous()):  # gaps would take a far slower path
            tape.run(Tensor.copy_, packed := tape.empty(k, n), b)
            b = packed
        return tape.run(_onednn, a, b.T, out, add)
    return tape.run(_bf16 if library == "bf16" else _mm, a, b, out, add)
