"""The settings that tell runs apart. They are the config's fields, so a new one needs no line."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from cdt_fast.config import CHOICES, Layout, Settings, TrainConfig
from cdt_fast.method.declaration import Variant
from cdt_fast.method.variants import settings_for

# The fields that have a flag for several values, and that flag.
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
LAYOUT = tuple(Layout().layout())
OF_THE_DATA = (*LAYOUT, "dataset_steps")
WITHOUT_EFFECT = ("log_every", "checkpoint_every")
# A preset counts by its values, a layout by the data it gives, and `arithmetic.py` has the choices.
COMPARED = tuple(x for x in SETTINGS if x not in ("preset", *LAYOUT, *CHOICES, *WITHOUT_EFFECT))
AND = " + "  # between the sources of one dataset

Values = tuple[tuple[str, Any], ...]  # by name, in the order of the fields


def plain(value: Any) -> Any:
    """One form for a value, whether it was typed or read from JSON."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def in_order(values: Mapping[str, Any]) -> Values:
    return tuple((name, plain(values[name])) for name in FIELDS if name in values)


def value_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(value_text, value)) or "None"
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def sources_text(dataset: str | Sequence[str]) -> str:
    return dataset if isinstance(dataset, str) else AND.join(dataset)


def values_text(values: Mapping[str, Any] | Values) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in dict(values).items())


def applies(name: str, variant: Variant | None, dataset: str) -> bool:
    """Whether a setting can change such a run. `variant` is None if its code is not at hand."""
    if name in OF_THE_DATA:
        return any(x.startswith("builtin:") != (name in LAYOUT) for x in dataset.split(AND))
    return variant is None or variant.takes(name)


def own_settings(values: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Without what an earlier run derived, such as its warm-up: each of these derives its own."""
    derived = record.get("derived", {})
    return {name: x for name, x in values.items() if name in FIELDS and derived.get(name, ...) != x}


def resolved(config: TrainConfig) -> dict[str, Any]:
    """With what its preset gives. What comes from the data or the machine stays open."""
    values = vars(config) | vars(settings_for(config, config.preset))
    return {name: plain(values[name]) for name in SETTINGS}


def recorded(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's config.json. A setting that its release did not have was at its default."""
    defaults = resolved(TrainConfig(preset=config.get("preset", "paper"), holdout=0))
    values = defaults | {"precision": "fp32"} | dict(config) | dict(config.get("layout", {}))
    values["device"] = values["device"].partition(":")[0]
    values |= {name: "auto" for name in CHOICES if values[name] is None}
    return {name: plain(values[name]) for name in SETTINGS}
