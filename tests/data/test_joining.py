import json

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.logs import EPISODE, LAST, OBS, ROW, TABLE, assert_is_the_log, lengths, save
from tests.helpers import episodes


@pytest.fixture
def months(tmp_path):
    """The second has its columns in another order, and one of them with a unit."""
    turned = {"OBS_Y (m)": TABLE["obs_y"]} | {x: TABLE[x] for x in ("reward", "action_a", "obs_x")}
    flags = {"terminated": ROW == 23, "truncated": LAST}
    may = save(tmp_path / "may.csv", ROW < 12, **flags)
    return may, save(tmp_path / "june.parquet", ROW >= 12, turned, **flags)


def test_columns_are_matched_by_name(months, tmp_path):
    whole = load_dataset(save(tmp_path / "all.csv", done=LAST))
    for sources in (months, [load_dataset(months[0]), str(months[1])]):
        data = assert_is_the_log(sources)
        assert (data.fingerprint, data.fields("observation")) == (
            whole.fingerprint,
            whole.fields("observation"),
        )
        assert data.terminated.tolist() == [False, True, False]
        assert data.origin["dataset"] == list(map(str, months))
    assert load_dataset(months[:1]).origin["dataset"] == str(months[0])


def test_no_episode_runs_from_one_source_into_the_next(tmp_path):
    halves = [save(tmp_path / f"{i}.csv", i == ROW // 18, episode=EPISODE) for i in (0, 1)]
    assert lengths(halves) == [12, 6, 6, 12]
    save(halves[1], ROW >= 30, episode=EPISODE)
    assert lengths(halves) == [12, 6, 6]


def test_sources_that_do_not_belong_together_are_refused(months, tmp_path):
    feet = save(tmp_path / "feet.csv", obs_y=None, done=LAST, **{"obs_y (ft)": OBS[:, 1]})
    for other, message in [
        (feet, r"observations of .*feet\.csv \(2: obs_x, obs_y \(ft\)\) are not those of .*june"),
        (load_dataset(episodes([9], 2, 1)), "observations of arrays in memory"),
        (months[1], "hold the same steps"),
        ("builtin:nothing", "there is no dataset builtin:nothing"),
    ]:
        with pytest.raises(InputError, match=message):
            load_dataset([months[1], other])


def test_flags_go_to_the_sources_that_take_them(tmp_path):
    built_in = load_dataset("builtin:dosing", steps=100)
    arrays = {"seen": built_in.observations[:7], "action": built_in.actions[:7], "r": ROW[:7]}
    np.savez(path := tmp_path / "mine.npz", obs=arrays.pop("seen"), **arrays)
    data = load_dataset(["builtin:dosing", path], steps=100, episode_steps=5)
    assert data.episode_starts[-3:].tolist() == [100, 105, 107]
    assert data.manifest["task"] == built_in.manifest["task"]


def test_the_commands_take_several_and_a_run_repeats_from_its_record(months, cli, tmp_path):
    assert (
        "24 steps of june.parquet; the reward is reward" in cli("describe may.csv june.parquet")[1]
    )
    small = "--steps 2 --batch-size 2 --context 2 --width 8 --layers 1"
    assert cli(f"train --dataset may.csv june.parquet --reward-formula -obs_x {small}")[0] == 0
    assert cli("train --config runs/may-cdt-seed0 --out runs/again --seed 1")[0] == 0
    configs = [json.loads(x.read_text()) for x in tmp_path.glob("runs/*/config.json")]
    assert [x["dataset"] for x in configs] == [["may.csv", "june.parquet"]] * 2
    assert configs[0]["fingerprint"] == configs[1]["fingerprint"]
