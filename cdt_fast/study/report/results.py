"""What the runs in a folder came to, arranged as the cells of a table."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cdt_fast.config.merge import value_text
from cdt_fast.method.declaration import Variant
from cdt_fast.method.variants import VARIANTS
from cdt_fast.study.report.entries import Entry, find_entries
from cdt_fast.study.sweep.result import Result
from cdt_fast.study.sweep.run_settings import Values

ESTIMATE = "estimated_reward_mean"
# What a row's cells show: the first of these that its runs have.
MEASURES = {
    "normalized_score": "normalised score",
    "return_mean": "return",
    ESTIMATE: "estimated reward a step",
    "heldout_action_error": "held-out action error",
    "action_error": "training action error",
}


class Row(NamedTuple):
    dataset: str
    env: str | None

    @property
    def quality(self) -> str | None:
        """Of the paper's three, if it is one."""
        match = re.fullmatch(
            r"(?:builtin:|d4rl:\w+-)(medium(?:-replay|-expert)?)(?:-v2)?", self.dataset
        )
        return match[1] if match else None


class Column(NamedTuple):
    """A method with its settings: all that a cell's runs share, but for the data."""

    variant: str
    threshold: float | None
    settings: Values = ()  # those that differ in the folder

    @property
    def declaration(self) -> Variant:
        """A blank one for a user's own variant, whose code a report does not have."""
        return VARIANTS.get(self.variant, Variant())

    def rank(self) -> tuple[int, str, float]:
        """Sorts methods into the paper's order, with all others after its own."""
        return [*VARIANTS, self.variant].index(self.variant), self.variant, -(self.threshold or 0)

    @property
    def label(self) -> str:
        return self.variant.upper() + ("" if self.threshold is None else f" {self.threshold:g}")


def value_order(value: Any) -> tuple[int, float, str]:
    """None, then numbers by size, then text."""
    if isinstance(value, int | float):
        return 1, value, ""
    return 0 if value is None else 2, 0, value_text(value)


def settings_order(settings: Values) -> list[Any]:
    return [(name, value_order(value)) for name, value in settings]


Getter = Callable[[Result], float | None]


@dataclass(frozen=True)
class Results:
    settings: dict[str, Any]  # those that all runs share
    varied: list[str]
    cells: dict[tuple[Row, Column], dict[int, Result | None]]  # by seed; None is a missing run
    folders: dict[tuple[Row, Column], list[str]]
    missing: list[str]

    @functools.cached_property
    def rows(self) -> list[Row]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @functools.cached_property
    def columns(self) -> list[Column]:
        columns = {column for _, column in self.cells}
        return sorted(columns, key=lambda x: (x.rank(), settings_order(x.settings)))

    def finished(self, row: Row | None = None) -> list[Result]:
        cells = (cell for (own, _), cell in self.cells.items() if row in (None, own))
        return [result for cell in cells for result in cell.values() if result]

    @functools.cached_property
    def _measures(self) -> dict[Row, str | None]:
        return {x: first_measure([y.summary for y in self.finished(x)]) for x in self.rows}

    def measure(self, row: Row) -> str | None:
        return self._measures[row]

    def values(self, row: Row, column: Column, get: Getter | None = None) -> dict[int, float]:
        """By seed. By default the row's measure, at the last evaluation."""
        measure = self.measure(row) or ""
        get = get or (lambda result: result.summary.get(measure))
        found = {seed: x and get(x) for seed, x in self.cells.get((row, column), {}).items()}
        return {seed: value for seed, value in found.items() if isinstance(value, int | float)}


def first_measure(lines: list[dict[str, Any]]) -> str | None:
    return next((x for x in MEASURES if any(line.get(x) is not None for line in lines)), None)


def load_results(folder: Path) -> Results:
    """A sweep's folder, or any other whose subfolders are runs."""
    entries, varied = find_entries(folder)
    results = Results(_shared(entries, varied), varied, {}, {}, [])
    for entry in entries:
        column = Column(entry.variant, entry.threshold, entry.values(varied))
        key = Row(entry.dataset, entry.env), column
        results.cells.setdefault(key, {})[entry.seed] = entry.result
        results.folders.setdefault(key, []).append(entry.name)
        if entry.result is None:
            results.missing.append(entry.name)
    return results


def _shared(entries: list[Entry], varied: list[str]) -> dict[str, Any]:
    values: dict[str, set[Any]] = {}
    for entry in entries:
        for name, value in entry.settings.items():
            values.setdefault(name, set()).add(value)
    return {name: x.pop() for name, x in values.items() if len(x) == 1 and name not in varied}
