import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import filelock
import pytest
from safetensors.torch import load_file

from cdt_fast.config import TrainConfig
from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.local import LocalExecutor
from cdt_fast.study.sweep.point import Run
from cdt_fast.study.sweep.run_settings import AXES
from cdt_fast.study.sweep.runner import sweep
from tests.helpers import TINY, assert_same_tensors, episodes, write_hdf5

SMALL = "--device cpu --width 8 --context 3 --batch-size 4 --layers 1"


def run_at(*values):
    """By task, dataset, variant, threshold and seed."""
    return Run(tuple(zip(AXES, values, strict=True)))


def test_the_papers_study_is_nine_datasets_five_columns_and_three_seeds():
    for data, example in (
        (None, "builtin:medium-replay"),
        ("d4rl", "d4rl:hopper-medium-replay-v2"),
    ):
        runs = list_runs(Grid(study="paper", data=data), TrainConfig())
        assert len({run.name for run in runs}) == len(runs) == 135
        assert len({(run["env"], run["dataset"]) for run in runs[:45]}) == 9
        assert run_at("hopper", example, "cdt", 0.4, 2) in runs


def test_trains_flags_stand_in_for_an_axis_and_spellings_are_one_run():
    runs = list_runs(Grid(envs=("Hopper", "hopper-v4"), seeds=(1, 1)), TrainConfig(variant="dt"))
    assert runs == [run_at("hopper", "builtin:medium", "dt", None, 1)]
    assert [run["seed"] for run in list_runs(Grid(seeds=(1,)), TrainConfig(seed=2))] == [1]
    with pytest.raises(InputError, match="limit of 10,000"):
        list_runs(Grid(seeds=tuple(range(10_001))), TrainConfig())


def test_datasets_with_one_file_name_get_their_own_folders():
    names = {
        run_at(None, x, "dt", None, 0).name for x in ("a/x.csv", "b/x.csv", "../x.csv", "x", "..")
    }
    assert len(names) == 5
    assert not any("/" in name or name.startswith(".") for name in names)


def test_a_sweep_runs_the_controls_and_refuses_other_settings(cli, tmp_path):
    pytest.importorskip("gymnasium")
    line = f"sweep --study reward-model --dataset-steps 200 --eval-episodes 2 {SMALL} --out s"
    status, _, err = cli(f"{line} --variants dt-r dt --seeds 3 --steps 5")
    assert status == 0, err
    with_model, plain = (tmp_path / f"s/builtin_dosing-{x}-seed3" for x in ("dt-r", "dt"))
    result = json.loads((with_model / "result.json").read_text())
    dt_return = json.loads((plain / "summary.json").read_text())["return_mean"]
    assert result["controls"]["true"]["return_mean"] == dt_return
    assert result["controls"]["mean"]["return_mean"] != dt_return
    assert [x["target_return"] for x in result["targets"]["zero"]] == [15, 20, 25, 30]

    facts = json.loads(cli("report s --json")[1])
    assert [x["source"] for x in facts["targets"]][:4] == ["model", "true", "mean", "zero"]
    status, _, err = cli(f"{line} --variants dt --seeds 3 --steps 6")
    assert status == 2 and "--steps 5, not 6" in err


def test_failed_runs_do_not_stop_the_rest(cli, logs, tmp_path):
    write_hdf5(tmp_path / "bad.hdf5", episodes([4]) | {"rewards": [1, 2, float("nan"), 3]})
    blocked = tmp_path / "s" / run_at(None, "logs.hdf5", "cdt", None, 1).name
    line = f"sweep --datasets bad.hdf5 logs.hdf5 --steps 3 {SMALL} --out s"
    assert cli(line)[0] == 1
    blocked.write_text("in the way")
    status, out, err = cli(f"{line} --seeds 0 1 2")
    assert status == 1
    assert "4 of 6 runs failed" in err and "bad.hdf5, row 2" in err and blocked.name in err
    assert "skipping 1 finished" in out
    assert len(list(tmp_path.glob("s/*/result.json"))) == 2

    write_hdf5(logs, episodes([9, 9], seed=1))
    status, _, err = cli(line)
    assert status == 2 and "logs.hdf5 has changed" in err
    assert "not a sweep's folder" in cli(line.replace("--out s", "--out ."))[2]


def test_a_worker_that_dies_fails_its_own_run_alone(logs, tmp_path):
    class KillsOne(Reporter):
        def progress(self, phase, done, total):
            if phase == "sweep" and not killed:
                killed.append(multiprocessing.active_children()[0])
                killed[0].kill()

    killed, shared = [], TrainConfig(dataset=str(logs), device="cpu", steps=30, **TINY)
    runs, executor = list_runs(Grid(seeds=(0, 1)), shared), LocalExecutor(shared, 1, 1)
    failures = sweep(runs, shared, tmp_path / "s", executor, KillsOne())
    assert failures == {runs[0].name: "its process died with status -9."}
    assert sweep(runs, shared, tmp_path / "s", executor) == {}


def test_a_killed_sweep_goes_on_to_the_same_table_and_repeats_no_run(cli, logs, tmp_path):
    line = f"sweep --datasets logs.hdf5 --variants cdt dt --seeds 0 1 --steps 600 {SMALL} --workers"
    assert cli(f"{line} 2 --out whole")[0] == 0
    broken = tmp_path / "broken"
    with subprocess.Popen(
        [sys.executable, "-m", "cdt_fast", *f"{line} 1 --out broken".split()]
    ) as job:
        while len(list(broken.glob("*/metrics.jsonl"))) < 2 and job.poll() is None:
            time.sleep(0.002)
        os.kill(job.pid, signal.SIGKILL)
    for run in broken.glob("*/"):  # its worker saves and follows it
        with filelock.FileLock(run / ".lock", timeout=60):
            pass
    finished = {path: path.stat().st_mtime_ns for path in broken.glob("*/result.json")}
    assert 1 <= len(finished) < 4

    assert cli(f"{line} 2 --out broken")[0] == 0
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert cli("report whole")[0] == cli("report broken")[0] == 0
    for name in ("table.md", "table.csv"):
        assert (broken / name).read_text() == (tmp_path / "whole" / name).read_text()
    for path in broken.glob("*/policy.safetensors"):
        twin = tmp_path / "whole" / path.relative_to(broken)
        assert_same_tensors(load_file(path), load_file(twin))


def test_a_seed_on_an_axis_cannot_be_left_open():
    with pytest.raises(InputError, match="--seed must be a whole number"):
        list_runs(Grid(seeds=(None,)), TrainConfig())
