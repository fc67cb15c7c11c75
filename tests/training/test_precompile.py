"""Kernels compile ahead of their launches. `stand_in.py` plays the scenes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.training.stand_in", folder],
        cwd=Path(__file__).parents[2],
        env=env | {"CDT_FAST_CACHE": str(folder / "cache")},
        capture_output=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def kernels(names):
    return {name.split()[0] for name in names}


@pytest.mark.parametrize("name", ["a task", "logs alone"])
def test_what_compiles_ahead_is_what_a_whole_run_launches(name, scenes):
    assert sorted(scenes[name]["ahead"]) == scenes[name]["launched"]
    assert sorted(scenes[name]["launchers"]) == scenes[name]["launched"]
    assert "weight_gradients" in kernels(scenes[name]["launched"])


def test_of_a_critic_only_the_slope_on_a_round_of_rows_compiles_late(scenes):
    scene = scenes["a critic"]
    assert sorted(scene["ahead"] + scene["late"]) == scene["launched"]
    assert len(scene["late"]) <= 3


def test_all_kernels_of_a_papers_task_are_begun_before_its_data_loads(scenes):
    assert scenes["a task"]["started"] == [len(scenes["a task"]["launched"])]


def test_with_no_task_those_that_no_data_can_change_are_begun(scenes):
    scene = scenes["logs alone"]
    assert len(scene["launched"]) / 3 < scene["started"][0] < len(scene["launched"])


def test_runs_in_threads_compile_each_kernel_once(scenes):
    assert sorted(scenes["threads"]["ahead"]) == scenes["logs alone"]["launched"]
    assert not scenes["threads"]["late"]


def test_the_dry_run_leaves_a_variants_tensors_and_modules_alone(scenes):
    assert scenes["caching"]["launched"] and not scenes["caching"]["late"]


def test_a_step_that_cannot_run_dry_compiles_at_its_launches_and_says_so(scenes):
    scene = scenes["reading"]
    assert sorted(scene["late"]) == scene["launched"]
    assert any("one by one" in line and "item()" in line for line in scene["lines"])


@pytest.mark.parametrize(
    ("name", "error"), [("bad data", "ValueError('bad data')"), ("ctrl-c", "KeyboardInterrupt()")]
)
def test_an_error_waits_only_for_the_kernels_under_way(name, error, scenes):
    raised, compiled, queued = scenes[name]["error"]
    assert raised == error and compiled <= 2 < queued


def test_a_kernel_that_does_not_compile_raises_its_own_error(scenes):
    assert scenes["bad kernel"]["error"][0] == "ValueError('bad kernel')"


@pytest.mark.parametrize("name", ["bad data", "ctrl-c", "bad kernel"])
def test_after_an_error_the_next_run_compiles_ahead_and_no_thread_is_left(name, scenes):
    assert sorted(scenes[name]["ahead"]) == scenes["logs alone"]["launched"]
    assert not scenes[name]["late"] and not scenes[name]["threads"]
