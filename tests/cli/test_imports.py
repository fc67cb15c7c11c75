"""What a command leaves out, to start and end sooner. Each runs in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.helpers import episodes, tiny_trainer, write_hdf5

pytest.importorskip("tyro")

SHORT = "--device cpu --steps 1 --batch-size 2 --context 2 --width 16 --layers 1 --eval-episodes 1"


def after(line, folder, ask="list(sys.modules)"):
    """The value of `ask` once the command is done, and its standard error."""
    code = f"import gc, json, sys, cdt_fast.cli; cdt_fast.cli.main(); print(json.dumps({ask}))"
    command = [sys.executable, "-c", code, *line.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.fixture
def hopper_logs(tmp_path):
    pytest.importorskip("envpool")
    return write_hdf5(tmp_path / "hopper.hdf5", episodes([9, 7, 8], 11, 3))


@pytest.mark.parametrize("variant", ["cdt", "cdt-v"])
def test_a_run_imports_no_sympy_and_one_family_of_envpool(variant, hopper_logs, tmp_path):
    line = f"train --dataset {hopper_logs} --env hopper --variant {variant} {SHORT}"
    modules, _ = after(line, tmp_path)
    assert "envpool.mujoco.gym" in modules
    assert not {"sympy", "envpool.atari", "matplotlib.pyplot"}.intersection(modules)


def test_a_users_module_gets_all_of_envpool(hopper_logs, tmp_path):
    (tmp_path / "mine.py").write_text("import envpool; envpool.make_spec('Pendulum-v1')")
    line = f"train --dataset {hopper_logs} --env mine:Hopper-v4 {SHORT}"
    assert "envpool.atari" in after(line, tmp_path)[0]


def test_an_export_imports_no_compiler(logs, tmp_path, no_plots):
    pytest.importorskip("onnx")
    tiny_trainer(logs, steps=1, out=tmp_path / "run").fit()
    modules, _ = after("export run --out a.onnx", tmp_path)
    assert not {"sympy", "torch._dynamo", "onnxscript"}.intersection(modules)


@pytest.mark.triton
def test_torch_is_frozen_and_triton_reports_no_leaks(logs, tmp_path):
    ask = "[gc.get_freeze_count(), gc.isenabled(), __import__('triton.language').__name__]"
    (frozen, enabled, _), errors = after(f"train --dataset {logs} {SHORT}", tmp_path, ask)
    assert frozen > 100_000 and enabled
    assert "leaked" not in errors
