"""A small log, of three episodes unless a test says otherwise, to save in many ways."""

import numpy as np

from cdt_fast import load_dataset
from tests.data.formats import csv_text, write_parquet
from tests.helpers import episodes

THREE = [12, 12, 12]
ROW = np.arange(36)
EPISODE, STEP = ROW // 12, ROW % 12
LAST, NEVER = STEP == 11, ROW < 0
VALUES = {name: x for name, x in episodes(THREE, 2, 2).items() if name != "terminals"}
OBS, ACTIONS, REWARDS = VALUES.values()
TABLE = {"obs_x": OBS[:, 0], "obs_y": OBS[:, 1], "action_a": ACTIONS[:, 0], "reward": REWARDS}


def save(path, rows=slice(None), base=TABLE, **more):
    """As CSV or Parquet, by the name. A column of None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = {name: np.asarray(x)[rows] for name, x in (base | more).items() if x is not None}
    if path.suffix == ".parquet":
        write_parquet(path, {name: x.tolist() for name, x in table.items()})
    else:
        path.write_text(csv_text(table).replace("None", ""))
    return path


def lengths(source, **layout):
    return np.diff(load_dataset(source, **layout).episode_starts).tolist()


def assert_is_the_log(source, **layout):
    data = load_dataset(source, **layout)
    assert np.diff(data.episode_starts).tolist() == THREE
    assert np.array_equal(data.observations, OBS)
    assert np.array_equal(data.rewards, REWARDS)
    return data
