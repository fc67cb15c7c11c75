"""An observation as callers hold it: an array, or parts that go by their labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cdt_fast.envs.fields import Fields, flatten, leaves
from cdt_fast.errors import InputError


def observation_array(observation: Any, fields: Fields) -> np.ndarray:
    """Float32, in the order of `fields`."""
    if fields and (parts := _labelled_parts(observation, fields)) is not None:
        observation = flatten({name: _unmasked(x) for name, x in parts.items()}, fields)
    return numbers(observation, "the observation", np.float32)


def numbers(value: Any, called: str, dtype: type) -> np.ndarray:
    try:
        return np.asarray(_unmasked(value), dtype, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{called} must be an array of numbers: {error}") from error


def _unmasked(value: Any) -> Any:
    """NumPy's conversions drop a mask, and would use the reading under it."""
    is_masked = isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biuf"
    return value.astype(np.float64).filled(np.nan) if is_masked else value


def _labelled_parts(observation: Any, fields: Fields) -> dict[str, Any] | None:
    """None if it has no labels. Goes by what an object offers, so no table library is imported."""
    if isinstance(observation, Mapping):
        return dict(leaves(observation))
    if isinstance(observation, np.ndarray | np.void):
        labels = observation.dtype.names or ()
    elif isinstance(
        observation, tuple
    ):  # Python bends a named tuple's names, so they may all differ
        parts: dict[str, Any] = getattr(observation, "_asdict", dict)()
        return parts if parts.keys() & dict(fields).keys() else None
    elif hasattr(observation, "keys"):
        labels = observation.keys()
    else:
        labels = getattr(observation, "column_names", getattr(observation, "columns", ()))
    parts = {str(label): observation[label] for label in labels}
    if len(parts) < len(labels):
        raise InputError(f"the observation has a label twice: {', '.join(map(str, labels))}.")
    merely_counted = list(labels) == list(range(len(labels)))
    return None if merely_counted and not parts.keys() & dict(fields).keys() else parts
