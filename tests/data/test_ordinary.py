"""Files as other tools and people really keep them."""

import bz2
import gzip

import h5py
import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.formats import split, write_parquet
from tests.data.logs import (
    ACTIONS,
    EPISODE,
    LAST,
    NEVER,
    OBS,
    REWARDS,
    ROW,
    STEP,
    TABLE,
    VALUES,
    assert_is_the_log,
    lengths,
    save,
)
from tests.helpers import episodes, write_hdf5

pa = pytest.importorskip("pyarrow")
ROBOT = {"observation.state": OBS, "action": ACTIONS, "next.reward": REWARDS}


def test_a_lerobot_folder_is_read_from_its_root(tmp_path):
    more = {"episode_index": EPISODE, "frame_index": STEP, "timestamp": STEP / 30, "index": ROW}
    more |= {"next.done": STEP >= 10, "next.success": NEVER}
    for number, rows in enumerate(np.split(ROW, [20])):
        save(tmp_path / f"arm/data/chunk-00{number}/file-000.parquet", rows, ROBOT, **more)
    save(tmp_path / "arm/meta/tasks.parquet", base={"task_index": [0]})
    assert_is_the_log(tmp_path / "arm")


def test_rllibs_names_are_known(tmp_path):
    flags = {"terminateds": ROW == 11, "truncateds": ROW == 23, "eps_id": ROW // 24}
    more = {"new_obs": OBS, "action_logp": REWARDS, "action_prob": REWARDS, "agent_index": 0 * ROW}
    data = assert_is_the_log(save(tmp_path / "a.parquet", base=VALUES, **flags, **more))
    assert np.array_equal(data.actions, ACTIONS)


@pytest.mark.parametrize("closing", [0, 1])
def test_a_row_may_hold_a_whole_episode(closing, tmp_path):
    rows = [
        {name: x.tolist() for name, x in episode.items()} | {"episode_id": number}
        for number, episode in enumerate(split(VALUES | {"terminals": LAST}))
    ]
    for row in rows:
        row["observations"] += [[7.0, 7.0]] * closing
    write_parquet(tmp_path / "a.parquet", pa.Table.from_pylist(rows))
    assert_is_the_log(tmp_path / "a.parquet")
    assert_is_the_log(pytest.importorskip("pandas").DataFrame(rows))


def test_a_dictionary_may_list_each_quantity_by_episode():
    listed = split(episodes([3, 5]))
    assert lengths({name: [x[name] for x in listed] for name in VALUES}) == [3, 5]


def test_rewards_for_two_aims_are_not_taken_for_episodes(tmp_path):
    with pytest.raises(InputError, match="rewards has 2 numbers a step"):
        load_dataset(save(tmp_path / "a.parquet", base=VALUES, rewards=OBS, done=LAST))


def test_arrows_tensors_and_categories_are_read(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray
    table = {"obs": tensors(OBS), "action": tensors(ACTIONS[:, None].copy()), "reward": REWARDS}
    table["episode"] = pa.array(EPISODE.astype(str)).dictionary_encode()
    write_parquet(tmp_path / "a.parquet", table)
    assert_is_the_log(tmp_path / "a.parquet")
    write_parquet(tmp_path / "a.parquet", table | {"obs": tensors(np.ones((36, 4, 4)))})
    with pytest.raises(InputError, match="images are not supported"):
        load_dataset(tmp_path / "a.parquet")


def test_an_axis_for_one_environment_changes_nothing():
    assert_is_the_log({name: x[:, None] for name, x in (VALUES | {"dones": LAST}).items()})
    with pytest.raises(InputError, match="one after another"):
        load_dataset({name: x.reshape(12, 3, -1) for name, x in VALUES.items()})


@pytest.mark.parametrize("stem", ["data/demo_", "episode_"])
def test_a_group_for_each_episode_may_have_any_number(stem, tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for number, episode in zip(
            (9, 10, "10_again"), split(VALUES | {"terminals": LAST}), strict=True
        ):
            file.create_group(f"{stem}{number}").update(episode)
    assert_is_the_log(tmp_path / "a.hdf5")


def test_a_frame_may_have_its_episodes_in_its_index_and_vectors_in_its_cells():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({name: list(x) for name, x in VALUES.items()})
    assert_is_the_log(frame.assign(episode=EPISODE, step=STEP).set_index(["episode", "step"])[::-1])
    with pytest.raises(InputError, match="reward is there twice"):
        load_dataset(pandas.DataFrame(TABLE)[[*TABLE, "reward"]])


@pytest.mark.parametrize(("name", "packer"), [("LOG.CSV.GZ", gzip), ("log.tsv.bz2", bz2)])
def test_a_packed_table_is_read_in_any_letter_case(name, packer, tmp_path):
    (tmp_path / name).write_bytes(packer.compress(save(tmp_path / "a", done=LAST).read_bytes()))
    assert_is_the_log(tmp_path / name)


@pytest.fixture
def days(tmp_path):
    for number, name in enumerate(["a.csv", "b.txt", "later/c.parquet"]):
        save(tmp_path / "days" / name, number == EPISODE)
    return tmp_path / "days"


def test_all_of_a_folder_is_read_once_and_the_rest_is_listed(days):
    (days / "notes.txt").write_text("Line 3 stopped at 4, 5 and 6 o'clock.\n")
    (days / "z-latest.csv").symlink_to("a.csv")
    (days / "later/up").symlink_to(days)
    assert assert_is_the_log(days).describe()["unused_files"] == ["notes.txt"]


@pytest.mark.parametrize("name", ["d.xlsx", "a.csv.1", "later/d.log", "d.h5"])
def test_a_file_that_may_hold_steps_is_not_passed_over(name, days):
    save(days / name)
    with pytest.raises(InputError, match=f"{name}: it may hold steps"):
        load_dataset(days)


def test_a_table_that_cannot_be_read_is_not_taken_for_a_note(days):
    (days / "b.txt").write_text((days / "b.txt").read_text().replace(",", " "))
    with pytest.raises(InputError, match=r"b\.txt, line 1"):
        load_dataset(days)


def test_a_backup_does_not_double_the_data(days):
    (days / "later/a.csv").write_bytes((days / "a.csv").read_bytes())
    with pytest.raises(InputError, match="are copies"):
        load_dataset(days)


def test_a_store_that_cannot_fit_is_refused_before_it_is_begun(tmp_path):
    path = write_hdf5(tmp_path / "hollow.h5", {})
    with h5py.File(path, "r+") as file:
        for name, width in {"obs": 4_096, "actions": 256, "rewards": 1, "terminals": 1}.items():
            file.create_dataset(name, (2**31 - 1, width), "f", chunks=(8, width))
        file["obs"][0] = np.nan  # so that a missing check fails at once, and fills no disk
    with pytest.raises(InputError, match=r"needs 37,4\d\d\.\d GB of disk space"):
        load_dataset(path)
