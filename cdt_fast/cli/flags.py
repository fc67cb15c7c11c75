"""Which flags were typed, as against left at their defaults."""

import dataclasses
from collections.abc import Sequence
from typing import Any


def given_flags(options: Any, args: Sequence[str]) -> dict[str, Any]:
    """The values in parsed `options`, and in its groups, of the flags that `args` name."""
    typed = {arg.partition("=")[0][2:].replace("-", "_") for arg in args if arg.startswith("--")}
    given: dict[str, Any] = {}
    for name, value in vars(options).items():
        if dataclasses.is_dataclass(value):
            given |= given_flags(value, args)
        elif not typed.isdisjoint((name, f"no_{name}")):
            given[name] = value
    return given
