"""A short run that names no data gets a part of the built-in set. All others get the whole."""

import json

import pytest

from cdt_fast import TrainConfig, Trainer
from cdt_fast.reporter import Reporter
from cdt_fast.runs.checkpoint import saved_choices
from cdt_fast.study.sweep.grid import Grid, list_runs
from tests.helpers import TINY, assert_same_tensors

pytestmark = pytest.mark.usefixtures("no_plots")
WHOLE, PART = 300, 120


@pytest.fixture(autouse=True)
def small_sets(monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.setattr("cdt_fast.data.builtin.STEPS_A_SNAPSHOT", WHOLE)
    monkeypatch.setattr("cdt_fast.training.trial.DATASET_STEPS", PART)


def config(**changes):
    return TrainConfig(**{"env": "hopper", "device": "cpu", **TINY, "layers": 1, **changes})


@pytest.mark.parametrize(
    ("changes", "steps", "interim"),
    [
        ({}, PART, 4),
        ({"eval_episodes": 7}, PART, None),
        ({"interim_episodes": 9}, PART, 9),
        ({"steps": 4_000, "restarts": (2_000,)}, PART, 4),
        ({"steps": 2_001}, WHOLE, None),
        ({"preset": "paper", "steps": 10}, WHOLE, None),
        ({"dataset": "builtin:medium"}, WHOLE, None),
        ({"dataset_steps": 50}, 50, None),
    ],
)
def test_only_a_trial_is_cut_down_and_its_first_line_says_so(changes, steps, interim):
    lines, reporter = [], Reporter()
    reporter.line = lines.append
    trainer = Trainer(config(**changes), reporter)
    assert (len(trainer.plan.data.rewards), trainer.settings.interim_episodes) == (steps, interim)
    assert (f"only {PART} steps" in lines[0]) == (steps == PART)


def test_a_trial_repeats_and_extends_on_its_own_data(tmp_path, monkeypatch):
    (first := Trainer(config(steps=2, eval_episodes=0, out=tmp_path / "a"))).fit()
    assert json.loads((tmp_path / "a/config.json").read_bytes())["dataset_steps"] == PART
    monkeypatch.setattr("cdt_fast.training.trial.DATASET_STEPS", PART + 1)

    (again := Trainer(TrainConfig.from_file(tmp_path / "a", out=tmp_path / "b"))).fit()
    assert_same_tensors(first.engine.snapshot(), again.engine.snapshot())
    longer = Trainer(config(steps=3_000, eval_episodes=0, out=tmp_path / "a", resume=True))
    assert longer.fit([lambda _: True])["dataset_steps"] == PART


def test_a_checkpoint_that_states_no_size_resumes_on_the_whole_set(tmp_path, monkeypatch):
    flags = {"eval_episodes": 0, "out": tmp_path / "run"}
    Trainer(config(dataset="builtin:medium", steps=2, **flags)).fit()
    saved = saved_choices(tmp_path / "run")
    del saved["dataset_steps"]
    monkeypatch.setattr("cdt_fast.runs.checkpoint.saved_choices", lambda _: saved)
    assert Trainer(config(steps=3, resume=True, **flags)).fit()["dataset_steps"] == WHOLE


def test_a_sweep_that_names_no_data_has_the_whole_set():
    (run,) = list_runs(Grid(), shared := config())
    assert len(Trainer(run.config(shared)).plan.data.rewards) == WHOLE
