"""What the runs in a folder came to, arranged as the cells of a table."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cdt_fast.config import Settings, flag
from cdt_fast.errors import InputError
from cdt_fast.runs.folder import parse_metrics, read_json
from cdt_fast.study.sweep import manifest
from cdt_fast.study.sweep.grid import PAPER_VARIANTS, Run
from cdt_fast.study.sweep.manifest import NOT_COMPARED, RESULT, Manifest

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

    def rank(self) -> tuple[int, float]:
        """Sorts columns into the paper's order."""
        return PAPER_VARIANTS.index(self.variant), -(self.threshold or 0)

    @property
    def label(self) -> str:
        return self.variant.upper() + ("" if self.threshold is None else f" {self.threshold:g}")


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    curve: list[dict[str, Any]]  # the lines of metrics.jsonl
    extras: dict[str, Any]  # result.json, which only a sweep's runs have
    release: str | None  # of cdt-fast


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
        found = [_load(x) if (x / "summary.json").is_file() else None for x in paths.values()]
    results = Results(settings, {}, [])
    for (run, path), result in zip(paths.items(), found, strict=True):
        key = Row(run.dataset, run.env), Column(run.variant, run.threshold)
        results.cells.setdefault(key, {})[run.seed] = result
        if result is None:
            results.missing.append(path.name)
    return results


def finished_result(path: Path) -> Result | None:
    """Of a sweep's run. With a file damaged it is unfinished, and the sweep does it again."""
    try:
        return _load(path) if (path / RESULT).is_file() else None
    except (InputError, FileNotFoundError):
        return None


def _loose_runs(folder: Path) -> tuple[dict[str, Any], dict[Run, Path]]:
    names = [name for name in vars(Settings()) if name not in NOT_COMPARED]
    settings: dict[str, Any] = {}
    paths: dict[Run, Path] = {}
    data: dict[Row, tuple[Any, ...]] = {}
    for path in sorted(folder.glob("*/config.json")):
        config = read_json(path)
        try:
            threshold = config["action_error_threshold"] if config["variant"] == "cdt" else None
            run = Run(
                config["env"], config["dataset"], config["variant"], threshold, config["seed"]
            )
            own = config["fingerprint"], config["target_return"], config.get("holdout", 0)
            others = [
                flag(x) for x in names if settings.setdefault(x, config.get(x)) != config.get(x)
            ]
        except (KeyError, ValueError) as error:
            raise InputError(f"{path}: this file is damaged ({error!r}).") from error
        if data.setdefault(Row(run.dataset, run.env), own) != own:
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


def _load(path: Path) -> Result:
    metrics = path / "metrics.jsonl"
    curve = parse_metrics(metrics, metrics.read_bytes().splitlines())
    extras = read_json(path / RESULT) if (path / RESULT).is_file() else {}
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    release = config.get("versions", {}).get("cdt-fast")
    return Result(read_json(path / "summary.json"), curve, extras, release)
