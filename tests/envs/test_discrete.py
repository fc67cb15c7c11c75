import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

from cdt_fast.envs.simulators import open_simulator
from cdt_fast.envs.tasks import find_task, task_from_flag
from cdt_fast.errors import InputError
from tests.envs.toy import Switchboard


@pytest.mark.parametrize(
    ("name", "choices", "width", "categorical"),
    [
        ("CartPole-v1", 2, 4, ()),
        ("Acrobot-v1", 3, 6, ()),
        ("MountainCar-v0", 3, 2, ()),
        ("FrozenLake-v1", 4, 1, (0,)),
        ("Blackjack-v1", 2, 3, (0, 1, 2)),
    ],
)
def test_gymnasiums_discrete_tasks_take_an_id_an_episode(name, choices, width, categorical):
    task = dataclasses.replace(find_task(name), horizon=9)
    assert (task.action_form, task.categorical) == ("discrete", categorical)
    assert (task.action_low, task.action_high) == ((0,), (choices - 1,))
    with open_simulator(task, 2, 0) as simulator:
        assert simulator.reset(np.arange(2)).shape == (2, width)
        assert simulator.step(np.array([0, choices - 1]), np.arange(2))[0].shape == (2, width)


@pytest.mark.parametrize(
    ("space", "form", "bounds"),
    [
        (spaces.Discrete(3, start=-1), "discrete", [[-1], [1]]),
        (spaces.MultiDiscrete([2, 3], np.int32, start=[1, 5]), "multi_discrete", [[1, 5], [2, 7]]),
        (spaces.MultiDiscrete([4]), "multi_discrete", [[0], [3]]),
        (spaces.MultiBinary(2), "multi_discrete", [[0, 0], [1, 1]]),
    ],
)
def test_each_environment_gets_what_its_space_contains(space, form, bounds):
    task = dataclasses.replace(task_from_flag(lambda: Switchboard(space)), horizon=9)
    assert (task.action_form, [list(task.action_low), list(task.action_high)]) == (form, bounds)
    with open_simulator(task, 2, 0) as simulator:
        simulator.reset(np.arange(2))
        actions = np.reshape(bounds, (2, *space.shape))
        assert simulator.step(actions, np.arange(2))[1].tolist() == [1, 1]


def test_discrete_readings_follow_the_datas_order_of_keys():
    task = task_from_flag(lambda: Switchboard(spaces.Discrete(2)))
    assert task.categorical == (0, 1, 4, 5, 6)
    assert task.fitted("log", 5, 1, (("mode", 1), ("heat", 2), ("dials", 2))).categorical == (
        0,
        3,
        4,
    )


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 5, (2,), int), spaces.MultiBinary([2, 2]), spaces.Dict(a=spaces.Text(2))],
)
def test_other_actions_are_refused_with_those_that_are_supported(space):
    with pytest.raises(InputError, match=r"Discrete.*Box.*MultiDiscrete and MultiBinary"):
        task_from_flag(lambda: Switchboard(space))
