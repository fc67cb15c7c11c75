import contextlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cdt_fast import Listener, Policy
from cdt_fast.errors import InputError
from tests.helpers import assert_same_tensors, tiny_trainer


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


class Notes(Listener):
    def __init__(self, stop_at=None):
        self.heard, self.stop_at = [], stop_at

    def on_start(self):
        self.heard.append("start")

    def on_step(self, step):
        self.heard.append(step)
        return step == self.stop_at

    def on_log(self, row):
        self.heard.append(dict(row))
        row.clear()

    def on_end(self, summary):
        self.heard.append(summary)


def test_a_listener_hears_each_step_and_line_and_cannot_change_the_log(logs, tmp_path):
    notes = Notes()
    summary = tiny_trainer(logs, steps=3, log_every=2, out=tmp_path / "run").fit(listeners=[notes])
    first, last = lines(tmp_path / "run")
    assert notes.heard == ["start", 1, 2, first, 3, last, summary]
    assert summary["heldout_action_error"] == last["heldout_action_error"] > 0


@pytest.mark.parametrize("listener", [Notes(stop_at=6), lambda row: row["step"] >= 6])
def test_a_listener_ends_the_run_whole_and_it_can_go_on(listener, logs, tmp_path):
    flags, run = {"steps": 10, "log_every": 3 if callable(listener) else 4}, tmp_path / "run"
    summary = tiny_trainer(logs, **flags, out=run).fit(listeners=[listener])
    assert summary["steps"] == lines(run)[-1]["step"] == Policy.load(run).steps_trained == 6
    assert summary["heldout_action_error"] == lines(run)[-1]["heldout_action_error"]
    assert summary["action_error"] > 0 and (run / "curves.png").exists()

    resumed, whole = tiny_trainer(logs, **flags, out=run, resume=True), tiny_trainer(logs, **flags)
    assert resumed.fit()["steps"] == 10
    for _ in range(10):
        whole.step()
    assert_same_tensors(resumed.engine.learner.weights(), whole.engine.learner.weights())


def test_what_is_no_listener_is_refused_before_any_file_is_written(logs, tmp_path):
    with pytest.raises(InputError, match="a listener is"):
        tiny_trainer(logs, out=tmp_path / "run").fit(listeners=[Notes])
    assert not (tmp_path / "run").exists()


def test_the_documented_tracker_gets_every_line(logs, tmp_path, monkeypatch, no_plots):
    usage = (Path(__file__).parents[2] / "docs/usage.md").read_text()
    example = re.search(r"```python\n(import wandb.*?)```", usage, re.DOTALL)[1]
    sent = {}
    run = SimpleNamespace(log=lambda row, step: sent.update({step: row}), summary={})
    tracker = SimpleNamespace(init=lambda project, config: contextlib.nullcontext(run))
    monkeypatch.setitem(sys.modules, "wandb", tracker)
    flags = {"dataset": logs, "steps": 3, "log_every": 2, "width": 8, "variant": "dt"}
    flags |= {"device": "cpu", "out": tmp_path / "run"}
    exec(example.replace('dataset="builtin:dosing"', "**flags"), {"flags": flags})
    assert sent == {row["step"]: row for row in lines(tmp_path / "run")}
    assert list(sent) == [2, 3] and run.summary["steps"] == 3
