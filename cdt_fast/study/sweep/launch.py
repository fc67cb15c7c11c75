"""`cdt_fast.sweep`, which the command calls too: from a grid and the machines to finished runs."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast.config import TrainConfig, within_limits
from cdt_fast.config.record import without_derived
from cdt_fast.errors import InputError, TrainingError
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.study.sweep import runner
from cdt_fast.study.sweep.arithmetic import keep_arithmetic
from cdt_fast.study.sweep.executor import Executor
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.local import LocalExecutor
from cdt_fast.study.sweep.vary import checked_axes


def sweep(
    config: TrainConfig,
    vary: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    threads: int | None = None,
    ray: str | None = None,
    gpus_per_run: float = 1.0,
    wait_for_nodes: bool = False,
    reporter: Reporter = SILENT,
    **axes: Any,
) -> int:
    """Train a grid of runs into the folder `config.out`, or carry it on. Returns how many it has.

    `config` has the settings that they share. `vary={"context": [5, 10]}` overrides it, and so do
    the command's other flags, such as `seeds=[0, 1, 2]`. If runs fail, the rest are done first.
    """
    if (folder := config.out) is None:
        raise InputError("sweep needs --out, the folder for its runs.")
    config = TrainConfig(**without_derived(config.given(), getattr(config, "record", {})))
    out, grid = Path(folder).expanduser(), Grid(**axes)
    if not isinstance(vary, Mapping | None):
        raise InputError('vary must be a dictionary, such as {"context": [5, 10]}.')
    vary = checked_axes((vary or {}).items())
    runs = list_runs(grid, config, vary)
    asked = None if threads is None else within_limits("threads", threads)
    shared, threads, simd = arithmetic = keep_arithmetic(out, config, asked, vary)
    with contextlib.ExitStack() as stack:
        executor: Executor
        if ray is None:
            workers = None if workers is None else within_limits("workers", workers)
            executor = LocalExecutor(shared, workers, threads, simd, runs)
        else:
            from cdt_fast.study.sweep.cluster import connect

            if workers is not None:
                raise InputError("--workers is for this machine. Ray goes by its own resources.")
            share = within_limits("gpus_per_run", gpus_per_run, whole=False)
            executor = stack.enter_context(connect(ray, arithmetic, share, wait_for_nodes))
        failures = runner.sweep(runs, shared, out, executor, reporter, grid.targets())
    if failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise TrainingError(f"{len(failures)} of {len(runs)} runs failed:{causes}")
    return len(runs)
