"""A sweep's settings from a file: those that its runs share, and any axes."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdt_fast.config import TrainConfig
from cdt_fast.config.file import PATHS, beside, read_with_record
from cdt_fast.errors import InputError
from cdt_fast.study.sweep.grid import STUDIES, Grid
from cdt_fast.study.sweep.run_settings import AXES, own_settings
from cdt_fast.study.sweep.vary import Axes, checked_axes


@dataclass(frozen=True)
class _Table:
    vary: dict[str, Any] = field(default_factory=dict)


def read_sweep(path: str | os.PathLike[str], given: dict[str, Any]) -> dict[str, Any]:
    """The file's flags under those `given`, which override a setting in whatever form it has."""
    vary: Axes = given["vary"]
    listed = {name: given[plural] for name, plural in AXES.items() if given.get(plural)}
    study = STUDIES[given.get("study")]
    listed = {name: study[plural] for name, plural in AXES.items() if plural in study} | listed
    # The reader asks of a record only what is not overridden, so each axis shows it one value.
    shown = {name: values[0] for name, values in (listed | vary).items()}
    shown |= {name: value for name, value in given.items() if name != "vary"}
    values, record = read_with_record(path, [TrainConfig, Grid, _Table], shown)
    values = own_settings(values, record) if record else values

    overridden = {*shown, *(AXES[name] for name in shown if name in AXES)}
    try:
        table = _checked_table(values.pop("vary", {}), Path(path).expanduser().parent)
        for name, plural in AXES.items():
            if name not in overridden and name in values and plural in values:
                raise InputError(f"give {plural} or {name}, not both.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    table = {name: x for name, x in table.items() if name not in overridden}
    values = {name: x for name, x in values.items() if name not in (*overridden, *table)}
    return values | given | {"vary": table | vary}


def _checked_table(table: dict[str, Any], folder: Path) -> Axes:
    axes = checked_axes(table.items())
    for name in axes.keys() & AXES.keys():  # there the reader checks them: a task may name a module
        raise InputError(f"{name} has a key of its own. Put {AXES[name]} = [...] above [vary].")
    return {name: beside(x, folder) if name in PATHS else x for name, x in axes.items()}
