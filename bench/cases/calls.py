"""What users call, on a small and a large input: from Python, and as a command in a new process."""

import dataclasses
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cdt_fast
from bench import inputs
from bench.common import UnavailableError, need
from cdt_fast import Policy, TrainConfig, Trainer
from cdt_fast.config import flag

PYTHON, COMMAND = "from Python", "the command"


class Job(NamedTuple):
    """Both do the same. Each call gets a new folder for its output, and an empty cache."""

    call: Callable[[Any], Any] | None
    words: Callable[[Any], list[Any]]


def _flags(**settings):
    listed = {flag(name): x if isinstance(x, tuple) else (x,) for name, x in settings.items()}
    return [word for name, values in listed.items() for word in (name, *values)]


def describe(steps):
    path = inputs.logs("csv", steps)
    return Job(lambda _: cdt_fast.load_dataset(path).describe(), lambda _: ["describe", path])


def train(variant, steps):
    """Few steps, so that all around them shows: reading, the critic, held-out metrics, plots."""
    settings = {"dataset": inputs.logs("npz", steps), "variant": variant, "steps": 20}
    return Job(
        lambda out: Trainer(TrainConfig(**settings, out=out)).fit(),
        lambda out: ["train", *_flags(**settings, out=out)],
    )


def evaluate(episodes):
    need("mujoco")
    run, settings = inputs.run("quick"), {"env": "HalfCheetah-v4", "episodes": episodes}
    return Job(
        lambda _: cdt_fast.evaluate(Policy.load(run), **settings),
        lambda _: ["evaluate", run, *_flags(**settings)],
    )


def verdict(steps):
    run, path = inputs.run("quick"), inputs.logs("npz", steps)
    return Job(None, lambda _: ["evaluate", run, "--dataset", path])


def export(preset):
    need("onnx")
    run = inputs.run(preset)
    return Job(None, lambda out: ["export", run, "--out", out / "a.onnx"])


def sweep(runs):
    settings = {"dataset": inputs.logs("npz", 4_000), "steps": 1, "holdout": 0}
    config, seeds = TrainConfig(**settings), tuple(range(runs))
    return Job(
        lambda out: cdt_fast.sweep(dataclasses.replace(config, out=out), seeds=seeds),
        lambda out: ["sweep", *_flags(**settings, seeds=seeds, out=out)],
    )


def report(runs):
    folder = inputs.folder_of_runs(runs)
    return Job(lambda _: cdt_fast.report(folder), lambda _: ["report", folder])


JOBS = {
    "`describe` a CSV, by steps": (describe, 4_000, 1_000_000),
    "`train` for 20 steps, by logged steps": (partial(train, "cdt"), 20_000, 1_000_000),
    "the same with `cdt-v`": (partial(train, "cdt-v"), 20_000, 1_000_000),
    "`evaluate` in HalfCheetah, by episodes": (evaluate, 1, 20),
    "the verdict, by logged steps": (verdict, 20_000, 1_000_000),
    "`export`, by preset": (export, "quick", "paper"),
    "`sweep`, by runs of one step": (sweep, 2, 10),
    "`report`, by runs": (report, 6, 135),
}


def from_python(make, size):
    if (job := make(size)).call is None:
        raise UnavailableError("there is only the command")
    return inputs.empty_cache()(lambda: job.call(inputs.new_folder()))


def as_command(make, size):
    job = make(size)

    @inputs.empty_cache()
    def run():
        command = [sys.executable, "-m", "cdt_fast", *map(str, job.words(inputs.new_folder()))]
        subprocess.run(command, check=True, capture_output=True)

    return run


def _name(label, size):
    return f"{label}: {size:,}" if isinstance(size, int) else f"{label}: {size}"


GROUPS = {
    _name(label, size): {
        PYTHON: partial(from_python, make, size),
        COMMAND: partial(as_command, make, size),
    }
    for label, (make, *sizes) in JOBS.items()
    for size in sizes
}
LIGHT_GROUPS = {
    _name(label, small): {PYTHON: partial(from_python, make, small)}
    for label, (make, small, _) in JOBS.items()
}
