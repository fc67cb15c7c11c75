"""Compiles every launch of a training step and an acting step for a GPU that need not exist.

Prints each kernel's resources as JSON. It is a script because a process that interprets Triton
cannot compile it.

    python -m tests.ops.compile_kernels CAPABILITY PRECISION [SETTINGS_AS_JSON]

Beside a run's settings, the JSON may have `dims`, `kernels` and `tuning`.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from cdt_fast.acting.actor import Actor
from cdt_fast.config import Settings
from cdt_fast.engine.regression import Regression
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.method.learner import Learner
from cdt_fast.method.networks import LAST_STEP
from cdt_fast.ops.triton.layer.rule import Tuning
from tests.helpers import architecture, random_batch
from tests.ops import machine_code


class AbsentGpu:
    """Enough of a driver for Triton to specialise arguments exactly as at a real launch."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_active_torch_device(self):
        return torch.device("cpu")


def resources(binary):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()

        def dump(option):
            path = {"PATH": str(Path(tools.nvdisasm.path).parent)}
            command = [tools.cuobjdump.path, option, file.name]
            return subprocess.check_output(command, env=path, text=True)

        found = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", dump("-res-usage")))
        spilled = int(found["STACK"]) + int(found["LOCAL"])
        is_async = "wgmma" in binary.asm["ptx"]
        code = machine_code.parse(dump("-sass")) if spilled or is_async else {}
        return {
            "triton": triton.__version__,
            "kernel": binary.name,
            "registers": int(found["REG"]),
            "spilled": spilled,
            "spills_in_loops": machine_code.spills_in_loops(code),
            "races": machine_code.product_races(code),
            "shared": binary.metadata.shared,
            "atomics": bool(re.search(r"\b(atom|red)\.", binary.asm["ptx"])),
        }


def main(capability, precision, changes="{}"):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    changes, compiled = json.loads(changes), {}
    dims = changes.pop("dims", (17, 6))
    runtime = choose_runtime("cpu", "triton", precision, kernels=changes.pop("kernels", "auto"))
    kernels = runtime.ops.kernels
    kernels.tuning = Tuning(*changes.pop("tuning", kernels.tuning))

    def launch(kernel, grid, *args, **options):
        binary = kernel.warmup(*args, grid=grid, **kernels.launch_options | options)
        compiled[binary.hash] = binary

    def matmul(a, b, out=None, add=False):
        return kernels.empty(len(a), b.shape[1]) if out is None else out

    kernels.launch, kernels.matmul = launch, matmul
    settings = Settings(**changes)
    size = architecture(settings, *dims, time_steps=1000)
    learner = Learner(size, settings, runtime.ops, runtime.device)
    batch = random_batch(size, settings.batch_size)
    learner.step(batch)
    actor = Actor(size, learner.variant.networks, learner.weights(), runtime)
    for role in actor.networks:
        actor.answer(role, batch, LAST_STEP)
    if learner.variant.valued:
        for inputs, actions in ((sum(dims), 0), dims):
            Regression(inputs, actions, 1, torch.Generator(), runtime).step()
    print(json.dumps([resources(binary) for binary in compiled.values()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
