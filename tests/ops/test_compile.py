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
from tests.ops import machine_code

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = 99 * 1024  # the most that a block gets on consumer cards since Ampere
OLDEST_TRITON = os.environ.get("OLDEST_TRITON")
LAYER_KERNELS = {"pack_weights", "layer_forward", "layer_backward", "weight_gradients"}


def compiled(capability, precision, shared=SHARED_MEMORY, triton=None, **changes):
    """`triton` is a folder with another release."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if triton:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [triton, env.get("PYTHONPATH")]))
    command = ["-m", "tests.ops.compile_kernels", str(capability), precision, json.dumps(changes)]
    result = subprocess.run([sys.executable, *command], cwd=ROOT, env=env, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    kernels = json.loads(result.stdout)
    assert max(kernel["shared"] for kernel in kernels) <= shared
    assert not [kernel for kernel in kernels if kernel["atomics"] or kernel["races"]]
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
@pytest.mark.slow
@pytest.mark.skipif(not OLDEST_TRITON, reason="`make test-all` installs the oldest Triton")
@pytest.mark.parametrize(
    ("precision", "changes"),
    [("tf32", {}), ("bf16", {}), ("tf32", {"dims": [70, 6], "variant": "cdt-v"})],
    ids=["tf32", "bf16", "wide observations"],
)
def test_the_oldest_triton_leaves_no_race_or_looped_spill_on_hopper(precision, changes):
    """GPU servers often have this release, and its code differs from the pinned one's."""
    kernels = compiled(90, precision, 227 * 1024, OLDEST_TRITON, **changes)
    (version,) = {kernel["triton"].rpartition(".")[0] for kernel in kernels}
    assert f'"triton>={version};' in (ROOT / "pyproject.toml").read_text()
    assert {kernel["kernel"] for kernel in kernels} >= LAYER_KERNELS
    assert not [kernel for kernel in kernels if kernel["spills_in_loops"]]


def listing(*lines):
    return machine_code.parse("".join(f"/*{16 * i:04x}*/ {x} ;\n" for i, x in enumerate(lines)))


def test_a_spill_counts_only_between_a_backward_branch_and_its_target():
    loop = "LDL.LU R2, [R1]", "STL.64 [R1], R2", "@!P1 BRA 0x20"
    code = listing("STL [R1], R2", "@P0 BRA 0x60", *loop, "LDL R2, [R1]")
    assert machine_code.spills_in_loops(code) == 2


@pytest.mark.parametrize(
    ("instruction", "still_running", "is_race"),
    [
        ("MOV R7, R2", 1, True),  # the last turn's operand
        ("LDS.128 R4, [R2]", 1, True),
        ("FADD R2, R31, R2", 1, True),  # its sums
        ("MOV R7, R2", 0, False),
        ("MOV R8, R7", 1, False),
    ],
)
def test_a_race_is_a_change_under_a_product_that_is_still_running(
    instruction, still_running, is_race
):
    product = "HGMMA.64x16x8.F32.TF32 R24, R4, gdesc[UR4], R24, gsb0"
    wait = f"WARPGROUP.DEPBAR.LE gsb0, {still_running:#x}"
    code = listing(instruction, product, wait, "@P0 BRA 0x0", "EXIT", "MOV R7, R2")
    assert machine_code.product_races(code) == [f"0x0000: {instruction}"] * is_race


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
