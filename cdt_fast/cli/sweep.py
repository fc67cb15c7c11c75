import contextlib
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.config import within_limits
from cdt_fast.errors import InputError, TrainingError
from cdt_fast.study.sweep.grid import Grid, SharedFlags, list_runs


@dataclass(frozen=True)
class Options:
    """Train a grid of runs into the folder --out. Repeat the command to carry on."""

    grid: Annotated[Grid, tyro.conf.OmitArgPrefixes]
    train: Annotated[SharedFlags, tyro.conf.OmitArgPrefixes]
    workers: int | None = None
    """Runs at a time on this machine. By default up to four a GPU, or else enough for all cores."""
    threads: int | None = None
    """CPU threads a run. By default those of the runs in --out, or 1; on GPUs, a share of all."""
    ray: str | None = None
    """The address of a Ray cluster to run on, as ray.init takes it."""
    gpus_per_run: float = 1.0
    """With --ray on GPUs, each run's share of one; 0.5 puts two runs on a GPU."""
    wait_for_nodes: bool = False
    """With --ray, start although no node has --threads CPUs yet."""


def run(options: Options) -> None:
    from cdt_fast.study.sweep.arithmetic import keep_arithmetic
    from cdt_fast.study.sweep.executor import Executor
    from cdt_fast.study.sweep.local import LocalExecutor
    from cdt_fast.study.sweep.run import sweep

    if options.train.out is None:
        raise InputError("sweep needs --out, the folder for its runs.")
    out, runs = Path(options.train.out).expanduser(), list_runs(options.grid, options.train)
    asked = None if options.threads is None else within_limits("threads", options.threads)
    shared, threads, simd = arithmetic = keep_arithmetic(out, options.train, asked)
    with contextlib.ExitStack() as stack:
        executor: Executor
        if options.ray is None:
            workers = None if options.workers is None else within_limits("workers", options.workers)
            executor = LocalExecutor(shared, workers, threads, simd)
        else:
            from cdt_fast.study.sweep.cluster import connect

            if options.workers is not None:
                raise InputError("--workers is for this machine. Ray goes by its own resources.")
            share = within_limits("gpus_per_run", options.gpus_per_run, whole=False)
            cluster = connect(options.ray, arithmetic, share, options.wait_for_nodes)
            executor = stack.enter_context(cluster)
        reporter = stack.enter_context(ConsoleReporter())
        failures = sweep(runs, shared, out, executor, reporter, options.grid.targets())

    if failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise TrainingError(f"{len(failures)} of {len(runs)} runs failed:{causes}")
    print(f"Done: {len(runs)} runs. For the table and the figure:\n")
    print(f"    cdt-fast report {shlex.quote(str(out))}")
