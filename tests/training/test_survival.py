import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file

from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter
from cdt_fast.training import callbacks
from cdt_fast.training.interrupts import Interrupted
from tests.helpers import TINY, assert_same_tensors, tiny_trainer


def outcome(run):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [row | {"steps_per_second": 0} for row in rows]


def assert_same_runs(a, b):
    assert_same_tensors(*(load_file(run / "checkpoint.safetensors") for run in (a, b)))
    assert outcome(a) == outcome(b)


def steps_saved(run):
    return load_file(run / "checkpoint.safetensors")["clock"][1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_it_met(number, logs, tmp_path):
    class Signals(Reporter):
        def progress(self, phase, done, total):
            if done == 13:
                os.kill(os.getpid(), number)

    flags, handler = {"steps": 25, "log_every": 4, "dropout": 0.1}, signal.getsignal(number)
    tiny_trainer(logs, **flags, out=tmp_path / "whole").fit()
    trainer = tiny_trainer(logs, **flags, out=tmp_path / "run")
    trainer.reporter = Signals()
    with pytest.raises(Interrupted) as stop:
        trainer.fit()
    assert (steps_saved(tmp_path / "run"), stop.value.status) == (13, 128 + number)
    assert signal.getsignal(number) == handler
    tiny_trainer(logs, **flags, out=tmp_path / "run", resume=True).fit()
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("every", [5, 10])
def test_an_evaluation_that_was_interrupted_is_made_up_for(every, logs, tmp_path, monkeypatch):
    def endless(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    flags = {"steps": 10, "eval_every": every, "log_every": 3}
    tiny_trainer(logs, **flags, out=tmp_path / "whole").fit()
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(callbacks, "validate", endless)
        tiny_trainer(logs, **flags, out=tmp_path / "run").fit()
    assert steps_saved(tmp_path / "run") == every
    tiny_trainer(logs, **flags, out=tmp_path / "run", resume=True).fit()
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_killed_at_random_moments_ends_on_the_same_weights(logs, tmp_path):
    flags = TINY | {"dataset": str(logs), "device": "cpu", "steps": 150, "dropout": 0.1}
    flags |= {"checkpoint_every": 2, "log_every": 3, "eval_every": 10, "resume": True}
    # Forked after the imports, so that the moments fall in the run and not in Python's start.
    code = f"""
import os, sys, matplotlib.figure, tensorboard.summary.writer.record_writer
from cdt_fast import TrainConfig, Trainer
for line in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        Trainer(TrainConfig(out=line.strip(), **{flags})).fit()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:

        def train(run, killed_after=None):
            run.mkdir(exist_ok=True)
            print(run, file=server.stdin)
            child = int(server.stdout.readline())
            if killed_after is not None:
                while len(list(run.glob("*"))) < 2 or len(lines(run)) < killed_after:
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.01))
                os.kill(child, signal.SIGKILL)
            return int(server.stdout.readline())

        def lines(run):
            return b"".join(x.read_bytes() for x in run.glob("metrics.jsonl")).splitlines()

        rng = random.Random(0)
        assert train(tmp_path / "whole") == 0
        for rows in (0, *sorted(rng.sample(range(1, 45), 5))):
            assert train(tmp_path / "run", rows) == -signal.SIGKILL
        assert train(tmp_path / "run") == 0
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


def test_a_resumed_run_keeps_its_held_out_share_and_refuses_another(logs, tmp_path):
    tiny_trainer(logs, steps=2, holdout=0.4, out=tmp_path / "run").fit()
    assert tiny_trainer(logs, steps=2, out=tmp_path / "run", resume=True).plan.holdout == 0.4
    with pytest.raises(InputError, match=r"--holdout 0\.4, not 0\.1"):
        tiny_trainer(logs, steps=2, holdout=0.1, out=tmp_path / "run", resume=True).fit()


def test_resuming_never_takes_over_a_folder_of_other_files(logs, tmp_path):
    with pytest.raises(InputError, match="has no checkpoint"):
        tiny_trainer(logs, out=tmp_path, resume=True)


def test_tensorboard_reads_each_step_once_after_a_resume(logs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Crashes(Reporter):
        def progress(self, phase, done, total):
            if done == 9:
                raise MemoryError

    flags = {"steps": 10, "log_every": 2, "checkpoint_every": 4, "out": tmp_path / "run"}
    trainer = tiny_trainer(logs, **flags | {"checkpoint_every": 6})
    trainer.reporter = Crashes()
    with pytest.raises(MemoryError):
        trainer.fit()
    tiny_trainer(logs, **flags, resume=True).fit()
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("action_error")
    rows = outcome(tmp_path / "run")
    assert [event.step for event in events] == [2, 4, 6, 8, 10]
    assert [event.value for event in events] == pytest.approx([x["action_error"] for x in rows])
