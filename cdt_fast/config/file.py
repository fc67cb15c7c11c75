"""Settings from a file: TOML, or the config.json that a run left."""

import contextlib
import dataclasses
import difflib
import json
import os
import re
import reprlib
import tomllib
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from cdt_fast.config import record
from cdt_fast.config.limits import LIMITS, flag, within_limits
from cdt_fast.config.merge import listed, merge
from cdt_fast.errors import InputError

MOST_BYTES = 1 << 20
PATHS = ("dataset", "datasets", "init", "out")
TASKS = ("env", "envs")
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def read_config(
    path: str | os.PathLike[str], kinds: Iterable[type], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's settings under those `given`, by the names of these dataclasses' fields.

    Also gives the whole file, if it is a run's record.
    """
    path = Path(path).expanduser()
    path = path / record.NAME if path.is_dir() else path
    fields = {x.name: x.type for kind in kinds for x in dataclasses.fields(kind)}
    with blaming(path):
        content = _parsed(path)
        if path.suffix.lower() != ".json" or "format_version" not in content:
            values = _checked(content, fields, given)
            values |= {x: beside(values[x], path.parent) for x in PATHS if x in values}
            return merge(given, values), {}
    record.check_version(path, content["format_version"])
    content = record.migrated(path, content)
    with blaming(path):
        _checked({x: content[x] for x in record.FACTS if x in content}, record.FACTS, {})
        values = _checked(record.settings(content, path.parent, given), fields, given)
    return merge(given, values), content


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parsed(path: Path) -> dict[str, Any]:
    is_json = path.suffix.lower() == ".json"
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}.") from error
    if len(raw) > MOST_BYTES:
        raise InputError("a file of settings may have 1 MiB at most. Data goes in --dataset.")
    try:
        content = (json.loads if is_json else tomllib.loads)(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not {'JSON' if is_json else 'TOML'} in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise InputError("it must hold one object, of settings by name.")
    return content


def _checked(
    content: Mapping[str, Any], fields: Mapping[str, Any], overridden: Mapping[str, Any]
) -> dict[str, Any]:
    values, seen = {}, set()
    for key, value in content.items():
        name = key.replace("-", "_")
        if name not in fields:
            raise InputError(
                f"there is no setting {reprlib.repr(key)}. {_hint(name, value, fields)}"
            )
        if name in seen:
            raise InputError(f"{key} is set twice.")
        seen.add(name)
        if name not in overridden:
            values[name] = _value(key, name, fields[name], value)
    return values


def _hint(name: str, value: Any, fields: Iterable[str]) -> str:
    if isinstance(value, dict):
        return "Settings go at the top of the file, under no [heading]."
    near = difflib.get_close_matches(name[:100], fields, 1)
    return f"Is it {near[0]}?" if near else "The keys are the flags that --help lists."


def _value(key: str, name: str, annotation: Any, value: Any) -> Any:
    if typing.get_origin(annotation) is tuple and not isinstance(value, list):
        value = [] if value is None else [value]
    if not _fits(value, annotation):
        raise InputError(f"{key} must be {_wanted(annotation)}, not {reprlib.repr(value)}.")
    for item in listed(value):
        if name in LIMITS and item is not None:
            within_limits(name, item, whole=not _fits(0.5, annotation), called=key)
        if name in TASKS and ":" in (item or ""):
            raise InputError(
                f"{key} names a module, and a file never causes an import. If you trust it, "
                f"give it with {flag(name)}."
            )
    return tuple(value) if isinstance(value, list) else value


def _fits(value: Any, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in (tuple, list):
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if isinstance(value, str) and "\0" in value:  # no flag can hold one, and no path
        return False
    return type(value) is (origin or annotation) or (type(value), annotation) == (int, float)


def _wanted(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(filter(None, map(_wanted, parts)))
    if origin is Literal:
        return f"one of {', '.join(parts)}"
    if origin in (tuple, list):
        return f"a list, each item {_wanted(parts[0])}"
    return "a table" if (origin or annotation) is dict else WORDS.get(annotation, "")


def beside(value: Any, folder: Path) -> Any:
    """A relative path starts at the file, so that the file means the same from anywhere."""
    if isinstance(value, tuple):
        return tuple(beside(item, folder) for item in value)
    if value is None or folder == Path() or re.match(record.NOT_RELATIVE, value):
        return value
    return str(folder / value)
