import json
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import episodes, write_hdf5

pytest.importorskip("tyro")
TINY = "--device cpu --width 8 --context 3 --batch-size 4 --steps 30"


def test_train_says_what_it_uses_and_its_last_lines_run(cli, tmp_path):
    pytest.importorskip("mujoco")
    command = f"-m cdt_fast.train --env HOPPER --dataset-steps 500 --eval-episodes 2 {TINY}"
    result = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, *lines = result.stdout.splitlines()
    for fact in ("device cpu", "backend cpu", "preset quick", "builtin:medium", "not D4RL"):
        assert fact in first
    assert "training: 30/30 steps" in result.stderr

    scope = {"observation": np.zeros(11)}
    exec("\n".join(line.strip() for line in lines if line.startswith("    ")), scope)
    assert scope["action"].shape == (3,)

    summary = json.loads((tmp_path / "runs/hopper-cdt-seed0/summary.json").read_text())
    status, out, _ = cli("evaluate runs/hopper-cdt-seed0 --episodes 2 --device cpu --json")
    assert status == 0
    for name in ("return_mean", "normalized_score", "estimated_return_mean"):
        assert json.loads(out)[name] == summary[name] != 0


def test_describe_prints_one_json_object(cli, tmp_path):
    write_hdf5(tmp_path / "a.hdf5", episodes([2, 3]) | {"rewards": np.arange(5.0)})
    status, out, _ = cli("describe a.hdf5 --json")
    expected = {"steps": 5, "episodes": 2, "observation_dim": 5, "action_dim": 3}
    expected |= {"return_min": 1, "return_mean": 5, "return_max": 9}
    assert status == 0
    assert json.loads(out).items() >= expected.items()
    assert "min 1, mean 5, max 9" in cli("describe a.hdf5")[1]


def test_describe_gives_the_spread_and_the_ranges_and_plots_them(cli, tmp_path):
    (tmp_path / "a.csv").write_text("obs_a,obs_b,action_$x^,reward,done\n1,5,-0.5,2,1\n2,5,4,8,1\n")
    status, out, _ = cli("describe a.csv --plot plots/a.png")
    assert status == 0
    assert "deviation 3, quartiles 3.5, 5, 6.5" in out and "from -0.5 to 4" in out
    assert "2: obs_a, obs_b" in out and "are ignored: obs_b." in out
    assert (tmp_path / "plots/a.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_takes_several_targets_and_any_reward_source(cli, tmp_path):
    assert cli(f"train --dataset builtin:dosing --dataset-steps 500 --out run {TINY}")[0] == 0
    line, earned = "evaluate run --episodes 2 --device cpu --json", set()
    for source in ("model", "true", "mean", "zero"):
        facts = json.loads(cli(f"{line} --reward-source {source}")[1])
        assert (facts["estimated_return_mean"] is None) == (source != "model")
        earned.add(facts["return_mean"])
    assert len(earned) == 4

    low, high = json.loads(cli(f"{line} --target-returns -5 900")[1])["targets"]
    assert low["miss_mean"] == pytest.approx(low["return_mean"] + 5)
    assert json.loads(cli(f"{line} --target-return 900")[1]).items() >= high.items()
    assert (tmp_path / "run/targets.png").exists()


def test_a_name_with_markup_stays_text(cli, logs):
    name = logs.rename(logs.with_name(r"[red]$\oops${x}.hdf5")).name
    status, out, _ = cli(f"train --dataset {name} {TINY}")
    assert status == 0
    assert name in out
    assert name in cli(f"describe {name}")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "no command 'trian'"),
        ("train", "needs --env"),
        ("train --env walker2d --stepz 3", "--stepz"),
        ("train --env walker2d --variant cql", "cql"),
        ("train --env walker2d --steps 0", "--steps must be a whole number from 1 to"),
        ("train --env walker2d --dropout nan", "--dropout must be a number from 0 to 0.9"),
        ("train --env walker2d --preset quick --heads 5", "--heads 5 does not divide --width 64"),
        ("train --env walker2d --batch-size 9000 --context 1000", "2^31"),
        ("train --env walker2d --device tpu", "--device must be"),
        ("train --env walker2d --device cuda:99", "CUDA GPUs"),
        ("train --env walker2d --device cpu --precision tf32", "needs a GPU"),
        ("train --env walker2d --dataset builtin:best", "no dataset builtin:best"),
        ("train --env walker2d --resume", "--resume needs --out"),
        ("train --env walker2d --resume --out nowhere", "nowhere has no checkpoint"),
        ("train --env walker2d --out logs.hdf5", "already in use"),
        ("train --dataset logs.hdf5 --out logs.hdf5/run", "logs.hdf5/run: Not a directory"),
        ("train --dataset missing.hdf5", "missing.hdf5: no such file"),
        ("train --dataset logs.hdf5 --env hopper --eval-episodes 0", "Hopper-v4 has 11 and 3"),
        ("describe .", "no Minari dataset, and no CSV"),
        ("describe logs.hdf5 --plot logs.hdf5", "name a file that ends in .png"),
        ("describe logs.hdf5 --reward-column gain", "no array named gain"),
        ("describe builtin:medium --env hopper --end-flags done", "takes no column or end flags"),
        ("train --env no_such_module:A-v0", "No module named"),
        ("train --dataset logs.hdf5 --holdout 0.9", "--holdout must be a number from 0 to 0.5"),
        ("export . --out a.onnx", "policy.safetensors: no such file"),
        ("sweep --envs hopper", "needs --out"),
        ("sweep --envs hoper --out runs", "no such task"),
        ("sweep --envs hopper --seeds -1 --out runs", "--seed must be"),
        ("sweep --envs hopper --heads 5 --device cpu --out runs", "does not divide"),
        ("sweep --datasets missing.csv --out s", "missing.csv: no such file"),
        ("report nowhere", "no such folder"),
        ("report .", "no sweep in it"),
        ("evaluate .", "policy.safetensors: no such file"),
    ],
)
def test_bad_input_gets_one_error_and_status_2(line, message, cli, logs, tmp_path):
    status, _, err = cli(line)
    assert status == 2
    assert message in err
    assert "Traceback" not in err
    assert not (tmp_path / "runs").exists()


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cdt_fast.train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--action-error-threshold" in result.stdout
    assert " torch\n" not in result.stderr


def test_a_report_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; import cdt_fast.study.report.write"
    subprocess.run([sys.executable, "-c", code], check=True)
