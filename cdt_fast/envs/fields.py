"""Observations made of named parts: a table's columns, or a dictionary's keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cdt_fast.errors import InputError

Fields = tuple[tuple[str, int], ...]  # each part's name and width, in the order of the flat vector


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys joined by "/", and sorted, so that no format's own order matters."""
    branches = enumerate(tree) if isinstance(tree, tuple) else sorted(tree.items(), key=_by_key)
    for key, value in branches:
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _by_key(item: tuple[Any, Any]) -> str:
    return str(item[0])


def flatten(
    observation: Any,
    fields: Fields,
    batch: tuple[int, ...] | None = None,
    called: str = "the observation",
) -> np.ndarray:
    """[O] or [N, O], float32. Without `batch`, the first part's shape tells which."""
    parts, columns = dict(leaves(observation)), []
    for name, width in fields:
        if name not in parts:
            needed = ", ".join(name for name, _ in fields)
            raise InputError(f"{called} has no {name!r}. It needs: {needed}.")
        try:
            part = np.asarray(parts[name], np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"{called}'s {name!r} must be numbers: {error}") from error
        if batch is None:
            batch = part.shape[:-1] if part.shape[-1:] == (width,) else part.shape[: width == 1]
        if part.shape != (*batch, width) and (width, part.shape) != (1, batch):
            raise InputError(
                f"{called}'s {name!r} has shape {part.shape}; expected {(*batch, width)}."
            )
        columns.append(part.reshape(*batch, width))
    return np.concatenate(columns, -1)


def column_names(fields: Fields, width: int, default: str) -> list[str]:
    """One for each number of the flat vector."""
    parts = fields or ((default, width),)
    return [name if size == 1 else f"{name}[{i}]" for name, size in parts for i in range(size)]


def describe_fields(fields: Fields, width: int) -> str:
    names = [name if size == 1 else f"{name} ({size})" for name, size in fields]
    shown = names if len(names) <= 24 else [*names[:12], "…", *names[-3:]]
    return f"{width}: {', '.join(shown)}" if names else str(width)


def listing(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(name if len(name) <= 60 else f"{name[:60]}…" for name in names[:most])
    return (shown or "nothing") + (f" and {len(names) - most:,} more" if len(names) > most else "")
