"""What the runs in a folder came to, arranged as the cells of a table."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cdt_fast.config import Settings, flag
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Variant
from cdt_fast.method.variants import VARIANTS
from cdt_fast.runs.folder import read_json
from cdt_fast.study.sweep import manifest
from cdt_fast.study.sweep.grid import Run
from cdt_fast.study.sweep.manifest import NOT_COMPARED, Manifest
from cdt_fast.study.sweep.result import Result, finished_result, load_result

# What a row's cells show: the first of these that its runs have.
MEASURES = {
    "normalized_score": "normalised score",
    "return_mean": "return",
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
    variant: str
    threshold: float | None

    @property
    def declaration(self) -> Variant:
        """A blank one for a user's own variant, whose code a report does not have."""
        return VARIANTS.get(self.variant, Variant())

    def rank(self) -> tuple[int, str, float]:
        """Sorts columns into the paper's order, with all others after its own."""
        return [*VARIANTS, self.variant].index(self.variant), self.variant, -(self.threshold or 0)

    @property
    def label(self) -> str:
        return self.variant.upper() + ("" if self.threshold is None else f" {self.threshold:g}")


Getter = Callable[[Result], float | None]


@dataclass(frozen=True)
class Results:
    settings: dict[str, Any]
    cells: dict[tuple[Row, Column], dict[int, Result | None]]  # by seed; None is a missing run
    missing: list[str]

    @property
    def rows(self) -> list[Row]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @property
    def columns(self) -> list[Column]:
        return sorted({column for _, column in self.cells}, key=Column.rank)

    def finished(self, row: Row | None = None) -> list[Result]:
        cells = (cell for (own, _), cell in self.cells.items() if row in (None, own))
        return [result for cell in cells for result in cell.values() if result]

    def measure(self, row: Row) -> str | None:
        summaries = [result.summary for result in self.finished(row)]
        return next((x for x in MEASURES if any(s.get(x) is not None for s in summaries)), None)

    def values(self, row: Row, column: Column, get: Getter | None = None) -> dict[int, float]:
        """By seed. By default the row's measure, at the last evaluation."""
        measure = self.measure(row) or ""
        get = get or (lambda result: result.summary.get(measure))
        found = {seed: x and get(x) for seed, x in self.cells.get((row, column), {}).items()}
        return {seed: value for seed, value in found.items() if isinstance(value, int | float)}


def load_results(folder: Path) -> Results:
    """A sweep's folder, or any other whose subfolders are runs with the same settings."""
    if (folder / manifest.NAME).is_file():
        plan = Manifest.load(folder)
        settings, paths = plan.settings, {run: folder / run.name for run in plan.runs}
        found = [finished_result(path) for path in paths.values()]
    else:
        settings, paths = _loose_runs(folder)
        found = [load_result(x) if (x / "summary.json").is_file() else None for x in paths.values()]
    results = Results(settings, {}, [])
    for (run, path), result in zip(paths.items(), found, strict=True):
        key = Row(run.dataset, run.env), Column(run.variant, run.threshold)
        results.cells.setdefault(key, {})[run.seed] = result
        if result is None:
            results.missing.append(path.name)
    return results


def _loose_runs(folder: Path) -> tuple[dict[str, Any], dict[Run, Path]]:
    names = [name for name in vars(Settings()) if name not in NOT_COMPARED]
    settings: dict[str, Any] = {}
    paths: dict[Run, Path] = {}
    data: dict[Row, dict[str, Any]] = {}
    for path in sorted(folder.glob("*/config.json")):
        config = read_json(path)
        try:
            constrained = Column(config["variant"], None).declaration.constrained
            threshold = config["action_error_threshold"] if constrained else None
            run = Run(
                config["env"], config["dataset"], config["variant"], threshold, config["seed"]
            )
            own = {"data": (config["fingerprint"], config.get("holdout", 0))}
            own |= {} if config["target_return"] is None else {"target": config["target_return"]}
            others = [
                flag(x) for x in names if settings.setdefault(x, config.get(x)) != config.get(x)
            ]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: this file is damaged ({error!r}).") from error
        first = data.setdefault(Row(run.dataset, run.env), {})
        if any(first.setdefault(name, x) != x for name, x in own.items()):
            others.append("data or target")
        if others or run in paths:
            cause = (
                f"differs from the runs before it in {others[0]}"
                if others
                else f"repeats {paths[run]}"
            )
            raise InputError(f"{path.parent} {cause}, so they cannot share a table. Move it away.")
        paths[run] = path.parent
    if not paths:
        cause = (
            "there is no sweep in it, and no run below it" if folder.is_dir() else "no such folder"
        )
        raise InputError(f"{folder}: {cause}.")
    return settings, paths
