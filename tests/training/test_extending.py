"""Runs that go on past their end, and the best policy that they met."""

import json

import pytest
from safetensors.torch import load_file

from cdt_fast import Policy, TrainConfig, Trainer
from cdt_fast.acting import policy_file
from cdt_fast.errors import InputError
from tests.helpers import assert_same_tensors, episodes, tiny_trainer
from tests.training.test_repeating import assert_same_policy
from tests.training.test_trainer import interrupted, rows

pytestmark = pytest.mark.usefixtures("no_plots")


def test_an_extension_learns_survives_a_kill_and_can_be_made_in_one_go(logs, tmp_path):
    run, flags = tmp_path / "run", {"log_every": 1, "learning_rate": 0.01, "batch_size": 16}
    flags["variant"] = "dt"
    before = tiny_trainer(logs, **flags, steps=20, out=run).fit()
    flags |= {"out": run, "resume": True}
    interrupted(logs, 25, **flags, steps=60)
    assert not (run / "summary.json").exists()
    after = tiny_trainer(logs, **flags).fit()
    assert after["steps"] == 60
    assert after["heldout_action_error"] < 0.75 * before["heldout_action_error"]
    rates = [row["learning_rate"] for row in rows(run)]
    assert rates[19] < 1e-4 and rates[20:22] == [0.005, 0.01] and rates[-1] < 1e-4

    tiny_trainer(logs, **flags, steps=63).fit()
    assert json.loads((run / "config.json").read_text())["restarts"] == [20, 60]
    Trainer(TrainConfig.from_file(run, out=tmp_path / "again")).fit()
    assert_same_policy(run, tmp_path / "again")
    assert Trainer(TrainConfig.from_file(run, out=run, resume=True, steps=64)).fit()["steps"] == 64


def test_with_no_decay_an_extended_run_equals_a_longer_one(logs, tmp_path):
    flags, run = {"decay": "none", "variant": "dt"}, tmp_path / "run"
    tiny_trainer(logs, **flags, steps=20, out=run).fit()
    tiny_trainer(logs, **flags, steps=30, out=run, resume=True).fit()
    tiny_trainer(logs, **flags, steps=30, warmup_steps=2, out=tmp_path / "whole").fit()
    assert_same_policy(run, tmp_path / "whole")


def test_only_more_steps_extend_a_run(logs, tmp_path):
    flags = {"variant": "dt", "out": tmp_path / "run"}
    tiny_trainer(logs, **flags, steps=4).fit()
    files = {path: path.read_bytes() for path in flags["out"].glob("*.*")}
    for change in [{"steps": 3}, {"steps": 9, "seed": 1}, {"steps": 9, "restarts": [2]}]:
        with pytest.raises(InputError, match=f"this run has --{list(change)[-1]}"):
            tiny_trainer(logs, **flags, **change, resume=True).fit()
    assert files == {path: path.read_bytes() for path in files}
    assert tiny_trainer(logs, **flags, resume=True).fit()["steps"] == 4


@pytest.mark.parametrize("kill", [None, "after it", "as it is written"])
def test_the_best_policy_is_kept_beside_the_last(kill, tmp_path, monkeypatch):
    run, data, evaluated = tmp_path / "run", episodes([9, 9], 11, 3), {}
    flags = {"env": "hopper", "steps": 8, "eval_every": 2, "checkpoint_every": 6, "out": run}

    def evaluate(policy, *_, **__):
        evaluated.setdefault(policy.steps_trained, policy.contents.weights)
        return {"return_mean": {2: 1, 4: 5, 6: 5, 8: 3, 10: 2}[policy.steps_trained]}

    def killed(path, contents, save=policy_file.save_policy_file):
        if contents.steps_trained == 4:
            raise KeyboardInterrupt
        save(path, contents)

    monkeypatch.setattr("cdt_fast.training.callbacks.evaluate", evaluate)
    monkeypatch.setattr("cdt_fast.training.callbacks.describe_scores", str)
    if kill:
        with monkeypatch.context() as patch:
            if kill == "as it is written":
                patch.setattr(policy_file, "save_policy_file", killed)
            interrupted(data, 5, **flags)
    tiny_trainer(data, **flags, resume=bool(kill)).fit()
    summary = tiny_trainer(data, **flags | {"steps": 10}, resume=True).fit()
    assert (summary["best_step"], summary["best_return_mean"], summary["return_mean"]) == (4, 5, 2)
    best = Policy.load(run / "best.safetensors").contents
    assert_same_tensors(best.weights, evaluated[4])
    assert not best.training_note()
    assert load_file(run / "policy.safetensors")["policy.head.bias"].equal(
        evaluated[10]["policy.head.bias"]
    )
