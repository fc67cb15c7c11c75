"""Matrix products on a CPU, from the libraries that PyTorch has loaded.

The C++ kernels call oneDNN's microkernel, or MKL's sgemm, by its address. PyTorch exports the first
in `ATen/native/CPUBlas.h`, without a promise to keep it. Those symbols spell out their arguments'
types, so a changed one is missing rather than miscalled. `torch.mm` is always there.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdt_fast import _C
from cdt_fast.ops.cpu import tape

_CPUBLAS = "_ZN2at6native7cpublas"
SYMBOLS = {
    "onednn": (
        f"{_CPUBLAS}6brgemmEllllllbPKfS3_Pfb",
        f"{_CPUBLAS}6brgemmEllllllbPKN3c108BFloat16ES5_Pfb",
        f"{_CPUBLAS}14brgemm_releaseEb",
    ),
    "mkl": ("sgemm_", "MKL_Set_Num_Threads_Local"),
}


@functools.cache
def _addresses(name: str) -> tuple[int, ...]:
    """Empty if this build of PyTorch lacks any."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        functions = [library[symbol] for symbol in SYMBOLS[name]]
    except (OSError, AttributeError):
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def libraries() -> list[str]:
    """Those that can run here, fastest first, so that one machine always chooses alike."""
    mkldnn: Any = torch.backends.mkldnn
    # Without these, the microkernel's entry point hands its work to another library.
    has_microkernel = mkldnn.is_available() and mkldnn.enabled and "avx2" in _C.SIMD_LEVELS
    found = {"onednn": has_microkernel and _addresses("onednn"), "mkl": _addresses("mkl")}
    return [*filter(found.get, found), "mm"]


def has_bf16() -> bool:
    """Whether products in bf16 run natively here."""
    return "onednn" in libraries() and _takes_bf16()


@functools.cache
def _takes_bf16() -> bool:
    return _C.takes_bf16((*_addresses("onednn"), 0, 0))


def entry_points(library: str) -> tuple[int, ...]:
    """`Library` in `csrc/cpu/types.h`."""
    if library == "mkl":
        return 0, 0, 0, *_addresses(library)
    fp32, *for_bf16 = _addresses(library)
    return fp32, *(for_bf16 if _takes_bf16() else (0, 0)), 0, 0


def _mm(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    out.addmm_(a, b) if add else torch.mm(a, b, out=out)


def _matrix(x: Tensor) -> tuple[int, int, bool]:
    transposed = x.stride(1) != 1
    length = x.shape[0 if transposed else 1]  # a lone row's stride may be anything
    return x.data_ptr(), max(*x.stride(), length), transposed


def multiply(
    library: str, native: Any, shards: int, a: Tensor, b: Tensor, out: Tensor, add: bool
) -> None:
    """out = a @ b, or out += a @ b. `native` is a SIMD level."""
    if library == "mm":
        return tape.run(_mm, a, b, out, add)
    (m, k), n = a.shape, b.shape[1]
    operands = m, n, k, _matrix(a), _matrix(b), out.data_ptr(), max(out.stride(0), n), add
    return tape.run(native.matmul, shards, entry_points(library), *operands)
