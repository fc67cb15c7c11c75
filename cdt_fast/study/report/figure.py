"""The paper's Figure 2: a panel for each dataset and task, with a curve for each column."""

import collections
import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cdt_fast.config.merge import value_text
from cdt_fast.runs.plots import new_figure, save_figure
from cdt_fast.study.report.markup import one_line
from cdt_fast.study.report.results import ESTIMATE, MEASURES, Column, Results, Row, first_measure
from cdt_fast.study.sweep.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ACROSS, MOST_PANELS, MOST_CURVES, MOST_IN_LEGEND = 3, 60, 9, 60
STYLES = ("-o", "--s", "-.^", ":x", ":d", "-v")
Parts = tuple[str, ...]  # of a label: the method, then each setting that differs


def plot_study(path: Path, results: Results, title: str) -> bytes:
    parts = {column: _parts(column, results.varied) for column in results.columns}
    split = _split(list(parts.values()))
    panels: dict[tuple[Row, Parts], list[Column]] = collections.defaultdict(list)
    for row in results.rows:
        for column in (x for x in results.columns if (row, x) in results.cells):
            panels[row, parts[column][:split]].append(column)
    looks = _looks([x[split:] for x in parts.values()])

    shown = list(panels.items())[:MOST_PANELS]
    across = 2 if len(shown) == 4 else min(ACROSS, len(shown))
    down, width = math.ceil(len(shown) / across), max(3.7 * across, 9)
    lines = [*textwrap.wrap(title, int(10 * width))]
    lines.append("Lines are means over seeds; bands reach from the lowest seed to the highest.")
    if len(shown) < len(panels):
        lines.append(f"The first {len(shown)} of {len(panels)} panels.")
    named = list(looks.values())[:MOST_IN_LEGEND]
    if len(named) < len(looks):
        lines.append(f"The legend has the first {len(named)} of {len(looks)} curves.")
    ncols = min(max(int(12 * width) // (max(len(x["label"]) for x in named) + 8), 1), 6)
    height = max(2.7 * down, 3.6) + 0.22 * (len(lines) + math.ceil(len(named) / ncols)) + 0.6
    figure = new_figure(width, height, "\n".join(lines))

    first: dict[Row, Axes] = {}  # a dataset's panels share their scale
    for number, ((row, common), columns) in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, number, sharey=first.get(row))
        first.setdefault(row, axes)
        heading = [_joined((row.env or "", _shortened(row.dataset))), _joined(common)]
        heading[1:] = textwrap.wrap(heading[1], int(11 * width / across))
        axes.set_title("\n".join(heading), fontsize=10, parse_math=False)
        _panel(axes, results, row, {x: looks[parts[x][split:]] for x in columns})
    drawn = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    if curves := [drawn[x["label"]] for x in named if x["label"] in drawn]:
        legend = figure.legend(
            handles=curves, loc="outside lower center", ncols=ncols, handlelength=3
        )
        for text in legend.texts:
            text.set_parse_math(False)
    return save_figure(path, figure)


def _shortened(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= 36 else f"{text[:12]}…{text[-23:]}"


def _joined(parts: Parts) -> str:
    return ", ".join(filter(None, parts))


def _parts(column: Column, varied: list[str]) -> Parts:
    own = {name: f"{name}={_shortened(value_text(x))}" for name, x in column.settings}
    return column.label, *(own.get(name, "") for name in varied)


def _split(labels: list[Parts]) -> int:
    """How many of a label's parts go to the panel's title, so that few curves share a panel."""
    is_common = len({label[0] for label in labels}) == 1
    if len(labels[0]) > 1 and (is_common or len(set(labels)) > MOST_CURVES):
        return 1 + _split([label[1:] for label in labels])
    return 0


def _looks(labels: list[Parts]) -> dict[Parts, dict[str, Any]]:
    """In a crossed grid the colour goes by the leading parts, and the line by the last."""
    from matplotlib import colormaps

    labels = list(dict.fromkeys(labels))
    heads, tails = (list(dict.fromkeys(x[part] for x in labels)) for part in (slice(-1), -1))
    crossed = len(heads) > 1 and len(tails) <= len(STYLES)
    count, looks = len(heads if crossed else labels), {}
    for number, label in enumerate(labels):
        shade, style = (
            (heads.index(label[:-1]), tails.index(label[-1])) if crossed else [number] * 2
        )
        looks[label] = {
            "style": STYLES[style % len(STYLES)],
            "colour": f"C{shade}" if count <= 10 else colormaps["viridis"](shade / count),
            "label": _joined(label) or "the rest",
        }
    return looks


def _curve_measure(runs: list[Result]) -> str | None:
    """An estimate that is made at the last step alone would draw no curve."""
    if not any(line.get(ESTIMATE) is not None for run in runs for line in run.curve[:-1]):
        return first_measure([line | {ESTIMATE: None} for run in runs for line in run.curve])
    return first_measure([line for run in runs for line in run.curve])


def _panel(axes: "Axes", results: Results, row: Row, looks: dict[Column, dict[str, Any]]) -> None:
    runs = {x: list(filter(None, results.cells[row, x].values())) for x in looks}
    measure = _curve_measure(results.finished(row))
    if measure is None or not any(runs.values()):
        axes.text(0.5, 0.5, "missing", ha="center", color="grey", transform=axes.transAxes)
        axes.set_axis_off()
        return
    for column, look in looks.items():
        by_step = collections.defaultdict(list)
        for line in (line for result in runs[column] for line in result.curve):
            if line.get(measure) is not None:
                by_step[line["step"]].append(line[measure])
        if steps := sorted(by_step):
            low, mean, high = ([f(by_step[x]) for x in steps] for f in (np.min, np.mean, np.max))
            colour = look["colour"]
            axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
            axes.plot(steps, mean, look["style"], color=colour, label=look["label"], markersize=4)
    axes.set(xlabel="step", ylabel=MEASURES[measure])
    axes.locator_params(nbins=5)
    axes.grid(alpha=0.3)
