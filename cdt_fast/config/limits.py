"""The bounds of each setting, and the check of a value against its field."""

import math
import numbers
import os
import reprlib
import typing
from collections.abc import Hashable, Iterable, Set
from pathlib import Path
from typing import Any, Literal

from cdt_fast.errors import InputError

LIMITS: dict[str, tuple[float, float]] = {
    "dataset_steps": (1, 100_000_000),
    "seed": (0, 2**32 - 1),
    "target_return": (-1e30, 1e30),
    "action_error_threshold": (0, 1e6),
    "steps": (1, 10_000_000),
    "batch_size": (1, 16_384),
    "context": (1, 1_024),
    "width": (2, 1_024),
    "layers": (1, 64),
    "heads": (1, 1_024),
    "dropout": (0, 0.9),
    "learning_rate": (0, 1e6),
    "warmup_steps": (0, 10_000_000),
    "restarts": (1, 10_000_000),
    "weight_decay": (0, 1e6),
    "gradient_clip": (1e-9, 1e30),
    "alpha_learning_rate": (0, 1e6),
    "alpha_min": (0, 1e6),
    "alpha_max": (1e-6, 1e6),
    "discount": (0, 0.9999),
    "critic_steps": (1, 10_000_000),
    "critic_learning_rate": (0, 1e6),
    "critic_weight_decay": (0, 1e6),
    "critic_trace": (0, 1),
    "critic_optimism": (0, 0.9),
    "critic_step_scale": (0, 100),
    "eval_episodes": (0, 1_000),
    "interim_episodes": (1, 1_000),
    "episodes": (1, 1_000),
    "episode_steps": (1, 2**31 - 1),
    "max_gap": (1e-12, 1e30),
    "holdout": (0, 0.5),
    "heldout_stretch_steps": (1, 2**31 - 1),
    "workers": (1, 1_024),
    "threads": (1, 1_024),
    "gpus_per_run": (0.01, 1),
    "eval_every": (1, math.inf),
    "log_every": (1, 100_000),
    "checkpoint_every": (1, math.inf),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def within_limits(name: str, value: Any, whole: bool = True, called: str | None = None) -> Any:
    """`value` as a Python int or float, if it is one and within `LIMITS[name]`."""
    low, high = LIMITS[name]
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real)
    if isinstance(value, bool) or not (is_number and low <= value <= high):
        low_text, high_text = (f"{x:,.0f}" if whole else f"{x:g}" for x in (low, high))
        span = f"of at least {low_text}" if high == math.inf else f"from {low_text} to {high_text}"
        raise InputError(
            f"{called or flag(name)} must be a {'whole ' if whole else ''}number {span}, "
            f"not {value!r}."
        )
    return int(value) if whole else float(value)


def checked(name: str, annotation: Any, value: Any) -> Any:
    """`value` as its field's type. Python callers, unlike the command line, can pass anything."""
    options = (annotation, *typing.get_args(annotation))
    literals = [x for x in options if typing.get_origin(x) is Literal]
    if name == "dataset" or (value is None and type(None) in options):
        return value  # a dataset's reader judges it
    if name == "variant" and hasattr(value, "networks"):
        return value  # a user's own, which `check_variant` judges
    if (name == "env" and callable(value)) or name == "record":
        return value
    if annotation == tuple[int, ...]:
        is_list = isinstance(value, Iterable) and not isinstance(value, bytes)
        items = value if is_list else () if value is None else [value]
        return tuple(within_limits(name, item) for item in items)
    if name in LIMITS:
        return within_limits(name, value, whole=int in options)
    if annotation == tuple[str, ...]:
        names = [value] if isinstance(value, str) else () if value is None else value
        if isinstance(names, Iterable) and not isinstance(names, Set | bytes):
            return tuple(map(str, names))
        wanted = "a name or a list of names"
    elif literals:
        if isinstance(value, str) and value in typing.get_args(literals[0]):
            return value
        wanted = f"one of {', '.join(typing.get_args(literals[0]))}"
    elif annotation is bool:
        if isinstance(value, Hashable) and value in {True, False, None}:
            return bool(value)
        wanted = "True or False"
    elif isinstance(value, str) or (Path in options and isinstance(value, os.PathLike)):
        return value
    elif name == "device" and type(value).__name__ == "device":  # torch's, which is slow to import
        return str(value)
    elif name == "env":
        wanted = "a name, as text, or a function that makes an environment"
    else:
        wanted = "a path" if Path in options else "a name, as text"
    raise InputError(f"{flag(name)} must be {wanted}, not {reprlib.repr(value)}.")


def check_indexable(
    tokens: int, features: int, width: int, heads: int, context: int, advice: str
) -> None:
    """Kernels index with 32 bits. A token's longest row is its inputs, its MLP's or its scores."""
    if tokens * max(features, 4 * width, 4 * heads * context) >= 2**31:
        raise InputError(f"one layer's activations would exceed 2^31 numbers. {advice}")
