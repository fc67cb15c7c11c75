"""The GPU's report, with no GPU: it must not come back empty when it meets one."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from bench.cases import step
from bench.common import REHEARSAL, UnavailableError
from bench.figures import Figures
from bench.gpu_report import stages
from bench.stages import run_stage

ROOT = Path(__file__).parents[2]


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
    later = {"later": {"hangs": partial(time.sleep, 600), "after": sound}}
    assert run_stage(later, Figures("test", {"hardware": "none"}, tmp_path), 10, 0) == [
        "later: hangs"
    ]

    rows = json.loads(figures.path.read_bytes())["groups"]
    assert rows["rivals"]["raises"] == {"failed": "ValueError: no such tile"}
    assert rows["rivals"]["dies"] == {"failed": "its process died with status -9"}
    assert rows["rivals"]["lacks"] == {"skipped": "needs a card"}
    assert "stopped after" in rows["later"]["hangs"]["failed"]
    assert rows["rivals"]["looks"]["saved"] > 0
    assert rows["rivals"]["last"]["seconds"] > 0 and rows["later"]["after"]["seconds"] > 0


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
