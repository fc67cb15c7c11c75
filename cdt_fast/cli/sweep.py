import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.study.sweep.grid import Grid, SharedFlags
from cdt_fast.study.sweep.vary import parse_axes


@dataclass(frozen=True)
class Machines:
    """Where the runs are done."""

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


@dataclass(frozen=True)
class Options:
    """Train a grid of runs into the folder --out. Repeat the command to carry on or add to it."""

    vary: Annotated[
        list[list[str]],
        tyro.conf.UseAppendAction,
        tyro.conf.arg(metavar="NAME=A,B ...", help_behavior_hint=""),
    ]
    """Crosses any of train's settings, as in --vary context=5,10,20 learning-rate=1e-4,1e-3."""
    grid: Annotated[Grid, tyro.conf.OmitArgPrefixes]
    machines: Annotated[Machines, tyro.conf.OmitArgPrefixes]
    train: Annotated[SharedFlags, tyro.conf.OmitArgPrefixes]


def run(options: Options) -> None:
    from cdt_fast.study.sweep.launch import sweep

    vary = parse_axes(word for words in options.vary for word in words)
    with ConsoleReporter() as reporter:
        flags = vars(options.grid) | vars(options.machines)
        count = sweep(options.train, vary=vary, reporter=reporter, **flags)
    print(f"Done: {count} runs. For the table and the figure:\n")
    print(f"    cdt-fast report {shlex.quote(str(Path(options.train.out or '').expanduser()))}")
