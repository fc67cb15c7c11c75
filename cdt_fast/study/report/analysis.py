"""The figures of a report, as plain records. `report --json` prints these."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cdt_fast.study.report.paper import paper_score
from cdt_fast.study.report.results import ESTIMATE, Column, Getter, Results, Row
from cdt_fast.study.report.statistics import BySeed, deviation, estimate, paired
from cdt_fast.study.sweep.result import Result

Record = dict[str, Any]
HELD_OUT = ("action_error", "action_error_of_mean", "action_error_of_repeat", "reward_error")


def analyse(results: Results) -> Record:
    finished = results.finished()
    return {
        "settings": results.settings,
        "varied": results.varied,
        "runs": len(finished) + len(results.missing),
        "missing": results.missing,
        "runtimes": sorted({result.summary["runtime"] for result in finished}),
        "simulators": sorted({result.summary["simulator"] or "" for result in finished} - {""}),
        "releases": sorted({result.release for result in finished if result.release}),
        "cpu_seconds": sum(result.extras.get("cpu_seconds", 0) for result in finished),
        "cells": [
            _cell(results, row, column)
            for row in results.rows
            for column in results.columns
            if (row, column) in results.cells
        ],
        "measure": next((results.measure(row) for row in _scored_rows(results)), None),
        "aggregates": list(_aggregates(results)),
        "comparisons": list(_comparisons(results)),
        "effects": list(_effects(results)),
        "controls": list(_controls(results)),
        "targets": list(_targets(results)),
    }


def _mean(values: BySeed) -> float | None:
    return float(np.mean(list(values.values()))) if values else None


def _control(source: str, measure: str) -> Getter:
    return lambda result: result.extras.get("controls", {}).get(source, {}).get(measure)


def _summary(name: str) -> Getter:
    return lambda result: result.summary.get(name)


def _estimate_end(end: int) -> Getter:
    return lambda result: (result.summary.get("estimated_reward_interval") or (None, None))[end]


def _labels(column: Column) -> Record:
    return {"column": column.label, "settings": dict(column.settings)}


def _estimate_gap(result: Result) -> float | None:
    estimated, true = map(result.summary.get, ("estimated_return_mean", "return_mean"))
    return None if estimated is None or not true else 100 * (estimated - true) / abs(true)


def _cell(results: Results, row: Row, column: Column) -> Record:
    measure, values = results.measure(row) or "", results.values(row, column)

    def mean(get: Getter) -> float | None:
        return _mean(results.values(row, column, get))

    def best(result: Result) -> float | None:
        scores = [line[measure] for line in result.curve if line.get(measure) is not None]
        return (min if "error" in measure else max)(scores, default=None)

    return {
        "dataset": row.dataset,
        "env": row.env,
        "column": column.label,
        "variant": column.variant,
        "threshold": column.threshold,
        "settings": dict(column.settings),
        "measure": measure or None,
        "mean": _mean(values),
        "std": deviation(values),
        "seeds": len(values),
        "seeds_planned": len(results.cells[row, column]),
        "best_checkpoint_mean": mean(best),
        "with_true_reward": mean(_control("true", measure)),
        "with_mean_reward": mean(_control("mean", measure)),
        "return_mean": mean(_summary("return_mean")),
        "estimated_return_mean": mean(_summary("estimated_return_mean")),
        "estimate_gap_percent": mean(_estimate_gap),
        "data_return_mean": mean(_summary("data_return_mean")),
        "paper": paper_score(row, column),
        "seeds_finished": sum(map(bool, results.cells[row, column].values())),
        "success_rate": mean(_summary("success_rate")),
        ESTIMATE: mean(_summary(ESTIMATE)),
        # Seeds share their held-out episodes, so more of them do not narrow this interval.
        "estimated_reward_low": mean(_estimate_end(0)),
        "estimated_reward_high": mean(_estimate_end(1)),
        "logged_reward_mean": mean(_summary("logged_reward_mean")),
        **{f"heldout_{name}": mean(_summary(f"heldout_{name}")) for name in HELD_OUT},
        "folders": results.folders[row, column],
    }


def _scored_rows(results: Results) -> list[Row]:
    """Raw returns of different tasks cannot be averaged. One row's can stand alone."""
    if len(results.rows) == 1:
        return results.rows
    return [row for row in results.rows if results.measure(row) == "normalized_score"]


def _record(labels: Record, datasets: list[Any]) -> Iterator[Record]:
    if (found := estimate(datasets)) is not None:
        yield labels | found._asdict()


def _aggregates(results: Results) -> Iterator[Record]:
    """Over the rows that every column has, or the columns could not be compared."""
    rows = [x for x in _scored_rows(results) if all(results.values(x, y) for y in results.columns)]
    for column in results.columns:
        yield from _record(_labels(column), [results.values(row, column) for row in rows])


def _comparisons(results: Results) -> Iterator[Record]:
    """The differences that the paper's claims are about."""
    rows = _scored_rows(results)
    groups = {"all": rows}
    replay = [row for row in rows if row.quality == "medium-replay"]
    if 0 < len(replay) < len(rows):
        groups = {
            "all but medium-replay": [x for x in rows if x not in replay],
            "medium-replay": replay,
        }
    pairs = []
    for column in results.columns:
        names, own = column.declaration.baselines, dict(column.settings)
        for baseline in (x for name in names for x in results.columns if x.variant == name):
            if any(own.get(name, value) != value for name, value in baseline.settings):
                continue
            # The paper's claim for Eq. 2, against its nearest baseline, leaves medium-replay out.
            apart = column.declaration.constrained and baseline.variant == names[-1]
            pairs += [(column, baseline, *x) for x in (groups if apart else {"all": rows}).items()]
    for first, second, on, chosen in sorted(pairs, key=lambda pair: -pair[1].rank()[0]):
        labels: Record = {"first": first.label, "second": second.label, "on": on}
        labels["settings"] = dict(first.settings + second.settings)
        yield from _record(labels, _gaps(results, first, second, chosen))


def _gaps(results: Results, first: Column, second: Column, rows: list[Row]) -> list[BySeed]:
    return [paired(results.values(row, first), results.values(row, second)) for row in rows]


def _effects(results: Results) -> Iterator[Record]:
    """Each value of a setting against its lowest, with all else the same."""
    rows = _scored_rows(results)
    for name in results.varied:
        alike = collections.defaultdict(list)
        for column in results.columns:
            rest = tuple(pair for pair in column.settings if pair[0] != name)
            if rest != column.settings:
                alike[column._replace(settings=rest)].append(column)
        for base, (second, *firsts) in alike.items():
            for first in firsts:
                ours, theirs = (dict(x.settings)[name] for x in (first, second))
                labels = _labels(base) | {"setting": name, "first": ours, "second": theirs}
                yield from _record(labels, _gaps(results, first, second, rows))


def _controls(results: Results) -> Iterator[Record]:
    """One policy with its reward model, less the same policy with another source."""
    for column in results.columns:
        for source in ("true", "mean"):
            gaps = [
                paired(
                    results.values(row, column),
                    results.values(row, column, _control(source, results.measure(row) or "")),
                )
                for row in _scored_rows(results)
            ]
            yield from _record(_labels(column) | {"source": source}, gaps)


def _miss(source: str, result: Result) -> float | None:
    trials = result.extras.get("targets", {}).get(source)
    return float(np.mean([trial["miss_mean"] for trial in trials])) if trials else None


def _targets(results: Results) -> Iterator[Record]:
    """How far episodes end from the return that was asked of them."""
    for (row, column), cell in results.cells.items():
        trials = [result.extras.get("targets", {}) for result in cell.values() if result]
        for source in trials[0] if trials else ():
            misses = results.values(row, column, functools.partial(_miss, source))
            labels: Record = {**row._asdict(), **_labels(column), "source": source}
            labels["asked"] = [trial["target_return"] for trial in trials[0][source]]
            earned = [[trial["return_mean"] for trial in run[source]] for run in trials]
            labels |= {"earned": np.mean(earned, 0).tolist(), "seeds": len(misses)}
            for record in _record(labels, [misses]):
                yield record | {"low": record["low"] and max(record["low"], 0.0)}  # a distance
