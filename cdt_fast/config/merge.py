"""How flags meet what a file or an earlier run says: one merge, and one comparison."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from cdt_fast.config.layout import NONE, RIVALS, Layout
from cdt_fast.config.limits import flag
from cdt_fast.errors import InputError

CHOICES = ("device", "backend", "precision", "matmul", "kernels")  # how a run computes
ARITHMETIC = (*CHOICES, "simd", "threads")  # all that decides the weights' last bits
SIZES = ("context", "width", "layers", "heads")  # of its networks
LAYOUT = tuple(Layout().layout())
# A flag, some of its values, and the settings that cannot stand beside those.
EXCLUSIONS = (
    ("time_column", (None, NONE), ("max_gap", "date_order")),
    ("decay", ("none",), ("restarts",)),
    ("precision", ("tf32", "bf16"), ("matmul",)),
    ("matmul", ("mkl", "onednn", "mm"), ("precision",)),
    ("backend", ("triton", "reference"), ("matmul",)),
    ("backend", ("cpu", "reference"), ("kernels",)),
)


def merge(given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """What is `given`, and of what was `saved` all that can stand beside it."""
    displaced = set(_displaced(given))
    return {name: x for name, x in saved.items() if name not in displaced} | dict(given)


def _displaced(given: Mapping[str, Any]) -> Iterator[str]:
    for names in RIVALS:
        if any(given.get(name) not in (None, NONE) for name in names):
            yield from names
            if "time_column" in names and "time_column" not in given:
                yield from ("max_gap", "date_order")
    for name, values, excluded in EXCLUSIONS:
        if name in given and given[name] in values:
            yield from excluded
    if isinstance(given.get("init"), str | os.PathLike):  # that policy has its own
        yield from SIZES
    if "dataset" in given:
        sources = listed(given["dataset"])
        builtin = [isinstance(x, str) and x.startswith("builtin:") for x in sources]
        if given["dataset"] is None or all(builtin):
            yield from LAYOUT
        if not any(builtin):
            yield "dataset_steps"


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Their values, of the names that both have and do not agree on."""
    return {x: theirs[x] for x in ours if x in theirs and plain(theirs[x]) != plain(ours[x])}


def refuse_differences(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], subject: str, advice: str
) -> None:
    """`advice` may name the {flag}."""
    for name, value in differences(ours, theirs).items():
        raise InputError(
            f"{subject} {flag(name)} {value_text(value)}, not {value_text(ours[name])}. "
            + advice.format(flag=flag(name))
        )


def arithmetic_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """As far as they settle it. Of a device, only the kind counts."""
    settled = {x: values[x] for x in ARITHMETIC if values.get(x) not in (None, "auto")}
    return {name: x.partition(":")[0] if name == "device" else x for name, x in settled.items()}


def plain(value: Any) -> Any:
    """One form for a value, whether it was typed or read from JSON."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(value_text, value)) or "None"
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
