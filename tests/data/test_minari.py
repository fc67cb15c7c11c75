import json
import sys

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.formats import write_minari
from tests.helpers import episodes, tiny_trainer

minari = pytest.importorskip("minari")


def spec(env_id, **changes):
    return json.dumps({"id": env_id, "entry_point": "this:x", "max_episode_steps": 30} | changes)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    def offline(name):
        raise ConnectionError("no route")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(minari, "download_dataset", offline)


def test_the_dataset_decides_the_version_the_time_limit_and_the_references(tmp_path):
    references = {"ref_min_score": 0, "ref_max_score": 200}
    write_minari(
        tmp_path / "a/b-v0", episodes([9], 11, 3), env_spec=spec("Hopper-v5"), **references
    )
    for env in (None, "hopper"):
        task = tiny_trainer("minari:a/b-v0", env=env).plan.task
        assert (task.env_id, task.horizon, task.normalized_score(50)) == ("Hopper-v5", 30, 25)
    with pytest.raises(InputError, match="recorded in Hopper-v5, not Hopper-v4"):
        tiny_trainer("minari:a/b-v0", env="Hopper-v4")


@pytest.mark.parametrize(
    ("env_spec", "cause"),
    [
        (spec("this:Door-v1"), "not installed"),
        (spec("Pendulum-v1", kwargs={"g": 2.0}), "changed by g=2.0"),
        (spec("Pendulum-v1", additional_wrappers=[{"name": "Scale"}]), "changed by Scale"),
    ],
)
def test_a_task_that_cannot_be_had_as_recorded_gives_no_rollouts(env_spec, cause, tmp_path):
    plan = tiny_trainer(
        write_minari(tmp_path / "a", episodes([9, 9], 3, 1), env_spec=env_spec)
    ).plan
    assert plan.task is None and plan.data.held_out
    assert any(cause in note and "no rollouts" in note for note in plan.notes())
    assert "this" not in sys.modules


def test_an_entry_point_is_not_imported_to_learn_the_spaces(tmp_path):
    file = write_minari(tmp_path / "a", episodes([3]), env_spec=spec("A-v0")) / "data/metadata.json"
    file.write_text(file.read_text().replace('"action_space"', '"other"'))
    with pytest.raises(InputError, match="no observation_space or action_space"):
        load_dataset(tmp_path / "a")
    assert "this" not in sys.modules


def test_a_dictionary_space_is_flattened_by_sorted_key(tmp_path):
    arrays = episodes([3, 4])
    data = load_dataset(
        write_minari(tmp_path / "a", arrays, keys={"z": slice(2, 5), "y": slice(2)})
    )
    assert data.fields("observation") == (("y", 2), ("z", 3))
    assert np.array_equal(data.observations, arrays["observations"])


def test_an_absent_dataset_is_downloaded_or_the_error_says_where_it_goes(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=rf"not in {tmp_path}/a/b-v0.*no route"):
        load_dataset("minari:a/b-v0")
    monkeypatch.setattr(
        minari, "download_dataset", lambda x: write_minari(tmp_path / x, episodes([6]))
    )
    assert len(load_dataset("minari:a/b-v0").rewards) == 6
    with pytest.raises(InputError, match="an id looks like"):
        load_dataset("minari:../b-v0")
