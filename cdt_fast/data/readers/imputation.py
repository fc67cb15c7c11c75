"""Imputation: what --missing does about bad readings, once the rows are in order."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cdt_fast.data.arrangement import Arrangement
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.outliers import coded_rows
from cdt_fast.errors import InputError


class Signal(NamedTuple):
    name: str
    role: str  # observations, actions or rewards
    values: np.ndarray  # [rows], in the source's order; NaN where bad. Holding writes to it
    is_categorical: bool = False


def impute(
    source: str, plan: Arrangement, signals: Iterable[Signal], reading: Reading
) -> Arrangement:
    """A value is held only within an episode. A row with nothing to hold is dropped."""
    rows, starts, counts = plan.rows, plan.starts, {}
    is_dropped = np.zeros(len(rows), bool)
    for name, role, column, is_categorical in signals:
        values = column[rows]
        if np.isnan(values).all():
            raise reading.meta.fault(int(rows[0]), name, "no row of this column has a number.")
        if not (reading.layout.keep_extremes or is_categorical):
            values[coded_rows(role, values, starts)] = np.nan
        bad = np.flatnonzero(np.isnan(values))
        if not len(bad):
            continue
        counts[name] = len(bad)
        if reading.layout.missing == "hold":
            begins = np.diff(bad, prepend=-2) > 1
            before = bad[begins][np.cumsum(begins) - 1] - 1  # the last good step
            is_held = before >= starts[np.searchsorted(starts, bad, "right") - 1]
            column[rows[bad[is_held]]] = values[before[is_held]]
            bad = bad[~is_held]
        is_dropped[bad], column[rows[bad]] = True, np.nan  # it may be a final observation
    if is_dropped.all():
        raise InputError(f"{source}: every row has a bad reading, so no step is left.")
    if not counts:
        return plan
    is_held = reading.layout.missing == "hold"
    reading.facts["held_readings" if is_held else "bad_readings"] = counts
    reading.facts["dropped_rows"] = int(is_dropped.sum())
    return plan.without(np.flatnonzero(is_dropped))
