"""The settings that tell runs apart. They are the config's fields, so a new one needs no line."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cdt_fast.config import CHOICES, Settings, TrainConfig
from cdt_fast.config.merge import LAYOUT, arithmetic_in, plain, value_text
from cdt_fast.method.declaration import Variant
from cdt_fast.method.variants import settings_for

# Every run has a place on these axes, and each has a flag of its own for several values.
AXES = {
    "env": "envs",
    "dataset": "datasets",
    "variant": "variants",
    "action_error_threshold": "thresholds",
    "seed": "seeds",
}
FIELDS = {field.name: field for field in dataclasses.fields(TrainConfig)}
SETTINGS = tuple(name for name in FIELDS if name not in (*AXES, "out", "resume"))
HYPERPARAMETERS = tuple(name for name in vars(Settings()) if name not in AXES)
OF_THE_DATA = (*LAYOUT, "dataset_steps")
WITHOUT_EFFECT = ("log_every", "checkpoint_every")
# A preset counts by its values, a layout by the data it gives, and `arithmetic.py` has the choices.
COMPARED = tuple(x for x in SETTINGS if x not in ("preset", *LAYOUT, *CHOICES, *WITHOUT_EFFECT))
AND = " + "  # between the sources of one dataset

Values = tuple[tuple[str, Any], ...]  # by name, in the order of the fields


def in_order(values: Mapping[str, Any]) -> Values:
    return tuple((name, plain(values[name])) for name in FIELDS if name in values)


def sources_text(dataset: str | Sequence[str]) -> str:
    return dataset if isinstance(dataset, str) else AND.join(dataset)


def values_text(values: Mapping[str, Any] | Values) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in dict(values).items())


def applies(name: str, variant: Variant | None, dataset: str) -> bool:
    """Whether a setting can change such a run. `variant` is None if its code is not at hand."""
    if name in OF_THE_DATA:
        return any(x.startswith("builtin:") != (name in LAYOUT) for x in dataset.split(AND))
    return variant is None or variant.takes(name)


def resolved(config: TrainConfig) -> dict[str, Any]:
    """With what its preset gives. What comes from the data or the machine stays open."""
    values = vars(config) | vars(settings_for(config, config.preset))
    return {name: plain(values[name]) for name in SETTINGS}


def settings_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's config.json."""
    values = vars(TrainConfig()) | dict(record) | dict(record.get("layout", {}))
    values |= dict.fromkeys(CHOICES, "auto") | arithmetic_in(record)
    return {name: plain(values[name]) for name in SETTINGS}
