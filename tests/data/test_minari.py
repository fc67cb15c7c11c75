import json
import ssl
import sys

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from cdt_fast.training.task_choice import task_of_policy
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


@pytest.mark.parametrize(("scores", "expert"), [((0, 200), 200), ((None, None), 3234.3)])
def test_a_sets_own_references_come_before_d4rls(scores, expert, tmp_path):
    facts = {"env_spec": spec("Hopper-v4"), "ref_min_score": scores[0], "ref_max_score": scores[1]}
    trainer = tiny_trainer(write_minari(tmp_path / "a", episodes([9], 11, 3), **facts))
    saved = trainer.policy().contents
    for task in (trainer.plan.task, *(task_of_policy("run", saved, x) for x in (None, "hopper"))):
        assert task.normalized_score(expert) == pytest.approx(100)


@pytest.mark.parametrize(
    ("data_format", "pattern", "keep"),
    [
        ("hdf5", "main_data.hdf5", None),
        ("hdf5", "main_data.hdf5", 3000),
        ("hdf5", "metadata.json", None),
        ("hdf5", "metadata.json", 10),
        ("arrow", "1/*.arrow", None),
        ("parquet", "1/metadata.json", None),
    ],
)
def test_a_download_cut_short_is_fetched_again_and_nothing_is_lost(
    data_format, pattern, keep, tmp_path, monkeypatch
):
    def download(name):
        return write_minari(tmp_path / name, episodes([3, 4]), data_format)

    folder = download("a/b-v0")
    assert len(load_dataset("minari:a/b-v0").rewards) == 7  # whole, so with no download
    (file,) = folder.glob(f"data/{pattern}")
    file.write_bytes(file.read_bytes()[:keep]) if keep else file.unlink()
    (folder / "notes.txt").touch()
    with pytest.raises(InputError, match=r"cut off or damaged.*no route"):
        load_dataset("minari:a/b-v0")
    assert (folder / "notes.txt").exists()

    monkeypatch.setattr(minari, "download_dataset", download)
    assert len(load_dataset("minari:a/b-v0").rewards) == 7
    assert len(list(tmp_path.glob("a/.b-v0.damaged-*/notes.txt"))) == 1


def test_a_tls_fault_is_named_through_the_errors_that_wrap_it(monkeypatch):
    def download(name):
        raise OSError("check your connection") from ssl.SSLError(1, "certificate has expired")

    monkeypatch.setattr(minari, "download_dataset", download)
    with pytest.raises(InputError, match="TLS failed: certificate has expired"):
        load_dataset("minari:a/b-v0")
