"""An observation or an action as callers hold it: an array, or parts that go by their labels."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from cdt_fast.data.spec import Space
from cdt_fast.envs.fields import Fields, flatten, leaves
from cdt_fast.errors import InputError


def vectors(value: Any, space: Space, called: str) -> np.ndarray:
    """Float32, in the order of the space's fields, with each word as its number."""
    fields, words = space.fields, space.words
    if fields and (parts := _labelled_parts(value, fields, called)) is not None:
        parts, start = {name: _unmasked(x) for name, x in parts.items()}, 0
        for name, width in fields if words else ():
            if name in parts:
                parts[name] = _numbered(parts[name], words[start : start + width])
            start += width
        return flatten(parts, fields, called=called)
    return numbers(_numbered(value, words), called, np.float32)


def as_given(actions: np.ndarray, space: Space) -> np.ndarray:
    """[N, A] float32, as the task's `step` takes them, or in the log's words."""
    if space.form != "box":
        return (actions[:, 0] if space.form == "discrete" else actions).astype(np.int64)
    if not space.words:
        return actions
    given = actions.astype(object)
    for i, words in enumerate(space.words):
        if words:
            given[:, i] = [words[int(number)] for number in actions[:, i]]
    return given


def _numbered(value: Any, words: tuple[tuple[str, ...], ...]) -> Any:
    """An unknown word is -1, and a missing one NaN. `words` are those of the last axis' columns."""
    if not any(words):
        return value
    cells = np.array(_unmasked(value), object, order="C")
    if len(words) > 1 and cells.shape[-1:] != (len(words),):
        return np.zeros(cells.shape)  # the caller refuses its shape
    for row in cells.reshape(-1, len(words)):
        for i, known in enumerate(words):
            if known and row[i] is not None and row[i] == row[i]:
                row[i] = _place(unicodedata.normalize("NFC", str(row[i]).strip()), known)
    return cells


def _place(word: str, known: tuple[str, ...]) -> int:
    """As in a log, 2 and 2.0 are one word."""
    return next((known.index(x) for x in (word, word.removesuffix(".0")) if x in known), -1)


def check_finite(array: np.ndarray, called: str) -> None:
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{called}{place} is {array[tuple(place)]}, not a finite number.")


def numbers(value: Any, called: str, dtype: type) -> np.ndarray:
    try:
        return np.asarray(_unmasked(value), dtype, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{called} must be an array of numbers: {error}") from error


def _unmasked(value: Any) -> Any:
    """NumPy's conversions drop a mask, and would use the reading under it."""
    is_masked = isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biuf"
    return value.astype(np.float64).filled(np.nan) if is_masked else value


def _labelled_parts(value: Any, fields: Fields, called: str) -> dict[str, Any] | None:
    """None if it has no labels. Goes by what an object offers, so no table library is imported."""
    if isinstance(value, Mapping):
        return dict(leaves(value))
    if isinstance(value, np.ndarray | np.void):
        labels = value.dtype.names or ()
    elif isinstance(value, tuple):  # Python bends a named tuple's names, so they may all differ
        parts: dict[str, Any] = getattr(value, "_asdict", dict)()
        return parts if parts.keys() & dict(fields).keys() else None
    elif hasattr(value, "keys"):
        labels = value.keys()
    else:
        labels = getattr(value, "column_names", getattr(value, "columns", ()))
    parts = {str(label): value[label] for label in labels}
    if len(parts) < len(labels):
        raise InputError(f"{called} has a label twice: {', '.join(map(str, labels))}.")
    merely_counted = list(labels) == list(range(len(labels)))
    return None if merely_counted and not parts.keys() & dict(fields).keys() else parts
