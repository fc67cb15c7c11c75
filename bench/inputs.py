"""Files, policies and folders of runs for the cases to work on. Each is made once."""

import contextlib
import functools
import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from bench.common import need, scratch
from cdt_fast import TrainConfig, Trainer
from cdt_fast.runs.folder import read_json

EPISODE = 1_000
PLANT = {
    "observation_columns": ("obs_*",),
    "action_columns": ("action_*",),
    "time_column": "time",
    "missing": "hold",
}
FORMULA = "-(obs_0 - 0.5)**2 - 0.01 * action_0 - 5 * (obs_1 > 0.9)"


def new_folder():
    return Path(tempfile.mkdtemp(dir=scratch().name))


@contextlib.contextmanager
def empty_cache():
    with (
        tempfile.TemporaryDirectory(dir=scratch().name) as cache,
        mock.patch.dict(os.environ, CDT_FAST_CACHE=cache),
    ):
        yield


def arrays(steps, seed=0):
    """Of Walker2d's size, from a process that the actions move. Three decimals, as in a log."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (steps, 6))
    pushes = np.concatenate([np.zeros((1, 6)), actions[:-1]]) @ rng.normal(size=(6, 17))
    observations = pushes + rng.normal(size=(steps, 17))
    values = {"observations": observations, "actions": actions, "rewards": observations[:, 0]}
    ends = {"timeouts": np.arange(steps) % EPISODE == EPISODE - 1}
    return {name: x.round(3).astype(np.float32) for name, x in values.items()} | ends


def _write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _jsonl(path, table):
    _write_lines(path, table.to_pylist())


def _workbook(path, table):
    need("xlsxwriter")
    import xlsxwriter

    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet, columns = book.add_worksheet(), table.to_pydict().values()
        for number, row in enumerate([table.column_names, *zip(*columns, strict=True)]):
            sheet.write_row(number, 0, row)


@functools.cache
def logs(kind, steps, seed=0):
    """`plant.csv` is a historian's export: times in place of episodes, and some blanks."""
    need("pyarrow")
    import pyarrow as pa
    import pyarrow.csv

    from bench import convert

    path, data = new_folder() / (kind if "." in kind else f"logs.{kind}"), arrays(steps, seed)
    if kind in convert.WRITERS:
        convert.WRITERS[kind](path, data)
    elif kind == "plant.csv":
        minutes = np.arange(steps) + 60 * (np.arange(steps) // 5_000)
        times = np.datetime64("2024-01-01T00:00:00") + 60 * minutes
        table = convert.table(data).drop_columns("timeout").add_column(0, "time", pa.array(times))
        gappy = pa.array(data["observations"][:, 3], mask=np.arange(steps) % 500 == 7)
        pyarrow.csv.write_csv(table.set_column(4, "obs_3", gappy), path)
    else:
        columns = convert.table(data).to_pydict()
        rounded = {name: np.round(x, 3) for name, x in columns.items() if name != "timeout"}
        {"jsonl": _jsonl, "xlsx": _workbook}[kind](path, pa.table(columns | rounded))
    return path


@functools.cache
def run(preset):
    """The folder of a run of one step, on logs of HalfCheetah's size."""
    out = new_folder()
    config = TrainConfig(dataset=arrays(4_000), preset=preset, steps=1, holdout=0, out=out)
    with empty_cache():
        Trainer(config).fit()
    return out


@functools.cache
def folder_of_runs(count):
    """Copies of one run, laid out as the paper's grid: up to nine sets, and three seeds."""
    folder, rng, model = new_folder(), np.random.default_rng(0), run("quick")
    config, summary = (read_json(model / name) for name in ("config.json", "summary.json"))
    (row,) = map(json.loads, (model / "metrics.jsonl").read_text().splitlines())
    grid = itertools.product(range(9), ("cdt", "dt", "dt-cr", "dt-r", "bc"), range(3))
    for number, (data, variant, seed) in enumerate(itertools.islice(grid, count)):
        own = {"dataset": f"{data}.csv", "variant": variant, "seed": seed, "steps": 2_000}
        own |= {"env": "HalfCheetah-v4", "fingerprint": str(data)}
        rows = [row | {"step": step} for step in range(20, 2_001, 20)]
        for scored in rows[24::25]:
            scored |= dict.fromkeys(("return_mean", "normalized_score"), rng.normal(50, 5))
        (out := folder / str(number)).mkdir()
        (out / "config.json").write_text(json.dumps(config | own))
        (out / "summary.json").write_text(json.dumps(summary | rows[-1] | own))
        _write_lines(out / "metrics.jsonl", rows)
    return folder
