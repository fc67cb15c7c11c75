import json
import shutil

import pytest

from cdt_fast import _C
from cdt_fast.config import TrainConfig
from cdt_fast.ops.cpu.matmul import has_bf16, libraries
from cdt_fast.reporter import Reporter
from cdt_fast.study.report.results import load_results
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.local import LocalExecutor
from cdt_fast.study.sweep.runner import sweep
from tests.helpers import TINY, episodes, write_hdf5
from tests.study.test_sweep import SMALL
from tests.test_formats import V1

LINE = f"sweep --datasets logs.hdf5 --steps 3 {SMALL} --variant dt --out s"


def configs(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/config.json"))]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("--study paper --seed 0", 45),
        ("--study paper --variant cdt", 54),
        ("--study paper --dataset builtin:medium --seed=0", 15),
        ("--study reward-model --variant cdt --seed 0", 1),
        ("--env hopper", 1),
        ("--seeds 1 2 --seed 0 --env hopper", None),
        ("--study paper --data d4rl --dataset builtin:medium", None),
    ],
)
def test_a_flag_equal_to_its_default_counts(cli, monkeypatch, flags, count):
    monkeypatch.setattr("cdt_fast.study.sweep.runner.sweep", lambda *_: {})
    status, out, _ = cli(f"sweep {flags} --out s")
    assert f"Done: {count} runs" in out if count else status == 2


def test_a_file_edited_during_a_sweep_changes_none_of_its_runs(logs, tmp_path):
    class Edits(Reporter):
        def line(self, text):
            if text.startswith("data "):
                write_hdf5(logs, episodes([9, 9], seed=1))
            elif text.startswith("[1/2]"):
                logs.unlink()

    shared = TrainConfig(dataset=str(logs), device="cpu", steps=2, variant="dt", **TINY)
    runs, out = list_runs(Grid(seeds=(0, 1)), shared), tmp_path / "s"
    assert sweep(runs, shared, out, LocalExecutor(shared, 1, 1), Edits()) == {}
    assert [x["dataset_steps"] for x in configs(out)] == [63, 63]


def test_later_runs_compute_as_the_first_did(cli, logs, tmp_path, monkeypatch):
    other = libraries()[1]
    levels = list(_C.SIMD_LEVELS)
    monkeypatch.setenv("CDT_FAST_SIMD", levels[0])
    assert cli(f"{LINE} --threads 2 --matmul {other}")[0] == 0
    monkeypatch.setenv("CDT_FAST_SIMD", levels[-1])
    assert len(levels) == 1 or "CDT_FAST_SIMD" in cli(LINE)[2]
    monkeypatch.delenv("CDT_FAST_SIMD")

    for flags in (f"--matmul {libraries()[0]}", "--threads 1", "--backend reference"):
        status, _, err = cli(f"{LINE} --seeds 0 1 {flags}")
        assert status == 2 and f"Leave out {flags.split()[0]}" in err
    assert cli(f"{LINE} --seeds 0 1 --precision fp32")[0] == 0
    first, second = configs(tmp_path / "s")
    assert first["runtime"] == second["runtime"] and second["matmul"] == other


@pytest.mark.skipif(not has_bf16(), reason="needs bf16")
def test_a_sweep_in_bf16_stays_in_it(cli, logs, tmp_path):
    assert cli(f"{LINE} --precision bf16")[0] == cli(f"{LINE} --seeds 0 1")[0] == 0
    assert [x["precision"] for x in configs(tmp_path / "s")] == ["bf16", "bf16"]
    assert "--precision bf16, not fp32" in cli(f"{LINE} --precision fp32")[2]


@pytest.mark.parametrize("axis", ["backend=cpu,reference", "preset=quick,paper"])
def test_an_axis_that_would_decide_the_precision_leaves_all_runs_in_fp32(axis, cli, logs, tmp_path):
    assert cli(f"{LINE} --vary {axis}")[0] == 0
    assert [x["precision"] for x in configs(tmp_path / "s")] == ["fp32", "fp32"]


def test_a_sweep_in_fp32_stays_in_it_though_its_back_end_is_an_axis(cli, logs, tmp_path):
    assert cli(f"{LINE} --precision fp32 --vary backend=cpu")[0] == 0
    assert cli(f"{LINE} --seeds 0 1")[0] == 0
    assert [x["precision"] for x in configs(tmp_path / "s")] == ["fp32", "fp32"]


@pytest.mark.skipif("mkl" not in libraries() or "avx2" not in _C.SIMD_LEVELS, reason="needs MKL")
def test_a_version_1_sweep_takes_more_runs(cli, tmp_path):
    pytest.importorskip("gymnasium")
    out = shutil.copytree(V1 / "sweep", tmp_path / "s")
    write_hdf5(tmp_path / "more.hdf5", episodes([5, 5], 3, 1))
    line = "sweep --env Pendulum-v1 --dataset more.hdf5 --steps 2 --batch-size 2 --context 2"
    status, _, err = cli(f"{line} --width 4 --layers 1 --eval-episodes 1 --out s")
    assert status == 0, err
    assert [(x["simd"], x["matmul"]) for x in configs(out)] == [("avx2", "mkl")] * 2
    report = cli("report s")[1]
    assert "come from cdt-fast 0.1.0 and " in report and "missing" not in report


def test_a_run_with_a_damaged_file_is_missing_until_it_is_done_again(cli, logs, tmp_path):
    def errors():
        results = load_results(tmp_path / "s")
        return results.values(*results.rows, *results.columns)

    line = f"{LINE} --seeds 0 1 2 3 4"
    assert cli(line)[0] == 0
    before = errors()
    damage = ("result.json", "config.json", "metrics.jsonl", "summary.json")
    for run, name in zip(sorted(tmp_path.glob("s/*/")), damage, strict=False):
        (run / name).write_bytes((run / name).read_bytes()[:20])
    with (run / "checkpoint.safetensors").open("r+b") as file:  # the last of them
        file.seek(-4096, 2)
        file.write(bytes(4096))
    assert list(errors()) == [4]

    status, out, err = cli(line)
    assert status == 0 and "skipping 1 finished" in out, err
    assert out.count("begins again") == len(list(tmp_path.glob("s/*.damaged-*/config.json"))) == 3
    assert errors() == before


def test_dataset_steps_sizes_a_sweeps_built_in_data_alone(cli, logs, tmp_path):
    pytest.importorskip("gymnasium")
    line = f"{LINE} --dataset-steps 100 --eval-episodes 0"
    assert "this sweep has none" in cli(line)[2]
    assert cli(line.replace("logs.hdf5", "builtin:dosing logs.hdf5"))[0] == 0
    assert [x["dataset_steps"] for x in configs(tmp_path / "s")] == [100, 63]
    assert cli(line)[0] == 0  # a folder that has the setting goes on with it
