"""Runs cases in a process that may crash or hang, and keeps its figures and output as they come."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback

import torch

from bench.common import UnavailableError, scratch
from bench.figures import table
from bench.interpreter import quicken
from bench.timing import alternate

ROUNDS = "alternating rounds"  # stands for a case while a group's cases are timed together
RESERVE = 0.06  # of a stage's time, for each case that is still to come


def run_stage(groups, figures, seconds, rounds):
    """Fills `figures` with a row for every case. Returns the names of those that failed.

    What the cases print is also added to a `.log` beside the figures.
    """
    deadline, failed = time.monotonic() + seconds, []
    for group, cases in groups.items():
        figures.groups[group] = {name: {"skipped": "the stage ended first"} for name in cases}
    figures.save()
    left = {group: dict(cases) for group, cases in groups.items()}
    # After some errors nothing in a process can use the GPU, so each failure gets a new one.
    while left and time.monotonic() < deadline:
        if failure := _attempt(left, figures, deadline, RESERVE * seconds, rounds):
            group, name, cause = failure
            row = figures.groups[group].setdefault(name, {})
            row.pop("skipped", None)
            row["failed"] = cause  # beside any time that it had before
            left.pop(group) if name == ROUNDS else left[group].pop(name)
            failed.append(f"{group}: {name}")
            print(f"{failed[-1]} failed: {cause}", flush=True)
            figures.save()
    # A case that got no time has not passed.
    late = (f"{group}: {name}" for group, cases in left.items() for name in cases)
    return failed + list(late)


def _attempt(groups, figures, deadline, reserve, rounds):
    """Takes what is finished out of `groups`. Returns the group, case and cause of a failure."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.cases.jobs"])
    ours, theirs = context.Pipe(duplex=False)
    arguments = theirs, groups, rounds, scratch().name, figures.path.with_suffix(".log")
    worker = context.Process(target=_work, args=arguments)
    worker.start()
    theirs.close()
    order = [(group, name) for group, cases in groups.items() for name in (*cases, ROUNDS)]
    try:
        for later, (group, name) in zip(reversed(range(len(order))), order, strict=True):
            left = deadline - time.monotonic()
            if not ours.poll(limit := max(left / 2, left - reserve * later)):
                return group, name, f"it was stopped after {limit:.0f} s"
            try:
                answer = ours.recv()
            except EOFError:
                worker.join()
                return group, name, f"its process died with status {worker.exitcode}"
            if isinstance(answer, str):
                return group, name, answer
            rows, finished = answer
            figures.groups[group] |= rows
            figures.save()
            if finished:
                groups.pop(group) if name == ROUNDS else groups[group].pop(name)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # with any tests or compilers that it started
        worker.kill()
        worker.join()
    return None


def _work(pipe, groups, rounds, folder, log):
    """Answers each case, and each group's rounds, with rows and whether they are the last."""
    # Begun before the new session, so that it outlives a kill and writes all that it was sent.
    tee = subprocess.Popen(["tee", "-a", log], stdin=subprocess.PIPE)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(tee.stdin.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.setsid()
    tempfile.tempdir = folder  # a process that is killed cannot clear up after itself
    if os.environ.get("TRITON_INTERPRET") == "1":
        quicken(setattr)
    try:
        for group, cases in groups.items():
            functions, rows = {}, {}
            for name, build in cases.items():
                print(f"\n{group}: {name}")
                rows[name] = _first_row(name, build, functions, rounds)
                print(json.dumps(rows[name]))
                pipe.send(({name: rows[name]}, name not in functions))
            together = alternate(functions, rounds) if rounds and len(functions) > 1 else {}
            if together:
                print(f"\n{table(group, together)}")
            pipe.send(({name: rows[name] | row for name, row in together.items()}, True))
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}"[:2_000])


def _first_row(name, build, functions, rounds):
    """A case's own figures, or its time alone. A function to time joins `functions`."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    try:
        built = build()
    except UnavailableError as reason:
        return {"skipped": str(reason)}
    if not callable(built):
        return built
    functions[name] = built
    row = alternate({name: built}, min(rounds, 1))[name]
    if torch.cuda.is_initialized():
        row["peak_mb"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return row
