import numpy as np
import pytest

from cdt_fast import load_dataset

ROW = np.arange(3_000)


def read(column, **layout):
    log = {"obs": np.sin(ROW), "action": column, "reward": np.cos(ROW), "done": ROW % 100 == 99}
    return load_dataset(log, **layout)


@pytest.mark.parametrize("levels", [(0, 1), (0, 50, 100)])
@pytest.mark.parametrize("strays", [1, 3, 10])
def test_a_few_strays_leave_the_levels_and_are_named(levels, strays):
    column = np.array(levels, float)[ROW // 20 % len(levels)]
    column[77 + 200 * np.arange(strays)] = 0.37 + np.arange(strays) / 50
    data = read(column)
    assert data.action_levels == (levels,)
    assert f"{strays} stray value(s) of action, such as 0.37, " in data.remarks()[-1]
    assert "stray" not in " ".join(read(column, continuous_actions=True).remarks())


@pytest.mark.parametrize(
    "column",
    [
        np.clip(np.random.default_rng(0).normal(0, 30, 3_000), 0, 1),
        np.clip(0.5 + 60 * np.sin(ROW / 30), 0, 1),
        np.clip(0.5 + 100 * np.sin(ROW / 300), 0, 1),
        np.clip(50 + 3_000 * np.sin(ROW / 30), 0, 100).round(),
        np.where(ROW % 500 == 7, ROW / 3_000, 0),
    ],
)
def test_a_valve_that_mostly_sits_at_its_bounds_has_no_levels(column):
    assert read(column).action_levels == ((),)
