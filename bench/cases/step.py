"""The whole training step, sampling included, with each optimisation added in turn."""

import os
from functools import partial
from unittest import mock

import torch

from bench import peer
from bench.common import CPU, UnavailableError, within
from bench.plain import PlainTrainer
from cdt_fast import _C
from cdt_fast.engine import host
from cdt_fast.method.variants import VARIANTS
from cdt_fast.ops.cpu.matmul import has_bf16, libraries

# The products that a paper-size CDT step makes on a CPU: 25.6 with the folded weights, and 1.0 in
# the causal half of attention. As the paper writes them, they come to 34.5.
GFLOP = {"paper": 26.6, "quick": 1.96}
SQUARE = 1024
# Far from the presets' shapes, and otherwise as `quick`.
SHAPES = {
    "context: 100": (CPU, {"context": 100, "batch_size": 8}),
    "context: 500": (CPU, {"context": 500, "batch_size": 2}),
    "width: 40": (CPU, {"width": 40}),
    "width: 512": (CPU, {"width": 512}),
    "heads: 4": (CPU, {"heads": 4}),
    "heads: 16": (CPU, {"heads": 16}),
    "observations: 376": (CPU._replace(observations=376), {}),
    "observations: 2,000": (CPU._replace(observations=2_000), {}),
}


def plain(preset, rig, **changes):
    runtime = rig.runtime()
    trainer = PlainTrainer(rig.data(), rig.settings(preset, **changes), rig.device)
    return within(runtime, trainer.step)


def compiled(rig):
    runtime = rig.runtime()
    trainer = PlainTrainer(rig.data(), rig.settings(), rig.device, compiled=True)

    def step():
        # Inductor reads the older of PyTorch's two switches for TF32, and raises if they disagree.
        torch.set_float32_matmul_precision("high")
        try:
            trainer.step()
        finally:
            torch.set_float32_matmul_precision("highest")

    return rig.replayed(runtime, step)


def ours(preset, rig, backend="auto", precision="auto", matmul="auto", kernels="auto", **changes):
    runtime = rig.runtime(backend, precision, matmul, kernels, preset)
    return rig.engine(rig.settings(preset, **changes), runtime).step


def untaped(preset="paper", simd=""):
    with mock.patch.dict(os.environ, CDT_FAST_SIMD=simd):
        return partial(ours(preset, CPU, matmul="mm"), replay=False)


def with_library(name):
    if name not in libraries():
        raise UnavailableError(f"needs a PyTorch with {name}")
    return ours("paper", CPU, matmul=name)


def _need_bf16():
    if not has_bf16():
        raise UnavailableError("needs a processor with AVX512-BF16 or AMX")


def bf16(preset):
    _need_bf16()
    return ours(preset, CPU, precision="bf16")


def on_threads(preset, rig, count):
    with host.own_modes(count):  # the work is shared out when the step is built
        step = ours(preset, rig._replace(device=CPU.device), "cpu")
    return host.own_modes(count)(step)


def matrix_rate(library, preset="paper"):
    """As much arithmetic as a step, in large square products: the machine's limit."""
    a, b, out = torch.randn(3, SQUARE, SQUARE)
    if library == "bf16":
        _need_bf16()
        a, b, out = (x.bfloat16() for x in (a, b, out))
    count = round(GFLOP[preset] * 1e9 / (2 * SQUARE**2))  # rows in all
    if library == "onednn":
        return lambda: [
            torch.ops.mkldnn._linear_pointwise(a[: count - done], b, None, "none", [], "").shape
            for done in range(0, count, SQUARE)
        ]
    return lambda: [
        torch.mm(a[: count - done], b, out=out[: count - done]) for done in range(0, count, SQUARE)
    ]


def streamed(rig, kernels, replay):
    with mock.patch.object(_C, "HAS_CUDA", False):
        return partial(ours("paper", rig, kernels=kernels), replay)


def tuned(rig, precision, **changes):
    runtime, s = rig.runtime(precision=precision), rig.settings()
    kernels = runtime.ops.kernels
    kernels.tuning = kernels.tuning._replace(**changes)
    if need := kernels.obstacle(rig.architecture(s).trunk):
        raise UnavailableError(f"needs {need}")
    return rig.engine(s, runtime).step


CPU_GROUPS = {
    "paper step": {
        "plain eager": partial(plain, "paper", CPU),
        "+ only the tokens that are read (reference)": partial(ours, "paper", CPU, "reference"),
        "+ fused C++ ops, portable build": partial(untaped, simd="portable"),
        "+ SIMD": untaped,
        "+ a tape on fixed buffers": partial(with_library, "mm"),
        "+ the trunk op, with MKL": partial(with_library, "mkl"),
        "+ the chosen matrix library (default)": partial(ours, "paper", CPU),
        "default, bf16": partial(bf16, "paper"),
        "default, 10× the batch": partial(ours, "paper", CPU, batch_size=640),
        "its arithmetic at mm's best rate": partial(matrix_rate, "mm"),
        "its arithmetic at oneDNN's best rate": partial(matrix_rate, "onednn"),
        "its arithmetic at the best bf16 rate": partial(matrix_rate, "bf16"),
    },
    "quick step": {
        "plain eager": partial(plain, "quick", CPU),
        "fused C++ ops, no tape": partial(untaped, "quick"),
        "fp32": partial(ours, "quick", CPU, precision="fp32"),
        "default": partial(ours, "quick", CPU),
        "its arithmetic at the best bf16 rate": partial(matrix_rate, "bf16", "quick"),
    },
    "paper step, DT alone": {
        "d3rlpy": peer.update,
        "default": partial(ours, "paper", CPU, variant="dt"),
    },
}
VARIANT_GROUPS = {
    f"a `{preset}` step, by variant": {x: partial(ours, preset, CPU, variant=x) for x in VARIANTS}
    for preset in ("quick", "paper")
}
CHOICE_GROUPS = {
    f"a `quick` step of `{variant}`, by actions": {
        name: partial(ours, "quick", CPU._replace(options=options), variant=variant)
        for name, options in {"amounts": 0, "a choice": 6, "half of each": 3}.items()
    }
    for variant in ("cdt", "cdt-v", "bc")
}
SHAPE_GROUPS = {
    f"a `quick` step, by {label}": {
        "plain eager": partial(plain, "quick", rig, **changes),
        "default": partial(ours, "quick", rig, **changes),
    }
    for label, (rig, changes) in SHAPES.items()
}


def thread_groups(rig):
    cores = len(os.sched_getaffinity(0))
    counts = sorted({*(2**i for i in range(cores.bit_length())), cores})
    return {
        f"{preset} step on the CPU": {
            f"{count} thread(s)": partial(on_threads, preset, rig, count) for count in counts
        }
        for preset in ("paper", "quick")
    }


def gpu_groups(rig):
    default = partial(ours, "paper", rig)
    tunings = {
        "default": {},
        "4 warps": {"warps": 4},
        "3 stages": {"stages": 3},
        "chunks of 16": {"chunk": 16},
    }
    return {
        "paper step": {
            "default": default,
            "plain eager": partial(plain, "paper", rig),
            "by parts": partial(default, kernels="parts"),
            "bf16": partial(default, precision="bf16"),
        },
        "paper step, against the compiler": {
            "default": default,
            "plain, torch.compile and a CUDA graph": partial(compiled, rig),
        },
        "what each optimisation buys": {
            "only the tokens that are read (reference)": partial(default, "reference"),
            "+ a fused kernel for each part": partial(streamed, rig, "parts", replay=False),
            "+ one CUDA graph": partial(streamed, rig, "parts", replay=True),
            "+ whole layers": partial(streamed, rig, "layers", replay=True),
            "+ the CUDA sampler, if built (default)": default,
            "default, fp32": partial(default, precision="fp32"),
        },
        "quick step": {
            "default": partial(ours, "quick", rig),
            "by parts": partial(ours, "quick", rig, kernels="parts"),
        },
    } | {
        f"tuning in {precision}": {
            name: partial(tuned, rig, precision, **changes)
            for name, changes in (tunings | {f"chunks of {chunk}": {"chunk": chunk}}).items()
        }
        for precision, chunk in (("tf32", 64), ("bf16", 32))
    }
