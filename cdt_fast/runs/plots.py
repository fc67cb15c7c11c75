"""The pictures of one run or one dataset."""

import io
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cdt_fast.data.store import Dataset
from cdt_fast.files import write_atomically
from cdt_fast.runs.folder import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LABELS = {
    "return_mean": "true",
    "estimated_return_mean": "estimated",
    "reward_loss": "squared error",
    "heldout_action_error": "held out",
    "alpha": "α",
}


def plot_curves(
    path: Path,
    rows: list[Row],
    title: str,
    losses: Mapping[str, str],
    levels: dict[str, tuple[str, float]],
    reference_returns: tuple[float, float] | None,
) -> None:
    """`losses` gives a variant's metrics their panels, and `levels` a metric a horizontal line."""
    homes = dict.fromkeys(("return_mean", "estimated_return_mean"), "Return") | dict(losses)
    homes |= {"heldout_action_error": homes.get("action_error", "Action error"), "alpha": "α"}
    curves = {x: [(r["step"], r[x]) for r in rows if r.get(x) is not None] for x in homes}
    panels = list(dict.fromkeys(homes[metric] for metric in homes if curves[metric]))
    down = max(math.ceil(len(panels) / 2), 1)
    height, across = 0.7 + 2.9 * down, 2 if panels[1:] else 1
    # Margins are fixed, since fitting them to the labels takes longer than all the drawing.
    figure = new_figure(10, height, title, layout="none")
    sides = {"left": 0.09, "right": 0.98 if across == 2 else 0.92, "wspace": 0.46}
    grid = figure.add_gridspec(
        down, across, **sides, bottom=0.55 / height, top=1 - 0.9 / height, hspace=0.4
    )
    for number, name in enumerate(panels):
        axes = figure.add_subplot(grid[number])
        axes.set_title(name, parse_math=False)
        own = [metric for metric in homes if homes[metric] == name and curves[metric]]
        for metric in own:
            label, points = LABELS.get(metric, metric.replace("_", " ")), curves[metric]
            axes.plot(
                *zip(*points, strict=True), label=label, marker="o" if len(points) < 20 else None
            )
            if metric in levels:
                axes.axhline(
                    levels[metric][1], color="grey", linestyle="--", label=levels[metric][0]
                )
        values = [value for metric in own for _, value in curves[metric]]
        if own[0] in losses and min(values) >= 0 and max(values) > 0:
            _make_logarithmic(axes)
        if "return_mean" in own and reference_returns is not None:
            low, unit = reference_returns[0], (reference_returns[1] - reference_returns[0]) / 100
            to_score = (lambda y, a=low, b=unit: (y - a) / b, lambda y, a=low, b=unit: a + y * b)
            axes.secondary_yaxis("right", functions=to_score).set_ylabel("normalised score")
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        axes.legend()
    save_figure(path, figure)


def _make_logarithmic(axes: "Axes") -> None:
    """With plain numbers as labels: Matplotlib's own are formulas, which are slow to set."""
    from matplotlib.ticker import LogFormatter

    class Plain(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return super().__call__(x, pos) and f"{x:g}"

    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(Plain())
    axes.yaxis.set_minor_formatter(Plain())


def plot_estimates(
    path: Path, returns: np.ndarray, estimates: Mapping[str, np.ndarray], title: str
) -> None:
    figure = new_figure(6.5, 6, title)
    axes = figure.subplots()
    for (label, values), marker in zip(estimates.items(), "ox", strict=True):
        axes.plot(returns, values, marker, label=label, alpha=0.7)
    _against(axes, returns[0], "true return of a held-out episode", "estimated return")
    save_figure(path, figure)


def plot_targets(path: Path, results: list[dict[str, Any]], title: str) -> None:
    figure, results = new_figure(6.5, 6, title), sorted(results, key=lambda x: x["target_return"])
    axes = figure.subplots()
    names = "target_return", "return_mean", "return_std", "estimated_return_mean"
    asked, earned, spread, estimated = ([result[name] for result in results] for name in names)
    axes.errorbar(asked, earned, spread, marker="o", capsize=3, label="earned, ± deviation")
    if estimated[0] is not None:
        axes.plot(asked, estimated, "x", label="estimated")
    _against(axes, asked[0], "return asked for", "return")
    save_figure(path, figure)


def _against(axes: "Axes", anchor: float, across: str, up: str) -> None:
    axes.axline((anchor, anchor), slope=1, color="grey", linestyle="--", label="equal")
    axes.set(xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)
    axes.legend()


def plot_dataset(path: Path, data: Dataset) -> None:
    figure = new_figure(12, 4, data.source)
    returns, lengths, actions = figure.subplots(1, 3)
    for axes, label, values in (
        (returns, "return", data.episode_returns),
        (lengths, "steps in an episode", np.diff(data.episode_starts)),
    ):
        # Equal values get a bar too, in any unit.
        margin = np.ptp(values) / 100 or np.abs(values).max() / 10 or 1
        axes.hist(values, bins=30, range=(values.min() - margin, values.max() + margin))
        axes.set(xlabel=label, ylabel="episodes")
    low, mean, high = (data.statistic("actions", name) for name in ("min", "mean", "max"))
    places = np.arange(len(low))
    actions.hlines(places, low, high)
    actions.plot(mean, places, "o")
    actions.set(xlabel="action: range and mean", ylim=(len(low) - 0.5, -0.5))
    if len(low) <= 30:
        names = data.names("action")
        actions.set_yticks(places, [name[:24] for name in names], parse_math=False)
    save_figure(path, figure)


def new_figure(width: float, height: float, title: str, layout: Any = "constrained") -> "Figure":
    from matplotlib.figure import Figure  # not pyplot, which would touch the caller's figures

    figure = Figure(figsize=(width, height), layout=layout)
    figure.suptitle(title, parse_math=False)
    return figure


def save_figure(path: Path, figure: "Figure") -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script
        figure.savefig(image, format="png", dpi=110)
    write_atomically(path, image.getvalue())
    return image.getvalue()
