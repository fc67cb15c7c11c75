import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cdt_fast.config import PRESETS
from tests.helpers import architecture

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = 99 * 1024  # the most that a block gets on consumer cards since Ampere
LAYER_KERNELS = {"pack_weights", "layer_forward", "layer_backward", "weight_gradients"}


def compiled(capability, precision, shared=SHARED_MEMORY, **changes):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = ["-m", "tests.ops.compile_kernels", str(capability), precision, json.dumps(changes)]
    result = subprocess.run([sys.executable, *command], cwd=ROOT, env=env, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    kernels = json.loads(result.stdout)
    assert max(kernel["shared"] for kernel in kernels) <= shared
    assert not [kernel for kernel in kernels if kernel["atomics"]]
    return kernels


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "precision"), [pytest.param(80, "fp32", marks=pytest.mark.slow), (90, "tf32")]
)
def test_the_parts_compile_without_spills_at_the_papers_size(capability, precision):
    kernels = compiled(capability, precision, kernels="parts")
    sources = "".join(path.read_text() for path in (ROOT / "cdt_fast/ops/triton").rglob("*.py"))
    launched = set(re.findall(r"self\.launch\(\s*(\w+)", sources))
    assert {kernel["kernel"] for kernel in kernels} == launched - LAYER_KERNELS
    assert not [kernel for kernel in kernels if kernel["spilled"]]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "precision", "preset"),
    [
        (86, "bf16", "paper"),
        (90, "tf32", "paper"),
        pytest.param(80, "tf32", "quick", marks=pytest.mark.slow),
    ],
)
def test_whole_layers_compile_with_no_spill_in_a_loop(capability, precision, preset):
    from cdt_fast.ops.triton.layer import rule

    size, tuning = architecture(PRESETS[preset]).trunk, rule.default_tuning(precision)
    promised = 1024 * rule.shared_kib(size, precision, capability, tuning)
    kernels = compiled(capability, precision, promised, **vars(PRESETS[preset]))
    assert {kernel["kernel"] for kernel in kernels} >= LAYER_KERNELS
    assert not [kernel for kernel in kernels if kernel["spills_in_loops"]]


@pytest.mark.triton
def test_a_spill_counts_only_between_a_backward_branch_and_its_target():
    from tests.ops.compile_kernels import spills_in_loops

    code = "STL [R1], R2", "@P0 BRA 0x60", "LDL.LU R2, [R1]", "STL.64 [R1], R2", "@!P1 BRA 0x20"
    sass = "".join(f"/*{16 * i:04x}*/ {line} ;\n" for i, line in enumerate([*code, "LDL R2, [R1]"]))
    assert spills_in_loops(sass) == 2


@pytest.mark.triton
@pytest.mark.parametrize(
    "changes",
    [
        {"batch_size": 3, "context": 67, "width": 39, "heads": 3, "dropout": 0.0, "dims": [19, 17]},
        {"batch_size": 1, "context": 1, "width": 4, "heads": 4, "variant": "dt", "dims": [1, 1]},
        {"batch_size": 1, "context": 1, "width": 16, "variant": "dt", "dims": [70, 1]},
        {"width": 16, "context": 2, "variant": "cdt-v"},
    ],
    ids=["odd", "smallest", "smallest layers", "with a critic"],
)
@pytest.mark.slow
def test_other_sizes_compile(changes):
    assert len(compiled(80, "tf32", layers=1, **changes)) >= 12


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_cuda_sampler_compiles_without_spills(architecture, tmp_path):
    options = ["-std=c++17", f"-arch={architecture}", "--resource-usage", "-Werror=all-warnings"]
    command = ["nvcc", *options, "-c", ROOT / "csrc/sampler.cu", "-o", tmp_path / "sampler.o"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert " 0 bytes spill stores" in result.stderr
