"""A sweep's settings from a file: those that its runs share, and any axes."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdt_fast.config import TrainConfig, record
from cdt_fast.config.file import PATHS, beside, blaming, read_config
from cdt_fast.config.merge import merge
from cdt_fast.errors import InputError
from cdt_fast.study.sweep.grid import STUDIES, Grid
from cdt_fast.study.sweep.run_settings import AXES
from cdt_fast.study.sweep.vary import Axes, checked_axes


@dataclass(frozen=True)
class _Table:
    vary: dict[str, Any] = field(default_factory=dict)


def read_sweep(path: str | os.PathLike[str], given: dict[str, Any]) -> dict[str, Any]:
    """The file's flags under those `given`, which override a setting in whatever form it has."""
    flags = {name: x for name, x in given.items() if name != "vary"}
    lists = STUDIES[given.get("study")] | flags
    axes = {name: lists[plural] for name, plural in AXES.items() if lists.get(plural)}
    shown = {name: x[0] if len(x) == 1 else x for name, x in (axes | given["vary"]).items()} | flags
    values, content = read_config(path, [TrainConfig, Grid, _Table], shown)

    overridden = {*shown, *(AXES[name] for name in shown if name in AXES)}
    values = record.without_derived(values, content)
    values = {name: x for name, x in values.items() if name not in overridden}
    with blaming(Path(path)):
        table = _checked_table(values.pop("vary", {}), Path(path).expanduser().parent)
        for name, plural in AXES.items():
            if name in values and plural in values:
                raise InputError(f"give {plural} or {name}, not both.")
    table = {name: x for name, x in merge(shown, table).items() if name not in shown}
    values = {name: x for name, x in values.items() if name not in table}
    return values | given | {"vary": table | given["vary"]}


def _checked_table(table: dict[str, Any], folder: Path) -> Axes:
    axes = checked_axes(table.items())
    for name in axes.keys() & AXES.keys():  # there the reader checks them: a task may name a module
        raise InputError(f"{name} has a key of its own. Put {AXES[name]} = [...] above [vary].")
    return {name: beside(x, folder) if name in PATHS else x for name, x in axes.items()}
