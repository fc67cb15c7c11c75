"""A run's config.json makes that run again."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from cdt_fast import TrainConfig, Trainer
from cdt_fast.data.store import open_store
from cdt_fast.engine import host
from cdt_fast.errors import InputError
from tests.helpers import assert_same_tensors, episodes, tiny_trainer, write_hdf5
from tests.test_formats import V1, V2

pytestmark = pytest.mark.usefixtures("no_plots")


def assert_same_policy(a, b):
    assert_same_tensors(*(load_file(run / "policy.safetensors") for run in (a, b)))


def doubts(trainer):
    return [note for note in trainer.plan.notes() if "--config" in note]


def test_a_run_on_named_columns_comes_again_from_another_folder(cli, tmp_path, monkeypatch):
    table = np.random.default_rng(0).normal(size=(60, 4))
    np.savetxt("a.csv", table, delimiter=",", header="p,q,u,gain", comments="")
    flags = "--observation-columns q p --action-columns u --reward-column gain --episode-steps 10"
    assert cli(f"train --dataset a.csv {flags} --steps 6 --width 8 --device cpu --out run")[0] == 0
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, out, _ = cli("train --config ../run/config.json")
    assert status == 0 and "may differ" not in out
    assert_same_policy(tmp_path / "run", tmp_path / "elsewhere/runs/a-cdt-seed0")

    np.savetxt("../a.csv", table[:50], delimiter=",", header="p,q,u,gain", comments="")
    (doubt,) = doubts(Trainer(TrainConfig.from_file("../run")))
    assert "the fingerprint differs" in doubt


def test_built_in_data_keeps_its_size_and_the_run_its_arithmetic(tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    flags = {"dataset_steps": 300, "steps": 2, "eval_episodes": 0, "batch_size": 64}
    flags |= {"variant": "dt", "layers": 1}
    with host.own_modes(threads=2):
        tiny_trainer("builtin:dosing", **flags, matmul="mm", out=first).fit()
    with host.own_modes(threads=1):
        trainer = Trainer(TrainConfig.from_file(first, out=again))
        assert "(2 threads)" in trainer.fit()["runtime"] and not doubts(trainer)
        (doubt,) = doubts(Trainer(TrainConfig.from_file(first, backend="reference")))
    assert_same_policy(first, again)
    assert "computed with backend cpu" in doubt


def test_a_run_on_several_sources_has_the_same_data_again(tmp_path):
    sources = [write_hdf5(tmp_path / "a.hdf5", episodes([9, 9], 2, 1)), "builtin:dosing"]
    flags = {"dataset_steps": 100, "steps": 1, "eval_episodes": 0, "variant": "dt"}
    tiny_trainer(sources, **flags, out=tmp_path / "run").fit()
    trainer = Trainer(TrainConfig.from_file(tmp_path / "run"))
    assert len(trainer.plan.data.rewards) == 118 and not doubts(trainer)


def test_a_run_from_a_machine_that_this_is_not_says_so(logs, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    tiny_trainer(logs, steps=1, variant="dt", out=tmp_path / "run").fit()
    path = tmp_path / "run/config.json"
    gpu = {"device": "cuda:0", "backend": "triton", "precision": "tf32", "runtime": "device cuda:0"}
    path.write_text(json.dumps(json.loads(path.read_text()) | gpu))
    (doubt,) = doubts(Trainer(TrainConfig.from_file(path)))
    assert "computed with device cuda, backend triton, precision tf32" in doubt


def test_a_run_that_changed_its_arithmetic_on_the_way_says_so(logs, tmp_path):
    flags = {"variant": "dt", "out": tmp_path / "run"}
    tiny_trainer(logs, **flags, steps=1).fit()
    tiny_trainer(logs, **flags, steps=2, resume=True, backend="reference").fit()
    (doubt,) = doubts(Trainer(TrainConfig.from_file(tmp_path / "run")))
    assert "was resumed with" in doubt and "backend reference" in doubt


def test_what_a_run_left_open_follows_the_flags_that_change_it(logs, tmp_path):
    tiny_trainer(logs, steps=10, holdout=0.2, out=tmp_path / "run").fit()
    trainer = Trainer(TrainConfig.from_file(tmp_path / "run", steps=50, variant="bc"))
    assert (trainer.settings.warmup_steps, trainer.plan.target_return) == (5, None)
    assert (trainer.plan.holdout, trainer.settings.width) == (0.2, 12)


def test_a_flag_replaces_the_runs_reward_and_its_variants_target(tmp_path):
    table, log = np.random.default_rng(0).normal(size=(60, 3)), tmp_path / "a.csv"
    np.savetxt(log, table, delimiter=",", header="p,u,cost", comments="")
    flags = {"observation_columns": "p", "action_columns": "u", "episode_steps": 10, "steps": 1}
    tiny_trainer(log, **flags, cost_column="cost", target_return=3, out=tmp_path / "run").fit()
    plan = Trainer(TrainConfig.from_file(tmp_path / "run", reward_formula="2*p", variant="bc")).plan
    np.testing.assert_allclose(plan.log.rewards, 2 * table[:, 0], rtol=1e-6)
    assert plan.target_return is None


@pytest.mark.parametrize("version", [V1, V2], ids=["1", "2"])
def test_an_earlier_releases_run_comes_again(version, tmp_path, monkeypatch):
    data = open_store(V1 / "store", "v1")
    arrays = {name: getattr(data, name) for name in ("observations", "actions", "rewards")}
    arrays["terminals"] = np.isin(np.arange(len(data.rewards)), data.episode_starts - 1)
    monkeypatch.chdir(tmp_path)
    write_hdf5("logs.hdf5", arrays)
    path, given = shutil.copy(version / "run/config.json", "old.json"), {}
    if version == V2:
        with pytest.raises(InputError, match=r"old\.json: this run had arrays in memory"):
            TrainConfig.from_file(path)
        given = {"dataset": arrays}
    trainer = Trainer(TrainConfig.from_file(path, **given))
    summary, end = trainer.fit(), json.loads((version / "expected.json").read_text())["end"]
    assert {name: summary[name] for name in end} == pytest.approx(end, rel=1e-3)
    (doubt,) = doubts(trainer)
    assert "cdt-fast 0." in doubt


def test_a_runs_other_files_are_no_settings(tmp_path):
    (summary,) = (V1 / "sweep").glob("*/summary.json")
    with pytest.raises(InputError, match=r"summary\.json: this is not a run's config"):
        TrainConfig.from_file(summary)
    assert TrainConfig.from_file(summary.parent).env == "Pendulum-v1"
    (tmp_path / "config.json").write_text('{"format_version": 9}')
    with pytest.raises(InputError, match="Upgrade cdt_fast"):
        TrainConfig.from_file(tmp_path)
