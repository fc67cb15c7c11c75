import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from cdt_fast.cli import train
from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.cli.flags import given_flags
from cdt_fast.cli.imports import import_torch
from cdt_fast.config import TrainConfig, flag
from cdt_fast.errors import InputError
from cdt_fast.study.sweep.config_file import read_sweep
from cdt_fast.study.sweep.grid import Grid
from cdt_fast.study.sweep.run_settings import AXES, FIELDS
from cdt_fast.study.sweep.vary import parse_axes


@dataclass(frozen=True)
class Workers:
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


@dataclass(frozen=True, kw_only=True)
class _Own:
    vary: Annotated[
        list[list[str]],
        tyro.conf.UseAppendAction,
        tyro.conf.arg(metavar="NAME=A,B ...", help_behavior_hint=""),
    ]
    """Crosses any of the settings below, as in --vary context=5,10,20 learning-rate=1e-4,1e-3."""
    grid: Grid
    where: Workers


@dataclass(frozen=True, kw_only=True)
class Options(train.Options, _Own):
    """Train a grid of runs into the folder --out. Repeat the command to carry on or add to it.

    Beside --vary, the grid and where it runs, these are train's flags, and hold for every run.
    """

    out: str | None = None
    """The sweep's folder: a new one, or one to carry on."""


def parse(args: list[str], prog: str) -> dict[str, Any]:
    """The arguments of `cdt_fast.sweep`."""
    options = tyro.cli(Options, args=args, prog=prog, config=(tyro.conf.OmitArgPrefixes,))
    given = given_flags(options, args)
    given["vary"] = parse_axes(word for words in options.vary for word in words)
    for name in (*AXES, *given["vary"]):
        places = [f"--vary {name}"] * (name in given["vary"])
        places += [flag(x) for x in (AXES.get(name), name) if x in given]
        if len(places) > 1:
            raise InputError(f"give {' or '.join(places[:2])}, not both.")
    if file := given.pop("config", None):
        given = read_sweep(file, given)
    shared = {name: given.pop(name) for name in FIELDS if name in given}
    return {"config": TrainConfig(**shared), **given}


def run(arguments: dict[str, Any]) -> None:
    import_torch()
    from cdt_fast.study.sweep.launch import sweep

    with ConsoleReporter() as reporter:
        count = sweep(**arguments, reporter=reporter)
    print(f"Done: {count} runs. For the table and the figure:\n")
    print(f"    cdt-fast report {shlex.quote(str(Path(arguments['config'].out).expanduser()))}")
