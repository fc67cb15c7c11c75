"""Where and how a run computes: chosen once, at start-up."""

import contextlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from cdt_fast import _C
from cdt_fast.errors import InputError
from cdt_fast.ops.cpu.kernels import CpuKernels
from cdt_fast.ops.cpu.matmul import has_bf16, libraries
from cdt_fast.ops.cpu.trunk import TrunkKernels
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.interface import Ops, TrunkSize
from cdt_fast.ops.reference import ReferenceOps
from cdt_fast.ops.whole import ChunkOps, LayerOps

GPU_SHARDS = 128  # about one program for each multiprocessor of a large GPU
INTERPRETER_SHARDS = 2  # it runs programs one after another

# cuBLAS's precision, a graph's capture and Triton's interpreter each belong to the whole process.
_EAGER_WORK = threading.RLock()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    backend: str
    precision: str
    ops: Ops
    simd: str | None = None  # these two belong to the cpu back end
    matmul: str | None = None
    kernels: str = "auto"  # these two belong to the triton back end
    interpreted: bool = False

    @property
    def graphed(self) -> bool:
        """The reference back end stays eager: it is the way out if a graph misbehaves."""
        return self.device.type == "cuda" and self.backend == "triton"

    @property
    def taped(self) -> bool:
        return self.backend == "cpu"

    @property
    def replays(self) -> bool:
        return self.graphed or self.taped

    @property
    def simulated(self) -> bool:
        """GPU kernels on a CPU: right, and far too slow for an evaluation."""
        return self.device.type == "cpu" and self.backend == "triton"

    def for_evaluation(self) -> "Runtime":
        """On a CPU that is fp32, in which `Policy.load` acts."""
        if self.taped and self.precision == "bf16":
            return cpu_runtime("fp32", "auto", self.simd, self.ops.shards)
        return choose_runtime("cpu") if self.simulated else self

    def describe(self) -> str:
        if self.device.type == "cuda":
            device = f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        else:
            device = f"cpu ({torch.get_num_threads()} threads)"
        how = "interpreted" if self.interpreted else "emulated" if self.simulated else None
        if self.taped and self.precision == "bf16" and not has_bf16():
            how = "emulated, which is slower than fp32"
        notes = self.precision, self.simd, self.matmul, how
        return f"device {device} | backend {self.backend} ({', '.join(filter(None, notes))})"

    def kernels_for(self, size: TrunkSize) -> tuple[str | None, list[str]]:
        """The Triton kernels that such a network gets, and a line that says so."""
        if self.backend != "triton":
            return None, []
        if not isinstance(self.ops, LayerOps):
            why = "as asked" if self.kernels == "parts" else "since the products are in fp32"
        elif need := self.ops.kernels.obstacle(size):
            if self.precision == "bf16":
                raise InputError(f"--precision bf16 on a GPU needs {need}. Use --precision tf32.")
            if self.kernels == "layers":
                raise InputError(f"--kernels layers needs {need}. Leave the flag out.")
            why = f"since whole layers need {need}"
        else:
            return "layers", ["kernels: one for each whole layer"]
        return "parts", [f"kernels: one for each part of a layer, {why}"]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes the GPU current and sets cuBLAS's precision, then gives back the caller's.

        Threads take turns in here. Replaying a graph needs none of it.
        """
        on_gpu = self.device.type == "cuda"
        if not (on_gpu or self.simulated):
            yield
            return
        matmul = torch.backends.cuda.matmul
        with _EAGER_WORK, torch.cuda.device(self.device if on_gpu else -1):
            callers = matmul.fp32_precision
            matmul.fp32_precision = "ieee" if self.precision == "fp32" else "tf32"
            try:
                yield
            finally:
                matmul.fp32_precision = callers


def choose_runtime(
    device: str = "auto",
    backend: str = "auto",
    precision: str = "auto",
    matmul: str = "auto",
    kernels: str = "auto",
    preset: str | None = None,
) -> Runtime:
    """`preset` is that of a run that will train."""
    where = _choose_device("cpu" if (device, backend) == ("auto", "cpu") else str(device))
    on_gpu = where.type == "cuda"
    if backend == "auto":
        backend = "triton" if on_gpu else "cpu"
    capability = _capability(where, backend)
    if precision == "auto":
        precision = "tf32" if capability >= 80 else "fp32"
        # bf16 is known to learn as well at this preset alone.
        if (backend, matmul) == ("cpu", "auto") and preset in ("auto", "quick") and has_bf16():
            precision = "bf16"
    if precision == "tf32" and capability < 80:
        raise InputError("--precision tf32 needs a GPU of compute capability 8.0 or later.")
    on_tensor_cores = backend == "triton" and capability >= 80
    if precision == "bf16" and not (
        on_tensor_cores or (backend == "cpu" and libraries()[0] != "mm")
    ):
        raise InputError(
            "--precision bf16 needs the triton back end on a GPU of compute capability 8.0 or "
            "later, or the cpu back end with oneDNN or MKL."
        )
    if kernels != "auto" and backend != "triton":
        raise InputError("--kernels applies only to the triton back end.")
    if (kernels, precision) == ("parts", "bf16"):
        raise InputError("--kernels parts has no bf16. Use --precision tf32.")
    if matmul != "auto" and (backend != "cpu" or precision != "fp32"):
        raise InputError("--matmul applies only to the cpu back end in fp32.")

    if backend == "reference":
        return Runtime(where, backend, precision, ReferenceOps())
    if backend == "triton":
        return triton_runtime(where, precision, kernels)
    if backend != "cpu":
        raise InputError(f"the back end must be auto, triton, cpu or reference, not {backend!r}.")
    if on_gpu:
        raise InputError(f"--backend cpu cannot run on {where}.")
    return cpu_runtime(precision, matmul)


def cpu_runtime(
    precision: str, matmul: str, simd: str | None = None, threads: int | None = None
) -> Runtime:
    """Where the processor has no bf16 it is emulated, so that a run can go on anywhere."""
    levels, threads = list(_C.SIMD_LEVELS), threads or torch.get_num_threads()
    simd = simd or os.environ.get("CDT_FAST_SIMD") or levels[-1]
    if simd not in levels:
        raise InputError(f"CDT_FAST_SIMD is {simd!r}; this processor runs {', '.join(levels)}.")
    if matmul == "auto":
        matmul = libraries()[0]
    if matmul not in libraries():
        raise InputError(f"--matmul {matmul}: this PyTorch has only {', '.join(libraries())}.")
    if matmul == "mm":  # C++ cannot call it, so the trunk runs part by part
        ops = FusedOps(CpuKernels(simd, matmul, threads))
    else:
        ops = ChunkOps(TrunkKernels(simd, matmul, threads, precision))
    return Runtime(torch.device("cpu"), "cpu", precision, ops, simd, matmul)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[1] or 0) >= count:
        raise InputError(f"--device {name}: PyTorch {torch.__version__} sees {count} CUDA GPUs.")
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def _capability(device: torch.device, backend: str) -> int:
    """Of the card that products will run on, as 90 for 9.0; 0 if there is none."""
    if backend == "triton":
        return _import_triton(device)
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


def _import_triton(device: torch.device) -> int:
    """Returns the capability that it compiles for."""
    if importlib.util.find_spec("triton") is None:
        raise InputError("Triton is not installed; it exists for Linux. Use --backend reference.")
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    from cdt_fast.ops.triton import INTERPRETED, target_capability

    capability = target_capability(device)
    if capability is None:
        raise InputError(
            f"Triton was imported {'with' if INTERPRETED else 'without'} TRITON_INTERPRET=1, so "
            f"it cannot run on {device}. Change that variable before Python starts."
        )
    return capability


def triton_runtime(device: torch.device, precision: str, kernels: str = "auto") -> Runtime:
    """Takes any precision on trust, so that the interpreter can stand in for a GPU."""
    capability = _import_triton(device)
    from cdt_fast.ops.triton import TritonKernels

    interpreted = not capability
    shards = INTERPRETER_SHARDS if interpreted else GPU_SHARDS
    launcher = TritonKernels(device, precision, shards, capability)
    # Without tensor cores, a whole layer's operands would spill from the registers.
    by_default = kernels == "auto" and (precision != "fp32" or interpreted)
    ops = (LayerOps if kernels == "layers" or by_default else FusedOps)(launcher)
    return Runtime(device, "triton", precision, ops, kernels=kernels, interpreted=interpreted)
