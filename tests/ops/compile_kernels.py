"""Compiles every launch of a run for a GPU that need not exist.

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

from cdt_fast.config import Settings
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.ops.triton.layer.rule import Tuning
from cdt_fast.training.precompile import launches
from tests.helpers import architecture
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
    changes = json.loads(changes)
    dims = changes.pop("dims", (17, 6))
    runtime = choose_runtime("cpu", "triton", precision, kernels=changes.pop("kernels", "auto"))
    kernels = runtime.ops.kernels
    kernels.tuning = Tuning(*changes.pop("tuning", kernels.tuning))
    settings = Settings(**changes)
    found = launches(runtime, architecture(settings, *dims, time_steps=1000), settings)
    binaries = {binary.hash: binary for binary in (warm_up() for warm_up in found.values())}
    print(json.dumps([resources(binary) for binary in binaries.values()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
