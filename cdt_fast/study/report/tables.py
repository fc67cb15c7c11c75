"""A report's records as tables of plain text. `markup.py` escapes them for each format."""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cdt_fast.config.merge import value_text
from cdt_fast.study.report.analysis import Record
from cdt_fast.study.report.results import ESTIMATE, MEASURES, Column, settings_order
from cdt_fast.study.report.statistics import MIN_SEEDS

MISSING, NONE = "missing", "–"
HELD_OUT = "From held-out logs"
Show = Callable[[Record], str]
_SUBJECT: dict[str, Show] = {
    "dataset": lambda x: x["dataset"],
    "task": lambda x: x["env"] or NONE,
    "policy": lambda x: x["column"],
}


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 2  # how many columns hold names, not numbers


def make_tables(facts: Record) -> list[Table]:
    """Table 1 first. Tables with nothing in them are left out."""
    cells, varied = facts["cells"], facts["varied"]

    def having(*keys: str) -> list[Record]:
        return [cell for cell in cells if any(cell[key] is not None for key in keys)]

    measure = f"{MEASURES[facts['measure']].capitalize()}. " if facts["measure"] else ""
    paired = "Paired by seed, and averaged over datasets. Not corrected for being many."
    if facts["measure"] == ESTIMATE:
        paired += " The intervals are over seeds, and leave out the estimate's own error."
    tables = [
        _results(facts),
        _held_out(having(ESTIMATE, "logged_reward_mean", "heldout_action_error"), varied),
        _listing(
            "Differences",
            measure + paired,
            facts["comparisons"],
            varied,
            {"difference": lambda x: f"{x['first']} − {x['second']}", "on": lambda x: x["on"]},
            _judged("the first is"),
        ),
        _listing(
            "What each setting changes",
            f"{measure}Each value less the setting's lowest, with all else the same. {paired}",
            facts["effects"],
            varied,
            {"difference": _change, "policy": lambda x: x["column"]},
            _judged("the first is"),
        ),
        _listing(
            "Controls",
            "Each policy with its reward model, less the same policy from the same starts with "
            "the true reward or the data's mean reward.",
            facts["controls"],
            varied,
            {"policy": lambda x: x["column"], "against": lambda x: f"{x['source']} reward"},
            _judged("the model is"),
        ),
        _grid(
            "Controls by dataset",
            "With the reward model / the true reward / the data's mean reward.",
            having("with_true_reward"),
            varied,
            lambda x: " / ".join(
                _number(x[key], x) for key in ("mean", "with_true_reward", "with_mean_reward")
            ),
        ),
        _grid(
            "Estimated against true return",
            "The reward model's estimate / the return earned (how far the estimate is above it).",
            having("estimate_gap_percent"),
            varied,
            lambda x: (
                f"{_number(x['estimated_return_mean'])} / {_number(x['return_mean'])} "
                f"({x['estimate_gap_percent']:+.1f}%)"
            ),
            with_measure=False,
        ),
        _targets(facts["targets"], varied),
        _grid(
            "Best checkpoint",
            "Each run's best evaluation, averaged. Choosing it takes the simulator and favours "
            "noise, so it is not the result.",
            [cell for cell in cells if cell["measure"] != ESTIMATE],
            varied,
            lambda x: _number(x["best_checkpoint_mean"], x) if x["seeds_finished"] else MISSING,
        ),
        _listing(
            "Folders",
            "The runs behind each cell.",
            cells if varied else [],
            varied,
            _SUBJECT,
            {"runs": lambda x: ", ".join(x["folders"])},
        ),
    ]
    return [table for table in tables if table.rows]


def _results(facts: Record) -> Table:
    cells, varied = facts["cells"], facts["varied"]
    notes = ["The last evaluation: mean ± deviation over seeds (their number)."]
    if any(cell["threshold"] is not None for cell in cells):
        notes.append("A number after a method is its e_a.")
    if any(cell["measure"] == ESTIMATE for cell in cells):
        notes.append("Estimates come from held-out logs, not from running the policy.")
    aggregates = facts["aggregates"] if len({(x["dataset"], x["env"]) for x in cells}) > 1 else []
    if aggregates:
        notes.append(f"Brackets are 95% intervals over seeds, given from {MIN_SEEDS} seeds on.")
    table = _grid("Results", " ".join(notes), cells, varied, _result)
    means: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for record in sorted(aggregates, key=_by_settings):
        means[_values(record, varied)][record["column"]] = _interval(record)
    for values, row in means.items():
        labels = [f"mean of {aggregates[0]['datasets']}", "", *values, ""][: table.labels]
        table.rows.append([*labels, *(row.get(x, NONE) for x in table.header[table.labels :])])
    return table


def _by_settings(record: Record) -> list[Any]:
    return settings_order(tuple(record["settings"].items()))


def _values(record: Record, varied: list[str]) -> tuple[str, ...]:
    own = record["settings"]
    return tuple(value_text(own[name]) if name in own else NONE for name in varied)


def _grid(
    title: str,
    note: str,
    cells: list[Record],
    varied: list[str],
    show: Show,
    with_measure: bool = True,
) -> Table:
    """A line for each dataset and combination of settings, and a column for each method."""
    columns = sorted({Column(x["variant"], x["threshold"]) for x in cells}, key=Column.rank)
    measures = {cell["measure"] for cell in cells} - {None} if with_measure else set()
    if len(measures) == 1:
        note = f"{MEASURES[next(iter(measures))].capitalize()}. {note}"
    datasets = {x: i for i, x in enumerate(dict.fromkeys((x["dataset"], x["env"]) for x in cells))}
    rows: dict[tuple[str, ...], dict[Column, str]] = collections.defaultdict(dict)
    for cell in sorted(cells, key=lambda x: (datasets[x["dataset"], x["env"]], _by_settings(x))):
        measure = [MEASURES.get(cell["measure"], NONE)] if len(measures) > 1 else []
        key = cell["dataset"], cell["env"] or NONE, *_values(cell, varied), *measure
        rows[key][Column(cell["variant"], cell["threshold"])] = show(cell)
    labels = ["dataset", "task", *varied, *["measure"] * (len(measures) > 1)]
    body = [[*key, *(row.get(column, NONE) for column in columns)] for key, row in rows.items()]
    return Table(title, note, [*labels, *(column.label for column in columns)], body, len(labels))


def _listing(
    title: str,
    note: str,
    records: list[Record],
    varied: list[str],
    names: dict[str, Show],
    figures: dict[str, Show],
) -> Table:
    """A line for each record: its names, its settings and its figures."""
    varied = [name for name in varied if any(name in record["settings"] for record in records)]
    rows = [
        [*(f(x) for f in names.values()), *_values(x, varied), *(f(x) for f in figures.values())]
        for x in records
    ]
    return Table(title, note, [*names, *varied, *figures], rows, len(names) + len(varied))


def _result(cell: Record) -> str:
    seeds, planned = cell["seeds"], cell["seeds_planned"]
    if seeds:
        spread = "" if cell["std"] is None else f" ± {_number(cell['std'], cell)}"
        count = seeds if seeds == planned else f"{seeds} of {planned}"
        parts = [f"{_number(cell['mean'], cell)}{spread} ({count})"]
    elif cell["seeds_finished"]:
        parts = ["no estimate" if cell["measure"] == ESTIMATE else "not measured"]
    else:
        parts = [MISSING]
    if cell["success_rate"] is not None:
        parts.append(f"success {cell['success_rate']:.0%}")
    if cell["measure"] == ESTIMATE and cell["logged_reward_mean"] is not None:
        parts.append(f"log {_number(cell['logged_reward_mean'], cell)}")
    if cell["paper"] is not None:
        parts.append(f"paper {cell['paper']}")
    return "; ".join(parts)


def _held_out(cells: list[Record], varied: list[str]) -> Table:
    def estimate(cell: Record) -> str:
        ends = {end: cell[f"estimated_reward_{end}"] for end in ("low", "high")}
        return NONE if cell[ESTIMATE] is None else _interval({"mean": cell[ESTIMATE], **ends})

    def number(key: str) -> Show:
        return lambda cell: _number(cell[key])

    figures = {
        "estimated reward [interval]": estimate,
        "logged reward": number("logged_reward_mean"),
        "action error": number("heldout_action_error"),
        "of the mean action": number("heldout_action_error_of_mean"),
        "of the last action": number("heldout_action_error_of_repeat"),
        "reward error": number("heldout_reward_error"),
    }
    figures = {name: f for name, f in figures.items() if any(f(x) != NONE for x in cells)}
    note = "Means over seeds. The errors show imitation and prediction, not control."
    if any(cell[ESTIMATE] is not None for cell in cells):
        note += " Rewards are for a step. The policy's is an estimate, from the logs alone."
    return _listing(HELD_OUT, note, cells, varied, _SUBJECT, figures)


def _targets(records: list[Record], varied: list[str]) -> Table:
    def earned(number: int) -> Show:
        return lambda record: _number(record["earned"][number])

    asked = records[0]["asked"] if records else []
    return _listing(
        "Hitting an asked return",
        "The miss is an episode's distance from the return asked of it, averaged over episodes, "
        "targets and seeds. The last columns are the mean returns earned.",
        records,
        varied,
        _SUBJECT | {"reward source": lambda x: x["source"]},
        {"miss [95%]": _interval} | {f"asked {x:g}": earned(i) for i, x in enumerate(asked)},
    )


def _change(effect: Record) -> str:
    return f"{effect['setting']} {value_text(effect['first'])} − {value_text(effect['second'])}"


def _decimals(size: float) -> int:
    """For three significant digits, in whatever unit the rewards have."""
    return max(2 - math.floor(math.log10(abs(size))), 0) if size else 1


def _number(value: float | None, cell: Record | None = None) -> str:
    if value is None:
        return NONE
    if cell is not None and cell["measure"] == "normalized_score":
        return f"{value:.1f}"
    return f"{value:.{_decimals((cell and cell['mean']) or value)}f}"


def _interval(record: Record) -> str:
    figures = [record[key] for key in ("mean", "low", "high") if record[key] is not None]
    mean, *ends = (f"{x:.{_decimals(max(map(abs, figures)))}f}" for x in figures)
    return f"{mean} [{', '.join(ends)}]" if ends else mean


def _judged(heading: str) -> dict[str, Show]:
    return {"datasets": lambda x: str(x["datasets"]), "mean [95%]": _interval, heading: _verdict}


def _verdict(record: Record) -> str:
    if record["low"] is None:
        return "too few seeds"
    return "higher" if record["low"] > 0 else "lower" if record["high"] < 0 else "not distinct"
