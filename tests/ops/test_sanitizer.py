import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and GCC"
)
@pytest.mark.slow
def test_the_cpp_code_passes_its_tests_under_address_sanitizer(tmp_path):
    """This build runs all three vector widths on baseline instructions, so AVX-512's 16 lanes are
    checked on any processor."""
    pybind11 = pytest.importorskip("pybind11")
    for name in ("cdt_fast", "tests", "bench"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("_C.*.so"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    options = [
        *("-GNinja", "-DCDT_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_BUILD_TYPE=Debug"),
        "-DCMAKE_CXX_FLAGS_DEBUG=-g1",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={tmp_path / 'cdt_fast'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    output("cmake", "-S", ROOT, "-B", tmp_path / "build", *options, env=env)
    output("cmake", "--build", tmp_path / "build", env=env)

    runtimes = [
        output("g++", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")
    ]
    env |= {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
    }  # Python leaks at exit
    tests = [
        "tests/ops/test_parity.py",
        "tests/ops/test_trunk.py",
        "tests/ops/test_cpu.py::test_each_library_does_a_linear_layers_products",
        "tests/acting/test_policy.py::test_acting_is_the_oracles_networks_on_a_sliding_window",
        "tests/data/test_sampler.py::test_windows_are_scaled_slices_of_one_episode",
    ]
    chosen = ["-v", "-m", "not triton", "-k", "not a_failure_on_any_thread", *tests]
    report = output(sys.executable, "-m", "pytest", *chosen, cwd=tmp_path, env=env)
    assert "test_every_op_matches_its_twin[odd-cpu-avx512] PASSED" in report
