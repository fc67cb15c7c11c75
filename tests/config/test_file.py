"""Settings from TOML, and what overrides them."""

import sys
from pathlib import Path

import pytest

from cdt_fast import TrainConfig
from cdt_fast.errors import InputError

pytest.importorskip("tyro")
from cdt_fast.cli.train import parse


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    def run(text, flags="", name="a.toml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
        return parse(["--config", name, *flags.split()], "train")

    monkeypatch.chdir(tmp_path)
    return run


def test_a_file_gives_what_its_flags_would(parsed):
    text = '\ufeffbatch-size = 8\r\nlearning_rate = 1\r\naction-columns = "u"\r\nrestarts = [3, 9]'
    flags = "--batch-size 8 --learning-rate 1 --action-columns u --restarts 3 9"
    assert parsed(text) == parse(flags.split(), "train") == TrainConfig.from_file("a.toml")
    assert TrainConfig.from_file("a.toml", batch_size=2).batch_size == 2


def test_flags_override_a_file_even_with_their_defaults(parsed):
    text = 'seed = 3\npreset = "paper"\nkeep_extremes = true\nend_flags = ["a"]\nenv = "hopper"'
    flags = "--seed=0 --preset auto --no-keep-extremes --end_flags --env None"
    assert parsed(text, flags) == TrainConfig(seed=0) != parsed(text)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('cost-column = "c"', "--reward-formula a+b"),
        ('reward-formula = "a"', "--reward-column r"),
        ('time-column = "t"\nmax-gap = 2', "--step-column i"),
        ('time-column = "t"\ndate-order = "dmy"', "--time-column None"),
        ('dataset = "a.csv"\nreward-column = "r"', "--dataset builtin:dosing"),
        ('dataset = "builtin:dosing"\ndataset-steps = 9', "--dataset a.csv"),
        ("restarts = [3]", "--decay none"),
        ("width = 8", "--init runs/a"),
        ('matmul = "mkl"', "--precision bf16"),
        ('precision = "bf16"', "--matmul mkl"),
        ('kernels = "parts"', "--backend cpu"),
    ],
)
def test_a_flag_also_overrides_what_cannot_stand_beside_it(text, flags, parsed):
    assert parsed(f"{text}\nseed = 1", flags) == parse([*flags.split(), "--seed", "1"], "train")


def test_a_flag_leaves_what_can_stand_beside_it(parsed):
    config = parsed('time-column = "t"\nmax-gap = 2', "--time-column u --step-column none")
    assert (config.time_column, config.max_gap) == ("u", 2)


def test_paths_start_at_the_file_and_flags_where_they_are_typed(parsed):
    config = parsed('dataset = "x.csv"\ninit = "~/a"\nout = "b"', "--out c", "plant/a.toml")
    assert (config.dataset, config.init, str(config.out)) == ("plant/x.csv", "~/a", "c")
    assert parsed('dataset = "d4rl:a"', name="plant/a.toml").dataset == "d4rl:a"


def test_a_file_never_causes_an_import(parsed, tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for key, cause in [("env", "names a module"), ("variant", "must be one of cdt")]:
        with pytest.raises(InputError, match=f"a.toml: {key} {cause}"):
            parsed(f'{key} = "planted:A-v0"')
    assert "planted" not in sys.modules
    assert parsed('env = "planted:A-v0"', "--env planted:A-v0").env == "planted:A-v0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "no setting 'stepz'. Is it steps?"),
        ('config = "b.toml"', "no setting 'config'"),
        ("[model]\nwidth = 8", "under no [heading]"),
        ('steps = "3"', "steps must be a whole number, not '3'"),
        ("seed = true", "seed must be a whole number, not True"),
        ("batch-size = 0", "batch-size must be a whole number from 1 to"),
        ("dropout = 1", "dropout must be a number from 0 to 0.9"),
        ("keep_extremes = 1", "keep_extremes must be true or false"),
        ("end_flags = [1]", "end_flags must be a list, each item text in quotes"),
        ("dataset = {actions = [1]}", "dataset must be text in quotes"),
        ('decay = "linear"', "decay must be one of none, cosine"),
        ("log-every = 1\nlog_every = 2", "log_every is set twice"),
        ("env = hopper", "line 1, column 7"),
        ("seed = 1".encode("utf-16"), "not TOML in UTF-8"),
        pytest.param("#" * 2**21, "1 MiB at most", id="large"),
    ],
)
def test_a_wrong_file_gets_one_error_with_its_name(text, message, parsed):
    with pytest.raises(InputError, match=r"^a\.toml: ") as error:
        parsed(text)
    assert message in str(error.value)


def test_the_five_flags_that_matter_are_on_the_first_screen(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli("train --help")[1]
    first = text.splitlines()[:24]
    assert max(map(len, first)) <= 80
    named = [line.split()[1] for line in first if line.startswith("│ --")]
    assert named[:5] == ["--env", "--dataset", "--variant", "--steps", "--out"]
    for name in vars(TrainConfig()):
        assert f"│ --{name.replace('_', '-')}" in text
