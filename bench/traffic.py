"""Counts a paper-size CDT step's launches, and the bytes that they load and store. Needs no GPU.

python -m bench.traffic

Triton's interpreter runs the step, and every access that its mask lets through is added up,
whichever cache would serve it. A cuBLAS product counts as its operands and its result, once.
"""

import collections
import os
import warnings
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder

from bench.common import CPU
from cdt_fast.engine import runtime

# These kernels' programs are alike along the grid's first axis, so one stands for all.
ALIKE = ("layer_forward", "layer_backward", "attention_forward", "relu_forward")
CASES = (("layers", "tf32"), ("layers", "fp16"), ("parts", "tf32"))


def count(kind, precision):
    with mock.patch.object(runtime, "INTERPRETER_SHARDS", runtime.GPU_SHARDS):
        chosen = runtime.triton_runtime(CPU.device, precision, kind)
    kernels, moved, seen = chosen.ops.kernels, collections.Counter(), []
    launch, matmul = kernels.launch, kernels.matmul

    def counted(access, mask_at):
        def call(builder, pointers, *args, **options):
            addresses = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape)]
            size = pointers.get_element_ty().primitive_bitwidth // 8
            seen.append((addresses.min(initial=2**63), len(np.unique(addresses)) * size))
            return access(builder, pointers, *args, **options)

        return call

    def launch_counted(kernel, grid, *args, **options):
        name = kernel.fn.__name__
        copies = grid[0] if name in ALIKE else 1
        seen.clear()
        launch(kernel, (grid[0] // copies, *grid[1:]), *args, **options)
        moved.update(launches=1, all=copies * sum(size for _, size in seen))
        if name.startswith("layer_"):
            start, end = args[4].data_ptr(), args[4].data_ptr() + args[4].nbytes
            moved["matrices"] += copies * sum(size for at, size in seen if start <= at < end)

    def matmul_counted(a, b, out=None, add=False):
        out = matmul(a, b, out, add)
        moved.update(launches=1, all=4 * (a.numel() + b.numel() + (1 + add) * out.numel()))
        return out

    kernels.launch, kernels.matmul = launch_counted, matmul_counted
    accesses = {
        "create_masked_load": counted(InterpreterBuilder.create_masked_load, 0),
        "create_masked_store": counted(InterpreterBuilder.create_masked_store, 1),
    }
    engine = CPU.engine(CPU.settings(), chosen)
    with mock.patch.multiple(InterpreterBuilder, **accesses), np.errstate(all="ignore"):
        engine.step()
    moved.update(launches=1, all=2 * sum(field.nbytes for field in engine.feed.batch))  # sampling
    return moved


def main():
    warnings.simplefilter("ignore", RuntimeWarning)  # programs that are skipped leave NaN behind
    print("| kernels | operands | launches | MB | of which the blocks' matrices |")
    print("|---|---|---:|---:|---:|")
    for kind, precision in CASES:
        moved = count(kind, precision)
        sizes = (f"{moved[name] / 1e6:,.0f}" if moved[name] else "" for name in ("all", "matrices"))
        operands = "16 bits" if precision == "fp16" else precision
        print("|", " | ".join([kind, operands, str(moved["launches"]), *sizes]), "|", flush=True)


if __name__ == "__main__":
    main()
