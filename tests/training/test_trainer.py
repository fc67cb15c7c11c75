import dataclasses
import errno
import json
import os

import numpy as np
import pytest
from safetensors.torch import load_file

from cdt_fast import Policy, TrainConfig
from cdt_fast.config import Settings, resolve_settings
from cdt_fast.errors import InputError, TrainingError
from cdt_fast.reporter import Reporter
from cdt_fast.runs import folder
from tests.helpers import (
    TRITON_DEVICE,
    VARIANTS,
    assert_same_tensors,
    episodes,
    tiny_trainer,
    write_hdf5,
)


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


class InterruptAt(Reporter):
    def __init__(self, step):
        self.step = step

    def progress(self, phase, done, total):
        if done == self.step:
            raise KeyboardInterrupt


def interrupted(logs, step, **changes):
    trainer = tiny_trainer(logs, **changes)
    trainer.reporter = InterruptAt(step)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()


def test_the_paper_preset_is_appendix_b():
    s = resolve_settings(TrainConfig(), "paper")
    assert (s.layers, s.heads, s.width, s.batch_size, s.context) == (3, 1, 128, 64, 20)
    assert (s.learning_rate, s.alpha_learning_rate, s.weight_decay) == (1e-4, 2e-5, 1e-4)
    assert (s.gradient_clip, s.dropout, s.steps, s.action_error_threshold) == (0.25, 0.1, 1e5, 0.38)
    assert set(vars(s)) <= {field.name for field in dataclasses.fields(TrainConfig)}
    assert resolve_settings(TrainConfig(steps=300, dropout=0), "paper") == Settings(
        steps=300, dropout=0
    )


def test_the_floor_of_alpha_follows_the_preset_and_yields_to_a_lower_cap():
    assert [resolve_settings(TrainConfig(), x).alpha_min for x in ("paper", "quick")] == [0.3, 10]
    assert resolve_settings(TrainConfig(alpha_max=2), "quick").alpha_min == 2


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_leaves_its_whole_folder(variant, logs, tmp_path):
    run = tmp_path / "run"
    summary = tiny_trainer(logs, steps=30, variant=variant, out=run).fit()
    assert {path.name for path in run.glob("[!.]*")} == {
        *("config.json", "metrics.jsonl", "summary.json", "curves.png", "tensorboard"),
        *(() if variant in ("dt", "bc", "cdt-v") else ("heldout.png",)),
        *("policy.safetensors", "checkpoint.safetensors"),
    }
    assert [row["step"] for row in rows(run)] == [20, 30]
    assert ("alpha" in rows(run)[0]) == (variant == "cdt")
    assert json.loads((run / "summary.json").read_text()) == summary | {"format_version": 2}
    assert (summary["steps"], summary["backend"], summary["return_mean"]) == (30, "cpu", None)
    config = json.loads((run / "config.json").read_text())
    assert (config["preset"], config["warmup_steps"], config["width"]) == ("quick", 3, 12)
    assert config["action_error_threshold"] == pytest.approx(0.19)
    assert config["fingerprint"] and config["versions"]["torch"] and config["matmul"]


def test_steps_taken_by_hand_count_towards_the_run(logs, tmp_path):
    trainers = [tiny_trainer(logs, steps=4, out=tmp_path / str(i)) for i in range(3)]
    for trainer, by_hand in zip(trainers, (0, 2, 4), strict=True):
        for _ in range(by_hand):
            trainer.step()
        assert trainer.fit()["steps"] == 4
        assert_same_tensors(trainer.engine.learner.weights(), trainers[0].engine.learner.weights())


def test_a_run_never_overwrites_another(logs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [tiny_trainer(logs, steps=1).fit()["out"] for _ in range(2)]
    assert names == ["runs/logs-cdt-seed0", "runs/logs-cdt-seed0-2"]
    with pytest.raises(InputError, match="already in use"):
        tiny_trainer(logs, out=names[0])

    early, late = (tiny_trainer(logs, steps=1, out="shared") for _ in range(2))
    with folder.locked(tmp_path / "shared"), pytest.raises(InputError, match="another process"):
        early.fit()
    early.fit()
    with pytest.raises(InputError, match="already in use"):
        late.fit()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("stop", [3, 18])
def test_a_resumed_run_equals_an_unbroken_one(stop, backend, logs, tmp_path):
    options = {
        "steps": 25,
        "dropout": 0.1,
        "checkpoint_every": 7,
        "log_every": 4,
        "backend": backend,
    }
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    tiny_trainer(logs, **options, out=whole).fit()
    interrupted(logs, stop, **options, out=broken)
    tiny_trainer(logs, **options, out=broken, resume=True).fit()
    assert_same_tensors(*(load_file(run / "checkpoint.safetensors") for run in (whole, broken)))
    untimed = [[row | {"steps_per_second": 0} for row in rows(run)] for run in (whole, broken)]
    assert untimed[0] == untimed[1]


def test_a_checkpoint_loads_in_another_back_end(logs, tmp_path):
    options = {"steps": 12, "checkpoint_every": 6}
    expected = tiny_trainer(logs, **options, out=tmp_path / "whole").fit()
    interrupted(logs, 8, **options, out=tmp_path / "run")
    got = tiny_trainer(
        logs, **options, out=tmp_path / "run", resume=True, backend="reference"
    ).fit()
    assert got["action_error"] == pytest.approx(expected["action_error"], rel=1e-4)


def test_resuming_refuses_other_settings_or_data(logs, tmp_path):
    options = {"steps": 2, "out": tmp_path / "run"}
    tiny_trainer(logs, **options).fit()
    with pytest.raises(InputError, match="has --seed 0, not 1"):
        tiny_trainer(logs, **options, resume=True, seed=1).fit()
    other = write_hdf5(tmp_path / "other.hdf5", episodes([30], seed=1))
    with pytest.raises(InputError, match="other data"):
        tiny_trainer(other, **options, resume=True).fit()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_divergence_stops_the_run_and_saves_no_bad_policy(backend, logs, tmp_path):
    trainer = tiny_trainer(
        logs, learning_rate=1e6, weight_decay=1e6, out=tmp_path / "run", backend=backend
    )
    with pytest.raises(TrainingError, match=r"diverged.* by step 20.*--learning-rate"):
        trainer.fit()
    assert not (tmp_path / "run/policy.safetensors").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(logs, tmp_path, monkeypatch):
    run = tmp_path / "run"
    interrupted(logs, 7, steps=10, checkpoint_every=5, out=run)
    before = {path.name: path.read_bytes() for path in run.glob("*.safetensors*")}

    class FillsTheDisk(Reporter):
        def progress(self, phase, done, total):
            monkeypatch.setattr(os, "fsync", full)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = tiny_trainer(logs, steps=10, checkpoint_every=5, out=run, resume=True)
    trainer.reporter = FillsTheDisk()
    with pytest.raises(OSError, match=r"checkpoint\.safetensors"):
        trainer.fit()
    assert {path.name: path.read_bytes() for path in run.glob("*.safetensors*")} == before


def test_the_unit_of_reward_does_not_change_the_actions(tmp_path):
    actions = []
    for factor in (1, 1024):
        arrays = episodes([20, 9, 31])
        path = write_hdf5(tmp_path / "logs.hdf5", arrays | {"rewards": arrays["rewards"] * factor})
        tiny_trainer(path, steps=20, out=tmp_path / str(factor)).fit()
        policy = Policy.load(tmp_path / str(factor))
        actions.append([policy.act(observation) for observation in arrays["observations"][:9]])
    assert np.array_equal(*actions)


def test_actions_past_the_tasks_bounds_are_clipped_and_counted(tmp_path):
    arrays = episodes([10], 11, 3)
    arrays["actions"][:, 1] = -3
    trainer = tiny_trainer(write_hdf5(tmp_path / "a.hdf5", arrays), env="hopper", eval_episodes=0)
    trainer.step()
    assert trainer.plan.normalisation.clipped_actions == 10
    assert (trainer.engine.feed.batch.actions[:, 0, 1] == -1).all()
    assert (trainer.plan.target_return, trainer.plan.size.time_steps) == (3600, 1000)


def test_another_task_gives_its_own_bounds_and_no_normalised_score(tmp_path):
    pytest.importorskip("gymnasium")
    logs = write_hdf5(tmp_path / "a.hdf5", episodes([20, 20], 3, 1))
    trainer = tiny_trainer(logs, env="Pendulum-v1", steps=2, eval_episodes=2, out=tmp_path / "run")
    summary = trainer.fit()
    assert trainer.plan.normalisation.scaling.action_high.tolist() == [2]
    assert summary["return_mean"] < -100
    assert summary["normalized_score"] is None


@pytest.mark.triton
def test_a_short_walker2d_run_goes_through_the_triton_kernels(tmp_path):
    pytest.importorskip("mujoco")
    options = {
        "env": "walker2d",
        "dataset_steps": 2000,
        "steps": 3,
        "eval_episodes": 2,
        "layers": 1,
    }
    fast, plain = (
        tiny_trainer(
            "builtin:medium", **options, backend=name, device=on, out=tmp_path / name
        ).fit()
        for name, on in [("triton", TRITON_DEVICE), ("reference", "cpu")]
    )
    assert fast["backend"] == "triton"
    for name in ("reward_loss", "action_error", "return_mean", "estimated_return_mean"):
        assert fast[name] == pytest.approx(plain[name], rel=0.02)
