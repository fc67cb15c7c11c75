"""Cases that run once, and return their own figures in place of a function to time."""

import collections
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from bench.common import TINY, need, scratch, wait
from cdt_fast import TrainConfig, Trainer
from cdt_fast.acting import check
from cdt_fast.engine.selfcheck import self_check
from cdt_fast.reporter import Reporter
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.local import LocalExecutor
from cdt_fast.study.sweep.runner import sweep

ROOT = Path(__file__).parents[2]
SCORES = ("return_mean", "return_std", "data_return_mean", "steps_per_second", "simulator")


def checked(rig, precision):
    """A fast step that is wrong has no figure worth keeping."""
    runtime = rig.runtime(precision=precision)
    episodes = 2 if rig.rehearsal else check.EPISODES
    with runtime.active(), mock.patch.object(check, "EPISODES", episodes):
        self_check(engine := rig.engine(rig.settings(), runtime))
        check.check_acting(engine)
    return {"passed": True}


def tests(rig, marker, *files):
    """A rehearsal only finds them: the project's own test command runs those that it can."""
    options = ["-q", "-m", marker, *(["--collect-only"] if rig.rehearsal else [])]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{name}.py" for name in files)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout, result.stderr, flush=True)
        raise RuntimeError(" ".join(result.stdout.splitlines()[-6:]))
    return {"passed": result.stdout.splitlines()[-1]}


def _flags(rig, steps=None):
    flags = {"preset": "paper", "backend": "triton", "device": str(rig.device), "steps": steps}
    flags["out"] = Path(tempfile.mkdtemp(dir=scratch().name))
    return flags | (TINY | {"steps": 1, "eval_episodes": 1} if rig.rehearsal else {})


def _logs(rig):
    data, path = rig.data(), Path(scratch().name, "logs.npz")
    steps, length = (100, 10) if rig.rehearsal else (len(data.rewards), 1000)
    arrays = {name: getattr(data, name)[:steps] for name in ("observations", "actions", "rewards")}
    np.savez(path, **arrays, timeouts=np.arange(steps) % length == length - 1)
    return str(path)


def _run(**flags):
    start = time.perf_counter()
    trainer = Trainer(TrainConfig(**flags))
    ready = time.perf_counter()
    summary = trainer.fit()
    times = {"start_up_seconds": ready - start, "whole_seconds": time.perf_counter() - start}
    return times | {name: summary[name] for name in SCORES if summary[name] is not None}


def walker2d(rig, precision):
    """The main job. Its start-up includes recording the data, unless the cache has it."""
    need("mujoco")
    need("gymnasium")
    changes = {"dataset_steps": 1_000} if rig.rehearsal else {"precision": precision}
    return _run(env="walker2d", **_flags(rig), **changes)


def without_a_simulator(rig):
    return _run(dataset=_logs(rig), holdout=0, **_flags(rig))


def swept(rig, at_once):
    """Seconds for a step of any run, over the middle half of the sweep's steps."""
    marks, at_once = [], min(at_once, 2) if rig.rehearsal else at_once

    class Clock(Reporter):
        def progress(self, phase, done, total, unit="steps"):
            if phase == "sweep":
                marks.append((done / total, done, time.perf_counter()))

    shared = TrainConfig(dataset=_logs(rig), holdout=0, **_flags(rig, steps=40_000))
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
