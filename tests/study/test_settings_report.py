"""Reports of runs that differ in their settings, or that have no simulator."""

import csv
import json
import shutil

import numpy as np
import pytest

from cdt_fast import TrainConfig, report
from cdt_fast.errors import InputError
from cdt_fast.runs.folder import RunFolder
from cdt_fast.study.report import figure
from cdt_fast.study.report.analysis import analyse
from cdt_fast.study.report.markup import markdown
from cdt_fast.study.report.results import load_results
from cdt_fast.study.report.tables import make_tables
from cdt_fast.study.sweep.run_settings import HYPERPARAMETERS, resolved
from tests.helpers import tiny_trainer
from tests.test_formats import V1, V2

OLD = json.loads((V2 / "run/config.json").read_text())


def add_run(folder, scores, flags=None, **config):
    """As `train` with these flags would leave it, but for what `config` overrides."""
    values = resolved(TrainConfig(**{"preset": "quick", **(flags or {})}))
    values = {name: values[name] for name in (*HYPERPARAMETERS, "preset")}
    files = RunFolder(folder / f"run{len(list(folder.glob('run*'))):02}")
    files.path.mkdir()
    files.write_json("config.json", OLD | {"dataset": "a.csv", "variant": "dt"} | values | config)
    scores = scores if isinstance(scores, dict) else {"normalized_score": scores}
    files.write_json("summary.json", {"runtime": "cpu", "simulator": None, **scores})
    (files.path / "metrics.jsonl").write_text(json.dumps({"step": 1, **scores}))


def tables(folder):
    return "".join(map(markdown, make_tables(analyse(load_results(folder))))).replace("\\", "")


@pytest.mark.parametrize(
    ("second", "labels"),
    [
        ({}, []),
        ({"flags": {"context": 5, "learning_rate": 0.5}}, ["context", "learning_rate"]),
        ({"flags": {"steps": 100}}, ["steps"]),
        ({"flags": {"steps": 100, "warmup_steps": 0}}, ["steps", "warmup_steps"]),
        ({"flags": {"preset": "paper"}}, ["preset"]),
        ({"layout": {"reward_column": "r"}, "fingerprint": "other"}, ["reward_column"]),
        ({"fingerprint": "other"}, ["data"]),
        ({"init": "a", "init_fingerprint": "1"}, ["init"]),
        ({"steps": 3000, "restarts": [2000]}, ["steps", "restarts"]),
        ({"target_return": 5.0}, ["target_return"]),
        ({"holdout": 0.2}, ["holdout"]),
        ({"precision": "bf16"}, ["precision"]),
        ({"dataset": "b.csv", "fingerprint": "other", "target_return": 5.0, "holdout": 0}, []),
        ({"flags": {"alpha_min": 0}}, []),  # dt has no α
        ({"matmul": "mkl"}, []),
        ({"backend": "reference", "seed": 0}, ["backend"]),
        ({"seed": 0}, ["repeat"]),
    ],
)
def test_a_folder_of_runs_is_labelled_by_what_differs(second, labels, tmp_path):
    add_run(tmp_path, 1)
    add_run(tmp_path, 3, **{"seed": 1} | second)
    facts = analyse(load_results(tmp_path))
    assert facts["varied"] == labels
    means = {x["mean"] for x in facts["cells"]}
    assert means == ({1, 3} if labels or "dataset" in second else {2})


def test_runs_of_an_unknown_variant_are_told_apart_by_their_threshold(tmp_path):
    for seed in (0, 1):
        add_run(tmp_path, 1, variant="mine", seed=seed, action_error_threshold=seed)
    assert load_results(tmp_path).varied == ["action_error_threshold"]


def test_runs_of_earlier_releases_stand_beside_todays(logs, tmp_path):
    shutil.copytree(next(V1.glob("sweep/*/")), tmp_path / "r/old")
    shutil.copytree(V2 / "run", tmp_path / "r/unfinished")
    flags = {"steps": 2, "precision": "fp32"}
    new = [tiny_trainer(logs, **flags, seed=i, out=tmp_path / f"r/{i}").fit() for i in (0, 1)]
    facts = analyse(load_results(tmp_path / "r"))
    assert facts["missing"] == ["unfinished"]
    sizes = ["steps", "batch_size", "context", "width", "layers", "heads"]
    assert facts["varied"] == [*sizes, "dropout", "learning_rate", "eval_episodes"]
    ours, old, _ = facts["cells"]
    assert ours["heldout_action_error"] == np.mean([x["heldout_action_error"] for x in new])
    assert old["mean"] == pytest.approx(-843.161)

    (tmp_path / "r/old/config.json").write_text(json.dumps(OLD | {"context": {}}))
    with pytest.raises(InputError, match=r"old/config\.json: this file is damaged"):
        load_results(tmp_path / "r")


def test_methods_and_values_are_compared_with_all_else_the_same(tmp_path):
    for seed in range(3):
        for dataset in ("a.csv", "b.csv"):
            for context in (10, 5):
                shared = {"seed": seed, "dataset": dataset}
                add_run(tmp_path, context + seed, {"context": context}, **shared)
                add_run(tmp_path, 3 * context, {"context": context}, variant="bc", **shared)
    text = tables(tmp_path)
    assert (
        "| dataset | task | context | DT | BC |\n| --- | --- | --- | ---: | ---: |\n"
        "| a.csv | – | 5 | 6.0 ± 1.0 (3) | 15.0 ± 0.0 (3) |\n"
        "| a.csv | – | 10 | 11.0 ± 1.0 (3) | 30.0 ± 0.0 (3) |\n"
    ) in text
    assert "| mean of 2 |  | 10 | 11.0 [8.5, 13.5] | 30.0 [30.0, 30.0] |" in text
    assert text.count("| BC − DT |") == 2 and "| all | 5 | 2 | 9.0 [6.5, 11.5] | higher |" in text
    assert "| a.csv | – | DT | 10 | run00, run08, run16 |" in text
    assert "| context 10 − 5 | BC | 2 | 15.0 [15.0, 15.0] | higher |" in text


def test_a_run_with_no_simulator_shows_its_estimate_as_one(tmp_path):
    logs = {"logged_reward_mean": -0.4, "heldout_action_error": 0.25}
    for seed, mean in enumerate((-0.2, -0.3, None)):
        interval = mean and [mean - 0.1, mean + 0.05]
        estimate = {"estimated_reward_mean": mean, "estimated_reward_interval": interval}
        add_run(tmp_path, logs | estimate, seed=seed)
    add_run(tmp_path, {"heldout_action_error": 0.5}, variant="bc")
    text = tables(tmp_path)
    assert "Estimated reward a step." in text and "Best checkpoint" not in text
    assert "| -0.250 ± 0.071 (2 of 3); log -0.400 | no estimate |" in text
    assert "| DT | -0.250 [-0.350, -0.200] | -0.400 | 0.250 |" in text
    assert "| BC | – | – | 0.500 |" in text


def test_a_success_rate_stands_beside_the_score(tmp_path):
    for seed, rate in enumerate((0, 0.5)):
        add_run(tmp_path, {"return_mean": 2, "success_rate": rate}, seed=seed)
    assert "| 2.00 ± 0.00 (2); success 25% |" in tables(tmp_path)


def test_a_value_stays_text_in_every_format(tmp_path, monkeypatch):
    figures, save, text = [], figure.save_figure, "=<b>$\\frac$|_"
    monkeypatch.setattr(figure, "save_figure", lambda *x: figures.append(x[1]) or save(*x))
    for name in (text, "r"):
        add_run(tmp_path, 1, layout={"reward_column": name})
    assert report(tmp_path)["cells"][0]["settings"] == {"reward_column": text}
    assert figures[0].legends[0].texts[0].get_text() == f"reward_column={text}"
    assert "=&lt;b&gt;$\\frac$|_<" in (tmp_path / "report.html").read_text()
    assert r"| =&lt;b&gt;\$\\frac\$\|\_ |" in (tmp_path / "table.md").read_text()
    assert r"\$\textbackslash{}frac\$\textbar{}\_ &" in (tmp_path / "table.tex").read_text()
    lines = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert [x["reward_column"] for x in lines] == [f"'{text}", "r"]


def test_a_large_grid_is_split_into_panels_in_which_no_two_curves_look_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(figure, "save_figure", lambda _, drawn: drawn)
    for variant in ("dt", "bc"):
        for number in range(6):
            add_run(
                tmp_path,
                1,
                {"context": 1 + number // 2, "dropout": number % 2 / 2},
                variant=variant,
            )
    panels = figure.plot_study(tmp_path, load_results(tmp_path), "").axes
    assert [x.get_title() for x in panels] == ["a.csv\nDT", "a.csv\nBC"]
    assert len({(x.get_color(), x.get_linestyle()) for x in panels[1].lines}) == 6
