"""A report's records as tables of plain text. `markup.py` escapes them for each format."""

import math
from collections.abc import Callable
from typing import NamedTuple

from cdt_fast.study.report.analysis import Record
from cdt_fast.study.report.results import MEASURES, Column
from cdt_fast.study.report.statistics import MIN_SEEDS

MISSING, NONE = "missing", "–"


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 2  # how many columns hold names, not numbers


def make_tables(facts: Record) -> list[Table]:
    """Table 1 first. Tables with nothing in them are left out."""
    cells = facts["cells"]
    controlled = [cell for cell in cells if cell["with_true_reward"] is not None]
    estimated = [cell for cell in cells if cell["estimate_gap_percent"] is not None]
    main = _grid(
        "Results",
        "The last evaluation: mean ± deviation over seeds (their number). CDT's number is e_a. "
        f"Brackets are 95% intervals over seeds, given from {MIN_SEEDS} seeds on.",
        cells,
        _result,
    )
    if len(main.rows) > 1 and facts["aggregates"]:
        means = {record["column"]: _interval(record) for record in facts["aggregates"]}
        label = f"mean of {facts['aggregates'][0]['datasets']}"
        main.rows.append(
            [label, *[""] * (main.labels - 1), *map(means.__getitem__, main.header[main.labels :])]
        )
    tables = [
        main,
        Table(
            "Differences",
            "Paired by seed, and averaged over datasets. Not corrected for being many.",
            ["difference", "on", "datasets", "mean [95%]", "the first is"],
            [[f"{x['first']} − {x['second']}", x["on"], *_judged(x)] for x in facts["comparisons"]],
        ),
        Table(
            "Controls",
            "Each policy with its reward model, less the same policy from the same starts with "
            "the true reward or the data's mean reward.",
            ["policy", "against", "datasets", "mean [95%]", "the model is"],
            [[x["column"], f"{x['source']} reward", *_judged(x)] for x in facts["controls"]],
        ),
        _grid(
            "Controls by dataset",
            "With the reward model / the true reward / the data's mean reward.",
            controlled,
            lambda x: " / ".join(
                _number(x[key], x) for key in ("mean", "with_true_reward", "with_mean_reward")
            ),
        ),
        _grid(
            "Estimated against true return",
            "The reward model's estimate / the return earned (how far the estimate is above it).",
            estimated,
            lambda x: (
                f"{_number(x['estimated_return_mean'])} / {_number(x['return_mean'])} "
                f"({x['estimate_gap_percent']:+.1f}%)"
            ),
            with_measure=False,
        ),
        _targets(facts["targets"]),
        _grid(
            "Best checkpoint",
            "Each run's best evaluation, averaged. Choosing it takes the simulator and favours "
            "noise, so it is not the result.",
            cells,
            lambda x: _number(x["best_checkpoint_mean"], x) if x["seeds"] else MISSING,
        ),
    ]
    return [table for table in tables if table.rows]


def _grid(
    title: str,
    note: str,
    cells: list[Record],
    show: Callable[[Record], str],
    with_measure: bool = True,
) -> Table:
    ordered = sorted(cells, key=lambda x: Column(x["variant"], x["threshold"]).rank())
    columns = list(dict.fromkeys(cell["column"] for cell in ordered))
    measures = {cell["measure"] for cell in cells} - {None} if with_measure else set()
    if len(measures) == 1:
        note = f"{MEASURES[next(iter(measures))].capitalize()}. {note}"
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for cell in cells:
        measure = [MEASURES.get(cell["measure"], NONE)] if len(measures) > 1 else []
        key = cell["dataset"], cell["env"] or NONE, *measure
        rows.setdefault(key, {})[cell["column"]] = show(cell)
    labels = ["dataset", "task", *["measure"] * (len(measures) > 1)]
    body = [[*key, *(row.get(column, NONE) for column in columns)] for key, row in rows.items()]
    return Table(title, note, [*labels, *columns], body, len(labels))


def _result(cell: Record) -> str:
    text, seeds, planned = MISSING, cell["seeds"], cell["seeds_planned"]
    if seeds:
        spread = "" if cell["std"] is None else f" ± {_number(cell['std'], cell)}"
        count = seeds if seeds == planned else f"{seeds} of {planned}"
        text = f"{_number(cell['mean'], cell)}{spread} ({count})"
    return text if cell["paper"] is None else f"{text}; paper {cell['paper']}"


def _targets(records: list[Record]) -> Table:
    asked = records[0]["asked"] if records else []
    return Table(
        "Hitting an asked return",
        "The miss is an episode's distance from the return asked of it, averaged over episodes, "
        "targets and seeds. The last columns are the mean returns earned.",
        [
            "dataset",
            "task",
            "policy",
            "reward source",
            "miss [95%]",
            *(f"asked {x:g}" for x in asked),
        ],
        [
            [
                x["dataset"],
                x["env"] or NONE,
                x["column"],
                x["source"],
                _interval(x),
                *map(_number, x["earned"]),
            ]
            for x in records
        ],
        labels=4,
    )


def _decimals(size: float) -> int:
    """For three significant digits, in whatever unit the rewards have."""
    return max(2 - math.floor(math.log10(abs(size))), 0) if size else 1


def _number(value: float, cell: Record | None = None) -> str:
    if cell is not None and cell["measure"] == "normalized_score":
        return f"{value:.1f}"
    return f"{value:.{_decimals(cell['mean'] if cell else value)}f}"


def _interval(record: Record) -> str:
    figures = [record[key] for key in ("mean", "low", "high") if record[key] is not None]
    mean, *ends = (f"{x:.{_decimals(max(map(abs, figures)))}f}" for x in figures)
    return f"{mean} [{', '.join(ends)}]" if ends else mean


def _judged(difference: Record) -> list[str]:
    return [str(difference["datasets"]), _interval(difference), _verdict(difference)]


def _verdict(record: Record) -> str:
    if record["low"] is None:
        return "too few seeds"
    return "higher" if record["low"] > 0 else "lower" if record["high"] < 0 else "not distinct"
