"""The paper's Figure 2: a panel for each dataset and task, with a curve for each column."""

import collections
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdt_fast.runs.plots import new_figure, save_figure
from cdt_fast.study.report.results import MEASURES, Results, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ACROSS, MOST_PANELS = 3, 60
STYLES = ("-o", "--s", "-.^", ":x", ":d", "-v")  # in the order of the variants


def plot_study(path: Path, results: Results, title: str) -> bytes:
    rows = results.rows[:MOST_PANELS]
    across, down = min(ACROSS, len(rows)), math.ceil(len(rows) / ACROSS)
    title += "\nLines are means over seeds; bands reach from the lowest seed to the highest."
    if len(rows) < len(results.rows):
        title += f" The first {len(rows)} of {len(results.rows)} datasets."
    figure = new_figure(max(3.7 * across, 9), 2.7 * down + 1.3, title)
    for number, row in enumerate(rows, 1):
        _panel(figure.add_subplot(down, across, number), results, row)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    if lines:
        figure.legend(lines.values(), map(str, lines), loc="outside lower center", ncols=6)
    return save_figure(path, figure)


def _panel(axes: "Axes", results: Results, row: Row) -> None:
    name = row.dataset if len(row.dataset) <= 36 else f"…{row.dataset[-35:]}"
    axes.set_title(", ".join(filter(None, (row.env, name))), fontsize=10, parse_math=False)
    measure = results.measure(row)
    if measure is None:
        axes.text(0.5, 0.5, "missing", ha="center", color="grey")
        axes.set(xticks=[], yticks=[])
        return
    for number, column in enumerate(results.columns):
        by_step = collections.defaultdict(list)
        for result in filter(None, results.cells.get((row, column), {}).values()):
            for line in result.curve:
                if line.get(measure) is not None:
                    by_step[line["step"]].append(line[measure])
        if steps := sorted(by_step):
            low, mean, high = ([f(by_step[x]) for x in steps] for f in (np.min, np.mean, np.max))
            style, colour = STYLES[column.rank()[0] % len(STYLES)], f"C{number}"
            axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
            axes.plot(steps, mean, style, color=colour, label=column.label, markersize=4)
    axes.set(xlabel="step", ylabel=MEASURES[measure])
    axes.locator_params(nbins=5)
    axes.grid(alpha=0.3)
