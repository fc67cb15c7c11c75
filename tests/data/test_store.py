import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.data.cache import cache_folder
from cdt_fast.data.store import ARRAYS, open_store
from cdt_fast.errors import InputError

RELEASED = Path(__file__).parents[1] / "formats/v1/store"


def zero_the_end(name):
    def damage(store):
        content = (store / f"{name}.npy").read_bytes()
        (store / f"{name}.npy").write_bytes(content[:-8] + bytes(8))

    return damage


def edit_manifest(change):
    def damage(store):
        manifest = json.loads((store / "manifest.json").read_text())
        change(manifest)
        (store / "manifest.json").write_text(json.dumps(manifest))

    return damage


DAMAGE = {
    **{f"zeros in {name}": zero_the_end(name) for name in ARRAYS},
    "cut off": lambda store: os.truncate(store / "actions.npy", 140),
    "a lost file": lambda store: (store / "rewards.npy").unlink(),
    "wild bounds": lambda store: np.save(store / "episode_starts.npy", np.array([0, 9999])),
    "no statistics": edit_manifest(lambda manifest: manifest.pop("statistics")),
    "short statistics": edit_manifest(lambda x: x["statistics"]["actions"]["std"].pop()),
    "no manifest": lambda store: (store / "manifest.json").write_text("[]"),
}
ALTERED = edit_manifest(lambda x: x["statistics"]["rewards"].update(mean=[7.0]))


def the_store():
    (store,) = cache_folder().glob("stores/*/")
    return store


@pytest.mark.parametrize("damage", [*DAMAGE.values(), ALTERED], ids=[*DAMAGE, "altered"])
def test_a_damaged_store_is_refused_and_a_cached_one_is_made_again(damage, logs):
    load_dataset(logs)
    whole = {path.name: path.read_bytes() for path in the_store().iterdir()}
    damage(the_store())
    with pytest.raises(InputError, match="the store is damaged"):
        open_store(the_store(), "logs")
    load_dataset(logs)
    assert {path.name: path.read_bytes() for path in the_store().iterdir()} == whole


@pytest.mark.parametrize("name", [name for name in DAMAGE if "end_causes" not in name])
def test_damage_is_found_in_a_store_that_has_no_checksum(name, tmp_path):
    store = shutil.copytree(RELEASED, tmp_path / "store")
    DAMAGE[name](store)
    with pytest.raises(InputError, match="the store is damaged"):
        open_store(store, "released")


def test_a_sound_store_is_not_made_again(logs):
    load_dataset(logs)
    (the_store() / "mark").touch()
    load_dataset(logs)
    assert (the_store() / "mark").exists()


def test_a_later_releases_store_is_left_alone(logs):
    load_dataset(logs)
    edit_manifest(lambda manifest: manifest.update(version=4))(the_store())
    with pytest.raises(InputError, match="Upgrade"):
        load_dataset(logs)


def test_a_size_is_refused_for_data_that_is_not_built_in(logs):
    with pytest.raises(InputError, match=r"--dataset-steps .*logs\.hdf5 is always read whole"):
        load_dataset(logs, steps=10)
