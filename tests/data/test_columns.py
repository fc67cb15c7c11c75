import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.logs import ACTIONS, LAST, OBS, REWARDS, ROW, VALUES, assert_is_the_log, save

OTHER = np.cos(ROW)


@pytest.fixture
def log(tmp_path):
    return lambda *names, **more: save(
        tmp_path / "log.csv", done=LAST, **dict.fromkeys(names, OTHER) | more
    )


def names(data, role):
    return [name for name, _ in data.fields(role)]


@pytest.mark.parametrize("typed", ["-cost", "cost^", "1/cost", "+cost", "cost%", "!cost", "c"])
def test_a_typed_name_is_never_changed_into_another(typed, log):
    with pytest.raises(InputError, match="no column named"):
        load_dataset(log("cost", "C"), reward_column=typed)


def test_a_sign_is_part_of_a_columns_name(log):
    data = load_dataset(log("cost", **{"-cost": -OTHER}), reward_column="-cost")
    assert np.allclose(data.rewards, -OTHER)
    with pytest.raises(InputError, match="no column named rewards"):
        load_dataset(log("-reward", reward=None))


@pytest.mark.parametrize("name", ["obs_distance_to_next_stop", "obs_next_stop", "obs_new_orders"])
def test_a_sensor_is_kept_whatever_words_its_name_has(name, log):
    assert names(load_dataset(log(name)), "observation") == ["obs_x", "obs_y", name]


@pytest.mark.parametrize(
    "extra",
    [
        ["action_logprob"],
        ["action_log_prob", "action_dist_inputs"],
        ["obs_x_tp1", "obs_y_tp1"],
        ["obs_next_x", "obs_next_y"],
        ["obs_x(t+1)", "obs_y'"],
    ],
)
def test_what_is_plainly_no_input_is_left_out_and_listed(extra, log):
    data = assert_is_the_log(log(*extra))
    assert names(data, "action") == ["action_a"]
    assert f"not used: {', '.join(extra)}" in data.remarks()


@pytest.mark.parametrize("name", ["obs_temp_tp1", "obs_x_next", "action_mean", "action_a_prev"])
def test_a_doubtful_column_is_neither_taken_nor_dropped(name, log):
    with pytest.raises(InputError, match=f"not clear which of .*{name}.*-columns"):
        load_dataset(log(name))


def test_two_rewards_are_not_chosen_between():
    with pytest.raises(InputError, match=r"rewards, reward .*--reward-column"):
        load_dataset(VALUES | {"reward": -REWARDS, "done": LAST})


def test_describe_and_train_say_what_the_reward_is(log, cli):
    path = log(reward=None, r=REWARDS)
    assert "The reward is r." in cli(f"describe {path}")[1]
    flags = "--steps 1 --width 8 --context 2 --batch-size 2 --device cpu"
    assert "the reward is r\n" in cli(f"train --dataset {path} {flags}")[1]


def test_a_wildcard_may_stand_in_brackets(log):
    data = load_dataset(log("q[1]", "q[0]"), observation_columns="q[*]")
    assert names(data, "observation") == ["q[0]", "q[1]"]


def test_a_folders_files_may_order_their_columns_differently(tmp_path):
    save(tmp_path / "log/1.csv", ROW < 12, done=LAST)
    swapped = {"obs_y": OBS[:, 1], "obs_x": OBS[:, 0], "action_a": ACTIONS[:, 0], "reward": REWARDS}
    save(tmp_path / "log/2.csv", ROW >= 12, swapped, done=LAST)
    assert_is_the_log(tmp_path / "log")


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame", "arrays"])
@pytest.mark.parametrize("switch", [ROW % 2, ROW % 2 > 0, np.where(ROW % 2, "On", "off")])
def test_a_switch_beside_a_continuous_action_is_read_in_every_format(kind, switch, tmp_path):
    columns = {"obs": OBS[:, 0], "reward": REWARDS, "done": LAST}
    source = columns | {"action": {"a": ACTIONS[:, 0], "pump": switch}}
    columns |= {"action_a": ACTIONS[:, 0], "action_pump": switch}
    if kind == "frame":
        source = pytest.importorskip("pandas").DataFrame(columns)
    elif kind != "arrays":
        source = save(tmp_path / f"log.{kind}", base=columns)
    assert np.array_equal(load_dataset(source).actions, np.c_[ACTIONS[:, 0], ROW % 2])
