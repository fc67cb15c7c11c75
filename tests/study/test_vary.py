import dataclasses
import functools
import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from cdt_fast import TrainConfig, sweep
from cdt_fast.cli.sweep import parse
from cdt_fast.config.merge import value_text
from cdt_fast.errors import InputError
from cdt_fast.study.report.analysis import analyse
from cdt_fast.study.report.results import load_results
from cdt_fast.study.sweep.grid import Grid, list_runs
from cdt_fast.study.sweep.manifest import Manifest
from cdt_fast.study.sweep.run_settings import SETTINGS, resolved
from cdt_fast.study.sweep.vary import parse_axes
from tests.helpers import episodes, tiny_trainer, write_hdf5
from tests.test_formats import V1, V2

LINE = "sweep --dataset logs.hdf5 --device cpu --steps 2 --batch-size 4 --layers 1 --out s"
MANY = ",".join(map(str, range(2, 103)))


def listed(words, config=None, **grid):
    return list_runs(Grid(**grid), config or TrainConfig(), parse_axes(words))


def cells(folder):
    return analyse(load_results(folder))["cells"]


def admitted(plan, folder, line, **flags):
    """The folders of a command's runs, once `plan` has been through its file."""
    config = TrainConfig(preset="quick", **flags)
    runs = plan.admit(folder, listed(line.split(), config), config, ())
    plan.save(folder)
    vars(plan).update(vars(Manifest.load(folder)))
    return [run.name.removeprefix("builtin_medium-cdt-") for run in runs]


def test_text_becomes_each_fields_type():
    words = [
        "learning-rate=1e-4, 0.001",
        "--batch_size=8",
        "decay=none,cosine",
        "keep-extremes=True,false",
        "holdout=none,0",
        "step-column=none,None,12",
        "observation-columns=a 'b c',a",
        'reward-column="x,y",z',
    ]
    assert parse_axes([*words, "restarts=5 10,None"]) == {
        "restarts": ((5, 10), ()),
        "learning_rate": (1e-4, 1e-3),
        "batch_size": (8,),
        "decay": ("none", "cosine"),
        "keep_extremes": (True, False),
        "holdout": (None, 0),
        "step_column": ("none", None, "12"),
        "observation_columns": (("a", "b c"), ("a",)),
        "reward_column": ("x,y", "z"),
    }


@pytest.mark.parametrize("name", [x for x in SETTINGS if x != "device"])
def test_every_setting_can_be_named_with_its_own_value(name):
    choices = {"backend": "cpu", "precision": "fp32", "matmul": "mm", "kernels": "parts"}
    value = resolved(TrainConfig(preset="quick", **choices))[name]
    assert parse_axes([f"{name}={value_text(value)}"]) == {name: (value,)}


def test_the_other_axes_can_be_named_in_vary_too():
    grid = {"envs": ("hopper",), "variants": ("cdt", "dt"), "seeds": (0, 1), "thresholds": (0.4,)}
    words = ["env=hopper", "variants=cdt,dt", "seed=0,1", "action-error-threshold=0.4"]
    assert listed(words) == listed([], **grid) and len(listed(words)) == 4


def test_a_setting_is_crossed_only_with_the_runs_that_take_it():
    words = ["alpha-min=0,1", "target-return=-5,5", "dataset-steps=9,99", "episode-steps=2,3,4"]
    runs = listed(words, variants=("cdt", "dt", "bc"), datasets=("builtin:dosing", "a.csv"))
    assert len(runs) == (4 + 2 + 1) * (2 + 3) == len({run.name for run in runs})
    assert runs[0].name == "builtin_dosing-cdt-dataset_steps=9-target_return=-5-alpha_min=0-seed0"


def test_several_sources_are_one_dataset_which_takes_the_flags_of_each():
    shared = TrainConfig(dataset=["builtin:dosing", "a.csv"], dataset_steps=9)
    (run,) = listed(["episode-steps=5"], shared)
    config = run.config(shared)
    assert (config.dataset_steps, config.episode_steps) == (9, 5)
    assert list(config.dataset) == ["builtin:dosing", "a.csv"]


def test_a_set_with_its_own_task_is_not_crossed_with_the_papers():
    runs = listed([], envs=("hopper", "walker2d"), datasets=("builtin:medium", "builtin:dosing"))
    assert [run["env"] for run in runs] == ["hopper", "walker2d", None]


def test_tasks_from_functions_are_told_apart_by_their_names_and_arguments():
    make = pytest.importorskip("gymnasium").make
    runs = listed([], envs=[functools.partial(make, "Pendulum-v1", g=g) for g in (3, 9)])
    assert [run["env"] for run in runs] == [f"make('Pendulum-v1', g={g})" for g in (3, 9)]
    with pytest.raises(InputError, match="have the name lambda"):
        listed([], envs=[lambda g=g: make("Pendulum-v1", g=g) for g in (3, 9)])


def test_any_text_gets_a_short_folder_of_its_own():
    texts = ["a", "A", "../a", "a b", "a_b", "$(x)", "é" * 300, "é" * 301, "None"]
    names = ("reward-column", "episode-column", "step-column")
    runs = listed([f"{x}={','.join(texts)}" for x in names], TrainConfig(dataset="d.csv"))
    assert len({run.name.lower() for run in runs}) == len(texts) ** 3
    for run in runs:
        assert len(dataclasses.replace(run, folder=run.name).name.encode()) < 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("contxt=5", "no setting 'contxt'. Did you mean context?"),
        ("out=a,b", "one for all its runs"),
        ("context 5", "NAME=A,B"),
        ("context=5, 10", "a value is empty"),
        ("context=", "has no values"),
        ("context=5,x", "whole number from 1 to 1,024, not 'x'"),
        ("context=None,5", "None stands for another value"),
        ("preset=auto,quick", "auto stands for another value"),
        ("dropout=nan", "not nan"),
        ("keep-extremes=maybe", "True or False"),
        ("variant=cdt,nope", "not 'nope'"),
        ("learning-rate=1e-3,0.001", "0.001 more than once"),
        ("learning-rate=1 --vary learning_rate=2", "names learning_rate twice"),
        ("context=5 --context 4", "--vary context or --context, not both"),
        ("seed=0,1 --seeds 2", "--vary seed or --seeds, not both"),
        ("width=6,8 heads=1,3", "with width=8, heads=3: --heads 3 does not divide --width 8"),
        ("target-return=1,2 --variant bc", "none of this sweep's variants"),
        ("reward-column=rewards,nope", "with reward_column=nope: logs.hdf5"),
        ("precision=fp32,tf32", "with precision=tf32: --precision tf32 needs a GPU"),
        (f"width={MANY} context={MANY}", "10,201 combinations, more than the limit of 10,000"),
    ],
)
def test_a_wrong_grid_gets_one_error_and_leaves_no_folder(cli, logs, tmp_path, flags, message):
    status, _, err = cli(f"{LINE} --vary {flags}")
    assert status == 2 and message in err and err.count("\n") == 1, err
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    "arguments",
    [{"vary": ["context=5"]}, {"vary": {"decay": "none"}}, {"seeds": 3}, {"seeds": range(10**12)}],
)
def test_a_wrong_grid_from_python_is_an_input_error(arguments, tmp_path):
    with pytest.raises(InputError):
        sweep(TrainConfig(out=tmp_path / "s"), **arguments)


def test_a_sweep_gains_values_and_axes_and_its_runs_keep_their_folders(tmp_path):
    plan = Manifest()
    assert admitted(plan, tmp_path, "") == ["seed0"]
    assert admitted(plan, tmp_path, "steps=100,2000") == ["steps=100-seed0", "seed0"]
    assert admitted(plan, tmp_path, "", steps=100) == ["steps=100-seed0"]
    # The warm-up was a tenth of each run.
    assert admitted(plan, tmp_path, "warmup-steps=10 steps=100,2000") == [
        "steps=100-seed0",
        "steps=2000-warmup_steps=10-seed0",
    ]
    assert len(plan.runs) == 3


def test_a_shared_setting_must_hold_for_every_earlier_run(tmp_path):
    plan = Manifest()
    admitted(plan, tmp_path, "steps=100,200")
    with pytest.raises(InputError, match="--warmup-steps 20, not 10"):
        admitted(plan, tmp_path, "steps=100,300", warmup_steps=10)
    with pytest.raises(InputError, match="--width 64, not 32"):
        admitted(plan, tmp_path, "steps=100", width=32)


@pytest.mark.parametrize("version", [V1, V2], ids=["1", "2"])
def test_a_stored_sweep_takes_a_new_axis(version, tmp_path):
    folder = shutil.copytree(version / "sweep", tmp_path / "s")
    plan, before = Manifest.load(folder), [x["mean"] for x in cells(folder)]
    (first, *_), names = plan.runs, [run.name for run in plan.runs]
    kept = ("steps", "batch_size", "context", "width", "layers", "eval_episodes")
    shared = first.config(TrainConfig(preset="quick", **{x: first.settings[x] for x in kept}))
    runs = list_runs(Grid(), shared, parse_axes(["dropout=0,0.5", "precision=fp32"]))
    assert [run.name in names for run in plan.admit(folder, runs, shared, ())] == [True, False]
    plan.save(folder)
    after = [(x["settings"]["dropout"], x["mean"]) for x in cells(folder)]
    assert all(before) and set(after) == {(0.5, None), *((0, x) for x in before)}


def test_the_critics_settings_are_axes_of_the_variants_that_have_one():
    runs = listed(["discount=0.9,0.99", "critic-trace=0.5"], variants=("dt", "cdt-v"))
    assert [run.name.removeprefix("builtin_medium-") for run in runs] == [
        "dt-seed0",
        "cdt-v-discount=0.9-critic_trace=0.5-seed0",
        "cdt-v-discount=0.99-critic_trace=0.5-seed0",
    ]


def test_a_stored_sweep_keeps_the_short_critic_that_its_runs_had(tmp_path):
    folder = shutil.copytree(V2 / "sweep", tmp_path / "s")
    path = folder / "sweep.json"
    path.write_text(path.read_text().replace('"variant": "bc"', '"variant": "cdt-v"'))
    plan = Manifest.load(folder)
    kept = (
        "steps",
        "batch_size",
        "width",
        "layers",
        "eval_episodes",
        "learning_rate",
        "eval_every",
    )
    flags = {x: plan.runs[0].settings[x] for x in kept}
    shared = plan.runs[0].config(TrainConfig(preset="quick", **flags))
    runs = plan.admit(folder, list_runs(Grid(seeds=(0, 1)), shared), shared, ())
    assert [run.config(shared).critic_steps for run in runs] == [30, 30]
    with pytest.raises(InputError, match="--critic-steps 30, not 99"):
        plan.admit(folder, runs, dataclasses.replace(shared, critic_steps=99), ())

    runs = list_runs(Grid(), shared, parse_axes(["discount=0.9,0.99"]))
    plan.admit(folder, runs, shared, ())
    plan.save(folder)
    assert {x["settings"]["discount"] for x in cells(folder)} == {0.9, 0.99}


def test_a_flag_that_leaves_the_fingerprint_alone_cannot_change_within_a_sweep(tmp_path):
    folder = shutil.copytree(V2 / "sweep", tmp_path / "s")
    sizes = {"steps": 2, "batch_size": 2, "width": 4, "layers": 1, "eval_episodes": 1}
    flags = {"true_ends": "all", **sizes}
    with pytest.raises(InputError, match="--true-ends None, not all"):
        admitted(Manifest.load(folder), folder, "seed=1", dataset="logs.npz", **flags)
    admitted(Manifest.load(folder), folder, "seed=1", dataset="other.npz", **flags)


def test_a_run_that_was_extended_by_hand_gets_a_line_of_its_own(tmp_path):
    folder = shutil.copytree(V2 / "sweep", tmp_path / "s")
    path = next(folder.glob("*context=3*/config.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"steps": 9, "restarts": [2]}))
    assert [(x["settings"]["steps"], x["settings"]["context"]) for x in cells(folder)] == [
        (2, 2),
        (9, 3),
    ]


def test_a_varied_run_is_the_run_that_train_makes(cli, logs, tmp_path):
    line = f"{LINE} --heads 3 --variant dt"  # 3 does not divide the preset's width
    assert cli(f"{line} --vary width=6 --vary episode-steps=None,5")[0] == 0
    status, out, err = cli(f"{line} --vary width=6,9 episode-steps=5")
    assert status == 0 and "skipping 1 finished" in out, err
    assert cli(f"train{line[5:]} --width 9 --episode-steps 5 --out alone")[0] == 0

    found = json.loads(cli("report s --json")[1])["cells"]
    assert [tuple(x["settings"].values()) for x in found] == [(6, None), (6, 5), (9, 5)]
    assert len({x["heldout_action_error"] for x in found}) == 3
    (run,) = tmp_path.glob("s/*-width=9-episode_steps=5-seed0")
    ours, theirs = (load_file(x / "policy.safetensors") for x in (run, tmp_path / "alone"))
    for name in ours:  # on other threads
        assert ours[name].allclose(theirs[name], atol=1e-4), name


def planned(line):
    """The runs' configs, by way of the command line."""
    arguments = parse(f"{line} --out s".split(), "")
    config, vary = arguments.pop("config"), arguments.pop("vary")
    return [run.config(config) for run in list_runs(Grid(**arguments), config, vary)]


def test_flags_override_a_file_in_whatever_form_either_has_a_setting(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        'dataset = "d.csv"\nseeds = [1, 2]\nvariant = "dt"\nwidth = 8\nsteps = 7\n'
        "[vary]\nlearning-rate = [1e-4, 1e-3]"
    )

    def found(flags):
        configs = planned(f"--config {file} {flags}")
        assert {(x.steps, x.dataset) for x in configs} == {(7, str(tmp_path / "d.csv"))}
        return [(x.seed, x.variant, x.width, x.learning_rate) for x in configs]

    assert found("") == [(seed, "dt", 8, rate) for seed in (1, 2) for rate in (1e-4, 1e-3)]
    flags = "--seed 0 --learning-rate 1 --variants bc --vary width=2,4"
    assert found(flags) == [(0, "bc", 2, 1), (0, "bc", 4, 1)]


def test_an_axis_overrides_what_a_file_has_in_its_place(tmp_path):
    (file := tmp_path / "a.toml").write_text('dataset = "d.csv"\ncost-column = "c"')
    configs = planned(f"--config {file} --vary reward-formula=a,b")
    assert [(x.cost_column, x.reward_formula) for x in configs] == [(None, "a"), (None, "b")]


@pytest.mark.parametrize("text", ['envs = ["this:A-v0"]', '[vary]\nenv = ["this:A-v0"]'])
def test_a_file_names_no_module_as_an_axis(text, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=r"a\.toml: env"):
        planned(f"--config {tmp_path / 'a.toml'}")


def test_a_sweep_around_a_run_derives_anew_and_one_from_its_policy_keeps_its_variant(cli, logs):
    tiny_trainer(logs, variant="dt", steps=10, out="a").fit()
    configs = planned("--config a/config.json --vary steps=100,200 --seeds 3")
    found = [(x.variant, x.seed, x.width, resolved(x)["warmup_steps"]) for x in configs]
    assert found == [("dt", 3, 12, 10), ("dt", 3, 12, 20)]
    assert [x.variant for x in planned("--vary init=a,none")] == ["dt", "cdt"]
    assert "it has --context 4, not 5" in cli(f"{LINE} --init a --vary context=5")[2]
    assert "init has the value a more than once" in cli(f"{LINE} --vary init=a,./a/")[2]


SCRIPT = """
import gymnasium
import numpy as np
from cdt_fast import DT, TrainConfig, report, sweep

class Mine(DT):
    name = "mine"

sizes = {"device": "cpu", "steps": 2, "width": 8, "layers": 1, "eval_episodes": 1}
sizes["reward_formula"] = lambda columns: -columns["rewards"]
config = TrainConfig(lambda: gymnasium.make("Pendulum-v1"), "logs.hdf5", out="s", **sizes)
for _ in range(2):
    sweep(config, {"context": np.array([3])}, variants=[Mine()], seeds=np.arange(1))
print([(x["column"], x["env"], x["settings"], x["measure"]) for x in report("s")["cells"]])
"""


@pytest.mark.slow
def test_a_script_sweeps_its_own_variant_task_and_reward_with_no_main_guard(tmp_path):
    write_hdf5(tmp_path / "logs.hdf5", episodes([5, 5], 3, 1))
    (tmp_path / "study.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "study.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[('MINE', 'lambda()', {'context': 3}, 'return_mean')]\n", done.stderr
