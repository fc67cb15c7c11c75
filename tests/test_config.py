import dataclasses

import numpy as np
import pytest
import torch

from cdt_fast import CdtError, TrainConfig, load_dataset
from cdt_fast.config import flag

NAMES = [field.name for field in dataclasses.fields(TrainConfig) if field.name != "dataset"]


@pytest.mark.parametrize("name", NAMES)
def test_a_value_of_the_wrong_type_is_refused_by_name(name):
    for value in (object(), b"text", {"a"}):
        with pytest.raises(CdtError, match=f"{flag(name)} must be"):
            TrainConfig(**{name: value})


@pytest.mark.parametrize(
    "setting",
    [
        {"missing": None},
        {"preset": None},
        {"steps": True},
        {"steps": "10"},
        {"resume": "false"},
        {"reward_column": ["a"]},
        {"preset": np.array(["paper", "quick"])},
    ],
)
def test_a_value_that_only_resembles_its_type_is_refused(setting):
    with pytest.raises(CdtError, match="must be"):
        TrainConfig(**setting)


def test_numpys_and_torchs_own_values_are_taken():
    config = TrainConfig(
        device=torch.device("cpu"),
        steps=np.int64(3),
        decimal_comma=np.True_,
        action_columns=np.array(["a", "b"]),
    )
    assert config == TrainConfig(
        device="cpu", steps=3, decimal_comma=True, action_columns=("a", "b")
    )


@pytest.mark.parametrize("source", [None, 3, object()])
def test_a_dataset_of_the_wrong_type_is_refused(source):
    with pytest.raises(CdtError, match="not a dictionary of arrays"):
        load_dataset(source)
