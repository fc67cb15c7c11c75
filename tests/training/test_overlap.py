"""Work that a GPU does side by side gives what it gives in turn. A CPU runs the same threads."""

import dataclasses
import errno
import gc
import json
import multiprocessing
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file

from cdt_fast.config import TrainConfig
from cdt_fast.data.sources import load_dataset
from cdt_fast.engine.uploads import bytes_to_upload, uploaded
from cdt_fast.reporter import Reporter
from cdt_fast.runs import folder
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.local import LocalExecutor
from cdt_fast.study.sweep.runner import sweep
from cdt_fast.training import callbacks
from cdt_fast.training.backlog import MOST_SNAPSHOTS
from cdt_fast.training.interrupts import Interrupted
from tests.helpers import TINY, assert_same_tensors, episodes, tiny_trainer, write_hdf5
from tests.training.test_survival import assert_same_runs, steps_saved

FLAGS = {"steps": 24, "dropout": 0.1, "log_every": 3, "eval_every": 8, "checkpoint_every": 4}
DOSING = {"dataset_steps": 300, "eval_episodes": 2, "holdout": 0.2}


def overlapped(dataset, **changes):
    trainer = tiny_trainer(dataset, **FLAGS | changes)
    trainer._overlaps = True
    return trainer


class Reaches(Reporter):
    def __init__(self, step):
        self.step, self.reached = step, threading.Event()

    def progress(self, phase, done, total):
        if phase == "training" and done == self.step:
            self.reached.set()


def test_training_goes_on_through_an_evaluation_and_changes_no_score(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    tiny_trainer("builtin:dosing", **FLAGS, **DOSING, out=tmp_path / "serial").fit()
    trainer = overlapped("builtin:dosing", **DOSING, out=tmp_path / "overlapped")
    trainer.reporter, evaluate = Reaches(12), callbacks.evaluate

    def late(*args, **options):
        assert trainer.reporter.reached.wait(60)  # step 8's waits for step 12
        return evaluate(*args, **options)

    monkeypatch.setattr(callbacks, "evaluate", late)
    assert trainer.fit()["return_mean"] is not None
    assert_same_runs(tmp_path / "serial", tmp_path / "overlapped")
    assert_same_tensors(*(load_file(x) for x in tmp_path.glob("*/policy.safetensors")))


def test_a_signal_saves_the_step_whose_evaluation_it_stopped(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    tiny_trainer("builtin:dosing", **FLAGS, **DOSING, out=tmp_path / "whole").fit()
    trainer = overlapped("builtin:dosing", **DOSING, out=tmp_path / "run")
    trainer.reporter, evaluate = Reaches(14), callbacks.evaluate

    def endless(*args, **options):
        assert trainer.reporter.reached.wait(60)
        os.kill(os.getpid(), signal.SIGTERM)
        for _ in range(10_000):
            evaluate(*args, **options)
        raise AssertionError("the evaluation did not hear the signal")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(callbacks, "evaluate", endless)
        trainer.fit()
    assert steps_saved(tmp_path / "run") == 8
    overlapped("builtin:dosing", **DOSING, out=tmp_path / "run", resume=True).fit()
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


def test_a_failure_in_the_background_stops_training_and_all_later_writes(
    logs, tmp_path, monkeypatch
):
    log = folder.RunFolder.log

    def full_at_step_9(run, row):
        if row["step"] == 9:
            raise OSError(errno.ENOSPC, "No space left on device")
        log(run, row)

    monkeypatch.setattr(folder.RunFolder, "log", full_at_step_9)
    trainer = overlapped(logs, steps=1_000, out=tmp_path / "run")
    with pytest.raises(OSError, match="No space"):
        trainer.fit()
    assert steps_saved(tmp_path / "run") == 8
    assert trainer.engine.steps_done <= 8 + 4 * (MOST_SNAPSHOTS + 1)


def test_runs_on_the_same_data_share_one_upload_while_any_holds_it(logs):
    cpu, first, again = torch.device("cpu"), load_dataset(logs), load_dataset(logs)
    size, held = bytes_to_upload(first, cpu), uploaded(first, cpu)
    assert (size, bytes_to_upload(again, cpu)) == (63 * 4 * (5 + 3 + 2), 0)
    assert all(x is held[name] for name, x in uploaded(again, cpu).items())
    other = load_dataset(episodes([63], seed=1))
    assert torch.equal(uploaded(other, cpu)["rewards"], torch.tensor(other.rewards))
    del held
    gc.collect()
    assert bytes_to_upload(first, cpu) == size


class Processes(Reporter):
    """Notes the workers that a sweep has, and hands each to `meet`."""

    def __init__(self, meet=None):
        self.seen, self.meet = set(), meet

    def progress(self, phase, done, total):
        for child in multiprocessing.active_children() if phase == "sweep" else ():
            self.seen.add(child.pid)
            if self.meet:
                self.meet(child)


def together(shared, workers):
    executor = LocalExecutor(shared, workers, 1)
    executor.in_a_process = workers
    return executor


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_runs_that_share_a_process_end_as_they_do_alone(device, tmp_path):
    logs = str(write_hdf5(tmp_path / "logs.hdf5", episodes([40] * 12)))
    flags = TINY | FLAGS | {"width": 16, "heads": 1, "steps": 60}
    shared = TrainConfig(dataset=logs, device=device, **flags)
    runs = list_runs(Grid(variants=("cdt", "dt"), seeds=(0, 1)), shared)
    for name, workers, processes in (("alone", 1, 4), ("together", 3, 1)):
        watcher = Processes()
        assert sweep(runs, shared, tmp_path / name, together(shared, workers), watcher) == {}
        assert len(watcher.seen) == processes
    for run in runs:
        assert_same_runs(tmp_path / "alone" / run.name, tmp_path / "together" / run.name)


def test_a_signal_saves_every_run_of_a_process_and_a_new_one_takes_the_rest(logs, tmp_path):
    def stop_once_both_train(child):
        if len(list(tmp_path.glob("s/*/metrics.jsonl"))) == 2 and not stopped:
            stopped.append(child.terminate())

    flags = TINY | {"steps": 10**6, "log_every": 5, "checkpoint_every": 10**6, "eval_every": 10**6}
    stopped, shared = [], TrainConfig(dataset=str(logs), device="cpu", **flags)
    runs = list_runs(Grid(seeds=(0, 1, 2)), shared)
    (tmp_path / "s").mkdir()
    executor = together(shared, 2)
    run_jobs = executor.run

    def with_a_short_last_run(jobs):
        last = jobs[2].order._replace(config=dataclasses.replace(jobs[2].order.config, steps=2))
        return run_jobs([*jobs[:2], jobs[2]._replace(order=last)])

    executor.run = with_a_short_last_run
    failures = sweep(runs, shared, tmp_path / "s", executor, Processes(stop_once_both_train))
    assert failures == {run.name: "its process died with status 130." for run in runs[:2]}
    assert all(steps_saved(tmp_path / "s" / run.name) >= 5 for run in runs[:2])
    assert json.loads((tmp_path / "s" / runs[2].name / "summary.json").read_text())["steps"] == 2
