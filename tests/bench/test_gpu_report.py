"""The GPU's report, with no GPU: it must not come back empty when it meets one."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.cases import jobs, step
from bench.common import GPU, REHEARSAL, UnavailableError
from bench.figures import Figures
from bench.gpu_report import FIRST_SECONDS, FIRST_STAGES, STAGE_SECONDS, share, stages
from bench.stages import run_stage

ROOT = Path(__file__).parents[2]


def talks_and_hangs():
    print("so far, so good")
    time.sleep(600)


def sound():
    return lambda: None


def raises(error):
    raise error


def saved_so_far(path):
    return {"saved": json.loads(path.read_bytes())["groups"]["rivals"]["first"].get("seconds")}


def slow_look(path):
    time.sleep(0.5)
    return saved_so_far(path)


def test_a_case_that_fails_dies_or_hangs_is_recorded_and_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.stages.RESERVE", 1)  # each case may take half of what is left
    figures = Figures("test", {"hardware": "none"}, tmp_path)
    groups = {
        "rivals": {
            "first": sound,
            "looks": partial(slow_look, figures.path),
            "raises": partial(raises, ValueError("no such tile")),
            "dies": partial(signal.raise_signal, signal.SIGKILL),
            "lacks": partial(raises, UnavailableError("needs a card")),
            "last": sound,
        }
    }
    assert run_stage(groups, figures, 600, rounds=0) == ["rivals: raises", "rivals: dies"]
    later = {"later": {"hangs": talks_and_hangs, "after": sound}}
    assert run_stage(later, Figures("test", {"hardware": "none"}, tmp_path), 10, 0) == [
        "later: hangs"
    ]

    rows = json.loads(figures.path.read_bytes())["groups"]
    assert rows["rivals"]["raises"] == {"failed": "ValueError: no such tile"}
    assert rows["rivals"]["dies"] == {"failed": "its process died with status -9"}
    assert rows["rivals"]["lacks"] == {"skipped": "needs a card"}
    assert "stopped after" in rows["later"]["hangs"]["failed"]
    assert "so far, so good" in figures.path.with_suffix(".log").read_text()
    assert rows["rivals"]["looks"]["saved"] > 0
    assert rows["rivals"]["last"]["seconds"] > 0 and rows["later"]["after"]["seconds"] > 0


def test_a_stage_with_no_time_left_fails(tmp_path):
    figures = Figures("test", {"hardware": "none"}, tmp_path)
    assert run_stage({"late": {"case": sound}}, figures, 0, rounds=0) == ["late: case"]


@pytest.mark.slow
def test_tests_that_are_stopped_leave_their_output_and_their_failures(tmp_path):
    path, figures = tmp_path / "test_two.py", Figures("test", {"hardware": "none"}, tmp_path)
    path.write_text(
        "import os\n"
        "def test_fails(): assert 'a tile' == 'another'\n"
        "def test_is_killed(): os.killpg(0, 9)\n"  # as `run_stage` ends its worker's session
    )
    case = partial(jobs.tests, GPU, "", str(path), "-n", "0")
    assert run_stage({"tests": {"two": case}}, figures, 600, rounds=0) == ["tests: two"]
    assert "assert 'a tile' == 'another'" in figures.path.with_suffix(".log").read_text()


@pytest.mark.parametrize("build_seconds", [0, 120, 400])
def test_first_stages_that_all_hang_end_in_nine_minutes_and_each_gets_time(build_seconds):
    spent = build_seconds
    for later in reversed(range(len(FIRST_STAGES))):
        spent += (seconds := share(FIRST_SECONDS - spent, later))
        assert seconds >= 30
    assert spent < 9 * 60


def test_the_sweeps_steps_fit_their_stage_at_two_milliseconds_each(monkeypatch):
    def count(runs, shared, *_):
        asked.append(len(runs) * shared.steps)
        return "counted"

    asked = []
    monkeypatch.setattr(jobs, "sweep", count)
    monkeypatch.setattr(jobs, "LocalExecutor", mock.Mock())
    for case in stages(GPU)["sweep"]["a sweep's step"].values():
        with pytest.raises(RuntimeError, match="counted"):
            case()
    assert sum(asked) * 2e-3 < STAGE_SECONDS


def test_a_run_that_has_not_learned_fails_its_held_out_check(no_plots):
    with pytest.raises(RuntimeError, match="heldout_action_error is"):
        jobs.learned(REHEARSAL, "tf32", steps=2)


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_the_compiler_can_read_the_precision_that_it_runs_under(monkeypatch):
    def compile_(function, **_):
        return lambda *args: seen.add(torch.get_float32_matmul_precision()) or function(*args)

    seen = set()
    monkeypatch.setattr(torch, "compile", compile_)
    step.compiled(REHEARSAL)()
    assert (seen, torch.get_float32_matmul_precision()) == ({"high"}, "highest")


@pytest.mark.triton
@pytest.mark.parametrize("half", [0, 1])
def test_every_stage_can_be_rehearsed(half, tmp_path):
    pytest.importorskip("mujoco")
    chosen = dict(list(stages(REHEARSAL).items())[half::2])
    command = [sys.executable, "-m", "bench.gpu_report", *chosen, "--rehearse", "--out", tmp_path]
    env = os.environ | {"TORCH_COMPILE_DISABLE": "1"}  # Inductor would tune for minutes
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = tmp_path.glob("rehearsal-*.json")
    saved = json.loads(path.read_bytes())["groups"]
    for groups in chosen.values():
        for group, cases in groups.items():
            assert list(saved[group]) == list(cases)
            assert all(row and "skipped" not in row for row in saved[group].values()), group


@pytest.mark.triton
@pytest.mark.slow
def test_the_first_stages_need_no_package_that_a_bare_server_lacks(tmp_path):
    lacking = "envpool gymnasium mujoco tyro platformdirs minari pooch simpleeval python_calamine"
    hide = f"import sys; sys.modules.update(dict.fromkeys({lacking.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    env = {name: value for name, value in os.environ.items() if name != "CDT_FAST_CACHE"}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a hidden package's plugin would still be listed
    command = [sys.executable, "-m", "bench.gpu_report", "--rehearse"]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = tmp_path.glob("runs/rehearsal-*.json")
    saved = json.loads(path.read_bytes())["groups"]
    assert list(saved) == [group for name in FIRST_STAGES for group in stages(REHEARSAL)[name]]
    assert not [row for rows in saved.values() for row in rows.values() if "skipped" in row]
