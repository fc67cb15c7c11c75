"""What a release wrote must open in every later one. Never regenerate these files; add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cdt_fast import Policy, TrainConfig, Trainer
from cdt_fast.data.store import open_store
from cdt_fast.data.termination import Cause
from cdt_fast.runs.folder import read_record
from tests.helpers import write_hdf5

V1, V2, V3, V4 = (Path(__file__).parent / f"formats/v{number}" for number in (1, 2, 3, 4))
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_a_version_1_store_opens():
    data = open_store(V1 / "store", "v1")
    facts = data.describe()
    assert {name: facts[name] for name in EXPECTED["store"]} == pytest.approx(EXPECTED["store"])


def test_a_version_2_store_keeps_its_true_ends_and_levels():
    data = open_store(V2 / "store", "v2")
    assert data.episode_starts.tolist() == [0, 4, 8, 12]
    assert data.terminated.tolist() == [False, True, False]
    assert data.action_levels == ((), (0, 1))


def test_a_version_3_store_keeps_its_causes_and_final_observations():
    data = open_store(V3 / "store", "v3")
    assert data.end_causes.tolist() == [Cause.TIMEOUT, Cause.TERMINATED, Cause.CUT]
    np.testing.assert_array_equal(data.final_observations, [[4.5], [6.5], [np.nan]])


def test_a_version_1_policy_acts_as_it_did():
    policy = Policy.load(V1 / "run")
    actions = [policy.act(x) for x in open_store(V1 / "store", "v1").observations[:5]]
    np.testing.assert_allclose(actions, EXPECTED["actions"], atol=1e-5)
    assert policy.estimated_return == pytest.approx(EXPECTED["estimated_return"], rel=1e-5)


def test_a_version_1_policy_knows_readings_within_8_deviations():
    contents = Policy.load(V1 / "run").contents
    mean, std = contents.scaling.observation_mean, contents.scaling.observation_std
    np.testing.assert_allclose(contents.familiar_bounds(), [mean - 8 * std, mean + 8 * std], 1e-5)


def test_a_policy_that_declares_its_networks_acts_as_it_did():
    policy, expected = Policy.load(V2 / "run"), json.loads((V2 / "expected.json").read_text())
    actions = [policy.act(x) for x in open_store(V1 / "store", "v1").observations[:5]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_a_version_2_policy_keeps_its_levels_and_ranges():
    policy = Policy.load(V2 / "levels.safetensors")
    for step in json.loads((V2 / "levels.json").read_text()):
        np.testing.assert_allclose(policy.act(step["observation"]), step["action"], atol=1e-4)
        assert policy.unfamiliar == step["unfamiliar"]


def test_a_version_3_policy_keeps_its_choices_and_words():
    policy = Policy.load(V3 / "choices.safetensors")
    for step in json.loads((V3 / "choices.json").read_text()):
        assert policy.act(step["observation"]).tolist() == pytest.approx(step["action"], abs=1e-3)
        assert policy.unfamiliar == step["unfamiliar"]


@pytest.mark.parametrize(
    "version", [V1, V2, V3, V3 / "valued", V4], ids=["1", "2", "3", "3, critic", "4"]
)
def test_a_checkpoint_resumes_to_where_its_run_would_have_ended(version, tmp_path):
    expected = json.loads((version / "expected.json").read_text())
    data = open_store(V1 / "store", "v1")
    arrays = {name: getattr(data, name) for name in ("observations", "actions", "rewards")}
    ends = np.isin(np.arange(len(data.rewards)), data.episode_starts - 1)
    logs = write_hdf5(tmp_path / "logs.hdf5", arrays | {"terminals": ends})
    run = shutil.copytree(version / "run", tmp_path / "run")
    summary = Trainer(TrainConfig(dataset=logs, out=run, resume=True, **expected["flags"])).fit()
    assert {name: summary[name] for name in expected["end"]} == pytest.approx(
        expected["end"], rel=1e-3
    )


def test_a_version_1_record_gains_its_threads_and_what_its_release_had_fixed():
    old, new = read_record(V3 / "run"), read_record(V4 / "run")
    assert (old["format_version"], old["threads"], old["discount"]) == (2, 1, 0.99)
    assert old["critic_steps"] == 15 * 6  # of its 14 steps, those before its extension
    assert (new["threads"], new["discount"], new["critic_steps"]) == (1, 0.9, 50)


def test_a_version_1_sweep_is_reported_and_its_policy_keeps_its_columns(tmp_path):
    from cdt_fast.study.report.write import write_report

    folder = shutil.copytree(V1 / "sweep", tmp_path / "sweep")
    (run,) = folder.glob("*/")
    (cell,) = write_report(folder)[0]["cells"]
    assert cell["mean"] == json.loads((run / "summary.json").read_text())["return_mean"]
    assert cell["with_mean_reward"] < 0
    assert Policy.load(run).observation_fields == (("obs_cos", 1), ("obs_sin", 1), ("obs_speed", 1))
