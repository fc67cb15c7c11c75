"""The axes of `--vary`, from text or from Python, with each value checked."""

import collections
import contextlib
import csv
import difflib
import os
import reprlib
import shlex
import typing
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from cdt_fast.config import CHOICES, PRESETS
from cdt_fast.config.limits import checked
from cdt_fast.config.merge import LAYOUT, plain, value_text
from cdt_fast.errors import InputError
from cdt_fast.study.sweep.run_settings import AXES, FIELDS, HYPERPARAMETERS, SETTINGS

MAX_RUNS = 10_000
EXAMPLE = "as in --vary context=5,10,20 learning-rate=1e-4,1e-3"
Axes = dict[str, tuple[Any, ...]]


def parse_axes(words: Iterable[str]) -> Axes:
    """Each word is NAME=A,B. As in a CSV, a value with a comma goes in double quotes."""
    pairs = []
    for word in words:
        spelling, is_pair, values = word.partition("=")
        if not is_pair:
            raise InputError(f"--vary takes NAME=A,B with no spaces, {EXAMPLE}; not {word!r}.")
        name = _field(spelling)
        try:
            texts = next(csv.reader([values], skipinitialspace=True, strict=True))
            pairs.append((name, [_typed(name, text.strip()) for text in texts]))
        except (csv.Error, ValueError) as error:
            raise InputError(f"--vary {spelling}: cannot read {values!r}: {error}.") from error
    return checked_axes(pairs)


def checked_axes(pairs: Iterable[tuple[str, Any]]) -> Axes:
    axes: Axes = {}
    for spelling, given in pairs:
        if (name := _field(spelling)) in axes:
            raise InputError(f"--vary names {name} twice. Give all its values at once, {EXAMPLE}.")
        axes[name] = tuple(_checked(name, value) for value in several(f"--vary {name}", given))
        if not axes[name]:
            raise InputError(f"--vary {name} has no values. Give them {EXAMPLE}.")
        value, count = collections.Counter(axes[name]).most_common(1)[0]
        if count > 1:
            raise InputError(f"--vary {name} has the value {value_text(value)} more than once.")
    return axes


def several(what: str, values: Any) -> tuple[Any, ...]:
    """An axis from Python. Its length is checked first, since a range can have any."""
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise InputError(f"{what} must be a list of values, not {values!r}.")
    check_count(len(values))
    return tuple(values)


def check_count(count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"this grid has {count:,} combinations, more than the limit of {MAX_RUNS:,}."
        )


def _field(spelling: str) -> str:
    name = str(spelling).strip().lstrip("-").replace("-", "_")
    name = {plural: single for single, plural in AXES.items()}.get(name, name)
    names = [x for x in (*AXES, *SETTINGS) if x != "device"]
    if name in names:
        return name
    if name in FIELDS:
        raise InputError(f"--vary {spelling}: a sweep has one for all its runs.")
    near = difflib.get_close_matches(name.lower(), names, n=1)
    advice = f"Did you mean {near[0]}?" if near else "`cdt-fast train --help` lists them."
    raise InputError(f"--vary: there is no setting {spelling!r}. {advice}")


def _kinds(name: str) -> tuple[Any, ...]:
    return FIELDS[name].type, *typing.get_args(FIELDS[name].type)


def _typed(name: str, text: str) -> Any:
    """Text that is not of the field's type stays text, for the config to refuse."""
    kinds = _kinds(name)
    if not text:
        raise ValueError("a value is empty. Put commas only between values, with no spaces")
    # In lower case it is a word of its own to a column's flag, and to --decay.
    own_word = name in LAYOUT or any("none" in typing.get_args(kind) for kind in kinds)
    if text == "None" or (text == "none" and not own_word):
        return None
    if bool in kinds:
        return {"true": True, "false": False}.get(text.lower(), text)
    if typing.get_origin(kinds[0]) is tuple:
        return [_number(item, kinds) for item in shlex.split(text)]
    return _number(text, kinds)


def _number(text: str, kinds: tuple[Any, ...]) -> Any:
    for number in (int, float):
        if number in kinds:
            with contextlib.suppress(ValueError):
                return number(text)
    return text


def _checked(name: str, value: Any) -> Any:
    from_preset = name in (*HYPERPARAMETERS, "seed") and getattr(PRESETS["paper"], name) is not None
    try:
        value = plain(checked(name, FIELDS[name].type, value))
    except InputError as error:
        raise InputError(f"--vary {name}: {error}") from error
    if (value is None and from_preset) or (value == "auto" and name in ("preset", *CHOICES)):
        raise InputError(f"--vary {name}: {value} stands for another value. Name that one.")
    if not isinstance(value, Hashable):
        raise InputError(f"--vary {name}: {reprlib.repr(value)} is not a number or a name.")
    is_path = name not in AXES and Path in _kinds(name)
    return os.path.normpath(value) if is_path and isinstance(value, str) else value
