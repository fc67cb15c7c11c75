"""A stored run goes on as it began, shows how far it came, and is refused if it is damaged."""

import json
import shutil

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

from cdt_fast import _C, Policy, TrainConfig, Trainer
from cdt_fast.engine import host
from cdt_fast.errors import InputError, TrainingError
from cdt_fast.runs import checkpoint, folder
from tests.helpers import assert_same_tensors, episodes, tiny_trainer
from tests.test_formats import V1
from tests.training.test_trainer import interrupted

FLAGS = {"steps": 10, "checkpoint_every": 4, "batch_size": 64}
pytestmark = pytest.mark.usefixtures("no_plots")


def rewrite_header(path, edit):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["cdt_fast"])
    edit(header)
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    save_file(tensors, path, {"cdt_fast": json.dumps(header)})


@pytest.mark.parametrize("in_checkpoint", [True, False])
def test_a_resumed_run_computes_as_it_began(in_checkpoint, logs, tmp_path, monkeypatch):
    whole, run = tmp_path / "whole", tmp_path / "run"
    with host.own_modes(threads=2), monkeypatch.context() as patch:
        patch.setenv("CDT_FAST_SIMD", next(iter(_C.SIMD_LEVELS)))
        tiny_trainer(logs, **FLAGS, matmul="mm", out=whole).fit()
        interrupted(logs, 6, **FLAGS, matmul="mm", out=run)
    if not in_checkpoint:
        path = run / folder.CHECKPOINT
        rewrite_header(path, lambda x: (x.pop("setup"), x.pop("sha256"), x.update(version=1)))
    with host.own_modes(threads=1):
        summary = tiny_trainer(logs, **FLAGS, out=run, resume=True).fit()
        assert torch.get_num_threads() == 1
    assert summary["runtime"] == "device cpu (2 threads) | backend cpu (fp32, portable, mm)"
    for name in (folder.CHECKPOINT, "policy.safetensors"):
        assert_same_tensors(load_file(whole / name), load_file(run / name))


def test_a_run_resumes_from_its_folder_alone(logs, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    flags = FLAGS | {"variant": "dt", "seed": 5, "dropout": 0.2, "log_every": 3, "episode_steps": 9}
    first = tiny_trainer(logs, **flags, out=whole)
    first.fit()
    interrupted(logs, 6, **flags, out=run)
    for name, value, had in [("seed", 0, 5), ("dropout", 0, 0.2), ("variant", "bc", "dt")]:
        with pytest.raises(InputError, match=f"has --{name} {had}, not {value}"):
            Trainer(TrainConfig(out=run, resume=True, **{name: value}))
    with pytest.raises(InputError, match="this run has --"):
        Trainer(TrainConfig(out=run, resume=True, preset="paper"))
    resumed = Trainer(TrainConfig(out=run, resume=True, discount=0.5))  # dt has no critic
    resumed.fit()
    assert resumed.settings == first.settings
    assert_same_tensors(*(load_file(x / folder.CHECKPOINT) for x in (whole, run)))


def test_a_checkpoint_never_causes_an_import(logs, tmp_path):
    interrupted(logs, 6, **FLAGS, out=tmp_path / "run")
    path = tmp_path / "run" / folder.CHECKPOINT
    rewrite_header(path, lambda x: (x["recipe"].update(env="planted:A-v0"), x.pop("sha256")))
    with pytest.raises(InputError, match="has --env planted:A-v0, not None"):
        tiny_trainer(logs, **FLAGS, out=tmp_path / "run", resume=True)


def test_other_arithmetic_is_refused_but_another_back_end_is_a_move(logs, tmp_path):
    flags = FLAGS | {"out": tmp_path / "run"}
    interrupted(logs, 6, **flags, matmul="mm")
    for name, value, began in [("matmul", "mkl", "mm"), ("precision", "bf16", "fp32")]:
        with pytest.raises(InputError, match=f"has --{name} {began}, not {value}"):
            tiny_trainer(logs, **flags, resume=True, **{name: value})
    moved = tiny_trainer(logs, **flags, resume=True, backend="reference")
    assert any("began with backend cpu" in note for note in moved.plan.notes())
    moved.fit()
    assert tiny_trainer(logs, **flags, resume=True).runtime.backend == "reference"


def test_a_run_from_a_gpu_moves_to_a_cpu_only_when_told(logs, tmp_path, monkeypatch):
    flags = FLAGS | {"out": tmp_path / "run", "device": "auto"}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    interrupted(logs, 6, **flags)
    setup = {"device": "cuda", "backend": "triton", "precision": "tf32", "threads": None}
    path = tmp_path / "run" / folder.CHECKPOINT
    rewrite_header(path, lambda x: (x["setup"].update(setup), x.pop("sha256")))
    with pytest.raises(InputError, match=r"cannot compute as the run did: --device cuda"):
        tiny_trainer(logs, **flags, resume=True)
    assert tiny_trainer(logs, **flags | {"device": "cpu"}, resume=True).fit()["steps"] == 10


def test_a_run_whose_target_was_a_fragments_return_resumes_with_it(tmp_path):
    arrays = episodes([20, 20, 2]) | {"rewards": np.linspace(-1, -2, 42)}
    flags = FLAGS | {"out": tmp_path / "run"}
    interrupted(arrays, 6, **flags, target_return=-4)
    tiny_trainer(arrays, **flags, resume=True).fit()
    assert Policy.load(tmp_path / "run").target_return == -4


def test_an_unfinished_policy_shows_its_step(logs, tmp_path, cli):
    interrupted(logs, 6, **FLAGS, out=tmp_path / "run")
    policy = Policy.load(tmp_path / "run")
    assert (policy.steps_trained, policy.steps_planned) == (4, 10)
    assert "from step 4 of 10" in cli("export run --out a.onnx")[1]
    tiny_trainer(logs, **FLAGS, out=tmp_path / "run", resume=True).fit()
    assert Policy.load(tmp_path / "run").steps_trained == 10
    assert "from step" not in cli("export run --out a.onnx")[1]


@pytest.mark.parametrize("name", ["policy.safetensors", folder.CHECKPOINT])
def test_damage_anywhere_in_a_file_is_refused(name, logs, tmp_path):
    flags = FLAGS | {"out": tmp_path / "run"}
    interrupted(logs, 6, **flags)
    path = tmp_path / "run" / name
    sound = path.read_bytes()
    starts = np.linspace(0, len(sound) - 4096, 7, dtype=int)
    versions = [sound[:i] + bytes(4096) + sound[i + 4096 :] for i in starts]
    versions.append(sound[:-4] + bytes([sound[-4] ^ 1]) + sound[-3:])
    versions.append(sound.replace(b'\\"steps_trained\\": 4', b'\\"steps_trained\\": 5'))
    versions.append(sound.replace(b'\\"rows\\": 1', b'\\"rows\\": 0'))
    assert len(set(versions) - {sound}) == 9
    for damaged in set(versions) - {sound}:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{name}: .*(damaged|not a whole)"):
            if name == folder.CHECKPOINT:
                tiny_trainer(logs, **flags, resume=True).fit()
            else:
                Policy.load(path)


def test_a_checkpoints_choices_are_read_without_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "load_tensors", None)
    saved = checkpoint.saved_choices(shutil.copytree(V1 / "run", tmp_path / "run"))
    assert (saved["threads"], saved["matmul"], saved["holdout"]) == (2, "mm", 0)


def test_a_loss_that_diverged_is_reported_before_any_evaluation(logs, tmp_path, monkeypatch):
    trainer = tiny_trainer(logs, steps=2, out=tmp_path / "run")
    trainer.engine.learner.untaken()["totals.reward_loss"].fill_(torch.inf)
    monkeypatch.setattr("cdt_fast.training.callbacks.validate", None)
    with pytest.raises(TrainingError, match="diverged: reward_loss became inf"):
        trainer.fit()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_last_update_that_wrecks_the_networks_is_divergence(backend, logs, tmp_path):
    """Its losses and its weights are all finite."""
    flags = {"steps": 1, "learning_rate": 1e6, "weight_decay": 1e6, "backend": backend}
    with pytest.raises(TrainingError, match="diverged: the networks' outputs overflowed"):
        tiny_trainer(logs, **flags, variant="dt-r", out=tmp_path / "run").fit()
    assert not (tmp_path / "run/policy.safetensors").exists()
