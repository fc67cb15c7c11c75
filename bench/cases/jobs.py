"""Cases that run once, and return their own figures in place of a function to time."""

import collections
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from bench.common import ACTIONS, OBSERVATIONS, TINY, need, scratch, wait
from cdt_fast import TrainConfig, Trainer
from cdt_fast.acting import selfcheck
from cdt_fast.engine.selfcheck import self_check
from cdt_fast.reporter import Reporter
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.local import LocalExecutor
from cdt_fast.study.sweep.runner import sweep

ROOT = Path(__file__).parents[2]
SCORES = ("return_mean", "return_std", "data_return_mean", "steps_per_second", "simulator")
# As a share of what always answering the mean errs by.
MOST_ERROR = {"heldout_action_error": 0.25, "heldout_reward_error": 0.5}
SWEEP_STEPS = 48_000  # over all of a case's runs: three cases fit a stage at 2 ms a step


def checked(rig, precision):
    """A fast step that is wrong has no figure worth keeping."""
    runtime = rig.runtime(precision=precision)
    episodes = 2 if rig.rehearsal else selfcheck.EPISODES
    with runtime.active(), mock.patch.object(selfcheck, "EPISODES", episodes):
        self_check(engine := rig.engine(rig.settings(), runtime))
        selfcheck.check_acting(engine)
    return {"passed": True}


def tests(rig, marker, *files):
    """A rehearsal only finds them: the project's own test command runs those that it can."""
    options = ["-v", "--tb=short", "-p", "bench.early_failures", "-m", marker]
    if rig.rehearsal:
        options.append("--collect-only")
    elif importlib.util.find_spec("xdist"):  # most of their time goes to compiling
        options += ["-n", "4"]
    command, last = [sys.executable, "-u", "-m", "pytest", *options, *files], ""
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        for last in run.stdout:
            print(last, end="", flush=True)
    summary = last.strip("= \n")
    if run.returncode:
        raise RuntimeError(f"pytest ended with status {run.returncode}: {summary}")
    return {"passed": summary}


def _flags(rig, steps=None):
    flags = {"preset": "paper", "backend": "triton", "device": str(rig.device), "steps": steps}
    flags["out"] = Path(tempfile.mkdtemp(dir=scratch().name))
    return flags | (TINY | {"steps": 1, "eval_episodes": 1} if rig.rehearsal else {})


def _logs(rig):
    """Each action follows from its observation, and each reward from both."""
    rng, path = np.random.default_rng(0), Path(scratch().name, "logs.npz")
    steps, length = (2_000, 10) if rig.rehearsal else (100_000, 1_000)
    observations = rng.standard_normal((steps, OBSERVATIONS), np.float32)
    actions = np.tanh(observations @ rng.standard_normal((OBSERVATIONS, ACTIONS), np.float32) / 4)
    rewards, timeouts = observations[:, 0] + actions[:, 0], np.arange(1, steps + 1) % length == 0
    np.savez(path, observations=observations, actions=actions, rewards=rewards, timeouts=timeouts)
    return str(path)


class _Printer(Reporter):
    def line(self, text):
        print(text, flush=True)


def _run(**flags):
    """The start-up finds no kernel on disk, as on a first run."""
    start = time.perf_counter()
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=tempfile.mkdtemp(dir=scratch().name)):
        trainer = Trainer(TrainConfig(**flags), _Printer())
    ready = time.perf_counter()
    summary = trainer.fit()
    times = {"start_up_seconds": ready - start, "whole_seconds": time.perf_counter() - start}
    kept = (*SCORES, *(x for x in summary if x.startswith("heldout_")))
    return times | {name: summary[name] for name in kept if summary[name] is not None}


def walker2d(rig, precision):
    """The main job. Its start-up includes recording the data, unless the cache has it."""
    need("mujoco")
    need("gymnasium")
    changes = {"dataset_steps": 1_000} if rig.rehearsal else {"precision": precision}
    return _run(env="walker2d", **_flags(rig), **changes)


def learned(rig, precision, **changes):
    """A short run that needs no simulator. It fails unless held-out steps show that it learned."""
    flags = _flags(rig, steps=3_000) | {"warmup_steps": 100, "learning_rate": 3e-4}
    if rig.rehearsal:  # the interpreter is too slow to learn
        flags |= {"backend": "cpu", "steps": 500, "batch_size": 32, "learning_rate": 1e-2}
    else:
        flags |= {"precision": precision, "eval_every": 1_000}
    figures = _run(dataset=_logs(rig), holdout=0.1, **flags | changes)
    for name, share in MOST_ERROR.items():
        error, trivial = figures[name], figures[f"{name}_of_mean"]
        if not error < share * trivial:
            raise RuntimeError(f"{name} is {error:.3g}, not under {share} of {trivial:.3g}")
    return figures


def swept(rig, at_once):
    """Seconds for a step of any run, over the middle half of the sweep's steps."""
    marks, at_once = [], min(at_once, 2) if rig.rehearsal else at_once

    class Clock(Reporter):
        def progress(self, phase, done, total, unit="steps"):
            if phase == "sweep":
                marks.append((done / total, done, time.perf_counter()))

    shared = TrainConfig(dataset=_logs(rig), holdout=0, **_flags(rig, steps=SWEEP_STEPS // at_once))
    runs = list_runs(Grid(seeds=tuple(range(at_once))), shared)
    executor, start = LocalExecutor(shared, at_once, None), time.perf_counter()
    executor.in_a_process = at_once
    if failures := sweep(runs, shared, shared.out, executor, Clock()):
        raise RuntimeError(failures)
    shares, done, moments = np.array([(0, 0, start), *marks]).T
    seconds = 2 * np.ptp(np.interp([0.25, 0.75], shares, moments)) / done[-1]
    figures = {"steps_per_second": 1 / seconds, "whole_seconds": time.perf_counter() - start}
    return dict.fromkeys(("seconds", "fastest", "slowest"), seconds) | figures


def profiled(rig, precision):
    """Microseconds a step in each kernel, and how many kernels there are."""
    engine = rig.engine(rig.settings(), rig.runtime(precision=precision))
    steps = 1 if rig.rehearsal else 10
    kind = "CPU" if rig.rehearsal else "CUDA"
    with torch.profiler.profile(
        activities=[getattr(torch.profiler.ProfilerActivity, kind)]
    ) as trace:
        for _ in range(steps):
            engine.step()
        wait()
    events = [event for event in trace.events() if event.device_type.name == kind]
    times = collections.Counter()
    for event in events:
        times[event.name[:40]] += event.time_range.elapsed_us() / steps
    return {"kernels": len(events) / steps, **dict(times.most_common(16))}
