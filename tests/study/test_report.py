import csv
import dataclasses
import html.parser
import json

import numpy as np
import pytest

from cdt_fast.config import Settings
from cdt_fast.runs.folder import RunFolder
from cdt_fast.study.report.statistics import estimate
from cdt_fast.study.sweep.manifest import Manifest
from tests.study.test_sweep import run_at

pytest.importorskip("jinja2")


def report(folder, scores):
    """`scores` has each run's evaluations in order, or None for a run that did not finish."""
    from cdt_fast.study.report.write import write_report

    folder.mkdir(exist_ok=True)
    Manifest([dataclasses.replace(x, settings=vars(Settings())) for x in scores]).save(folder)
    for run, curve in scores.items():
        (folder / run.name).mkdir()
        files = RunFolder(folder / run.name)
        rows = [{"step": i, "normalized_score": x} for i, x in enumerate(curve or [999])]
        (files.path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
        last = rows[-1] | {"return_mean": 200, "estimated_return_mean": 210}
        files.write_json("summary.json", last | {"runtime": "device cpu", "simulator": None})
        if curve:
            controls = {"true": curve[-1] + 1, "mean": curve[-1] - 3}
            controls = {name: {"normalized_score": x} for name, x in controls.items()}
            controls = {} if run["variant"] == "dt" else controls
            files.write_json("result.json", {"controls": controls}, version=1)
    return write_report(folder)[0], (folder / "table.md").read_text()


def runs(dataset, variant, curves, env="hopper"):
    threshold = 0.38 if variant == "cdt" else None
    return {run_at(env, dataset, variant, threshold, seed): x for seed, x in enumerate(curves)}


def test_a_cell_is_the_last_evaluation_and_missing_runs_show(tmp_path):
    facts, text = report(
        tmp_path,
        runs("builtin:medium", "cdt", [[90, 10], [0, 20], [0, 30]])
        | runs("builtin:medium", "dt", [[0, 40], None, [0, 60]])
        | runs("builtin:medium-replay", "cdt", [[1], [1], [1]])
        | runs("builtin:medium-replay", "dt", [None, None, None]),
    )
    assert "| builtin:medium | hopper | 20.0 ± 10.0 (3) | 50.0 ± 14.1 (2 of 3) |" in text
    assert "| builtin:medium-replay | hopper | 1.0 ± 0.0 (3) | missing |" in text
    assert "| builtin:medium | hopper | 46.7 | 50.0 |" in text.partition("## Best checkpoint")[2]
    assert "| 20.0 / 21.0 / 17.0 |" in text and "210 / 200 (+5.0%)" in text
    assert "Missing 4 of 12" in text and "not D4RL" in text and "; paper" not in text
    assert [(x["mean"], x["datasets"]) for x in facts["aggregates"]] == [(20, 1), (50, 1)]
    (gap,) = facts["comparisons"]
    assert (gap["mean"], gap["low"], gap["high"]) == (-30, None, None)  # paired: seed 1 is left out
    assert [x["mean"] for x in facts["controls"]] == [-1, 3]
    cells = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(x["mean"], x["seeds"]) for x in cells[2:]] == [("1.0", "3"), ("", "0")]


def test_the_papers_figure_stands_beside_d4rl_alone(tmp_path):
    scores = runs("d4rl:hopper-medium-v2", "cdt", [[60]]) | runs("builtin:medium", "cdt", [[50]])
    _, text = report(tmp_path, scores)
    assert "| 60.0 (1); paper 66.1 |" in text and "| 50.0 (1) |" in text


def test_a_sweep_with_no_finished_run_is_reported_as_such(tmp_path):
    assert "| missing |" in report(tmp_path, runs("builtin:medium", "dt", [None]))[1]


@pytest.mark.parametrize("seeds", [2, 3, 5, 20])
@pytest.mark.parametrize("datasets", [1, 9])
@pytest.mark.parametrize("kind", ["independent", "one noisy", "shared by seed", "runs missing"])
def test_an_interval_covers_the_truth_95_times_in_100_or_is_not_given(seeds, datasets, kind):
    rng, levels = np.random.default_rng([seeds, datasets, len(kind)]), 10 * np.arange(datasets)
    noise = rng.normal(size=(800, datasets, seeds + 1))
    if kind == "one noisy":
        noise[:, 0] *= 30
    elif kind != "independent":
        noise += 3 * rng.normal(size=(800, 1, seeds + 1))
    uneven = kind == "runs missing" and datasets > 1
    found = [
        estimate([dict(enumerate(x[: seeds + uneven * (i % 2)])) for i, x in enumerate(scores)])
        for scores in (noise + levels[:, None]).tolist()
    ]
    if seeds == 2:
        assert {(x.low, x.high) for x in found} == {(None, None)}
    else:
        covered = np.mean([x.low < levels.mean() < x.high for x in found])
        assert covered > 0.92 and (uneven or covered < 0.98)  # four standard errors


def test_critical_values_are_those_of_the_printed_tables():
    samples = [np.arange(freedom + 1.0) for freedom in (2, 4, 9, 30, 10_000)]
    margins = [estimate([dict(enumerate(x))]).high - x.mean() for x in samples]
    found = np.divide(margins, [x.std(ddof=1) / len(x) ** 0.5 for x in samples])
    assert found == pytest.approx([4.303, 2.776, 2.262, 2.042, 1.960], abs=6e-4)


@pytest.mark.parametrize(
    ("scores", "row"),
    [
        ([11, 11.1], "| 11.1 | too few seeds |"),
        ([1, 2, 3], "| 2.00 [-0.48, 4.48] | not distinct |"),
        ([11, 12, 13], "| 12.0 [9.5, 14.5] | higher |"),
    ],
)
def test_a_verdict_needs_three_seeds_and_an_interval_without_zero(scores, row, tmp_path):
    ours = runs("builtin:medium", "cdt", [[x] for x in scores])
    _, text = report(tmp_path, ours | runs("builtin:medium", "dt", [[0]] * len(scores)))
    assert f"− DT | all | 1 {row}" in text.replace("\\", "")


def test_a_name_with_markup_or_a_formula_stays_text(tmp_path):
    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)

        def handle_data(self, data):
            texts.append(data)

    name = "=1+1;@a <script>b</script> | [c](d) *e* $\\frac$ {{7*7}} 5% & _f_\n# g"
    folder, tags, texts = tmp_path / "<i>h", [], []
    _, text = report(folder, runs(name, "cdt", [[1], None], env="-2+3"))

    Page().feed((folder / "report.html").read_text())
    assert not {"script", "i", "link", "a"} & set(tags) and {name, "<i>h"} <= set(texts)

    markdown_it = pytest.importorskip("markdown_it")
    tags, texts = [], []
    Page().feed(markdown_it.MarkdownIt("commonmark").enable("table").render(text))
    assert not {"script", "a", "em", "h1"} & set(tags) and name.replace("\n", " ") in texts

    (cell,) = csv.DictReader((folder / "table.csv").read_text().splitlines())
    assert cell["dataset"].startswith("'=1+1;'@a") and cell["env"] == "'-2+3"
    latex = (folder / "table.tex").read_text()
    assert r"\$\textbackslash{}frac\$ \{\{7{*}7\}\} 5\% \& \_f\_ \# g & -2+3 &" in latex
