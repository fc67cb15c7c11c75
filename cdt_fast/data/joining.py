"""One dataset from several: their episodes in turn, and their columns matched by name."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cdt_fast.data.cache import cached_store, check_room, temporary_store
from cdt_fast.data.categories import ROLES, Categories, renumbered
from cdt_fast.data.readers import CHUNK_NUMBERS
from cdt_fast.data.readers.names import as_typed, unitless
from cdt_fast.data.store import Chunk, Dataset
from cdt_fast.data.vocabulary import check_words
from cdt_fast.data.writer import check_size
from cdt_fast.envs.fields import Fields, describe_fields
from cdt_fast.errors import InputError


def joined(parts: Sequence[Dataset], source: str, is_continuous: bool, is_kept: bool) -> Dataset:
    """In the first part's order of columns. Only if `is_kept` does it stay in the cache."""
    first, seen = parts[0], dict[str, str]()
    for part in parts:
        if part.fingerprint in seen:
            raise InputError(
                f"{seen[part.fingerprint]} and {part.source} hold the same steps. Give only one."
            )
        seen[part.fingerprint] = part.source
    orders = [[_matched(first, part, role) for role in ROLES] for part in parts]
    steps, dims = sum(len(x.rewards) for x in parts), list(map(len, orders[0]))
    check_size(source, steps, *dims)
    words = [_merged(parts, [x[i] for x in orders], role) for i, role in enumerate(ROLES)]

    def read() -> Iterator[Chunk]:
        check_room(source, 4 * steps * (sum(dims) + 2))
        for part, order in zip(parts, orders, strict=True):
            yield from _chunks(part, order, words)

    facts = _facts(parts) | {f"{role}_categories": x for role, x in zip(ROLES, words, strict=True)}
    if is_continuous:
        facts["action_levels"] = [[]] * dims[1]
    if not is_kept:
        return temporary_store(source, read(), facts)
    content = [
        [part.manifest, part.end_causes.tobytes().hex(), [x.tolist() for x in order]]
        for part, order in zip(parts, orders, strict=True)
    ]
    digest = hashlib.sha256(json.dumps([content, facts]).encode()).hexdigest()
    return cached_store(f"joined-{digest[:32]}", source, read, facts)


def _merged(parts: Sequence[Dataset], orders: list[np.ndarray], role: str) -> Categories:
    """All the parts' words, at the first part's places."""
    merged: Categories = {}
    for part, order in zip(parts, orders, strict=True):
        firsts = {int(order[i]): x for i, x in parts[0].categories(role).items()}
        check_words(part, role, firsts, parts[0].source)
        for place, words in part.categories(role).items():
            i = order.tolist().index(place)
            merged[i] = tuple(sorted({*merged.get(i, ()), *words}))
    return merged


def _chunks(part: Dataset, orders: list[np.ndarray], words: list[Categories]) -> Iterator[Chunk]:
    def arranged(table: np.ndarray, role: int) -> np.ndarray:
        table, own = table[:, orders[role]], part.categories(ROLES[role])
        for i, merged in words[role].items():
            if merged:
                table[:, i] = renumbered(table[:, i], own[orders[role][i]], merged)
        return table

    size = CHUNK_NUMBERS // sum(map(len, orders))
    for start in range(0, len(part.rewards), size):
        observations, actions, rewards, ends, causes, finals = part.chunk(start, start + size)
        finals = None if finals is None else arranged(finals, 0)
        yield Chunk(arranged(observations, 0), arranged(actions, 1), rewards, ends, causes, finals)


def _matched(first: Dataset, part: Dataset, role: str) -> np.ndarray:
    """Where `part` has each of the first's columns."""
    wanted, present = first.fields(role), part.fields(role)
    dims = [getattr(x, f"{role}s").shape[1] for x in (first, part)]
    places = [_place(field, present) for field in wanted]
    if dims[0] != dims[1] or set(places) != set(range(len(present))):
        raise InputError(
            f"the {role}s of {part.source} ({describe_fields(present, dims[1])}) are not those of "
            f"{first.source} ({describe_fields(wanted, dims[0])}). All sources need the same names "
            f"and units, in any order. Choose those that they share with --{role}-columns."
        )
    columns = np.split(np.arange(dims[1]), np.cumsum([width for _, width in present])[:-1])
    return np.concatenate([columns[i] for i in places or [0]])


def _place(field: tuple[str, int], fields: Fields) -> int:
    """-1 if it is not there. One name may lack its unit, but two units must agree."""
    if field in fields:
        return fields.index(field)
    name, width = field
    found = [
        i
        for i, (other, size) in enumerate(fields)
        if size == width
        and (
            as_typed(name) in (as_typed(other), as_typed(unitless(other)))
            or as_typed(unitless(name)) == as_typed(other)
        )
    ]
    return found[0] if len(found) == 1 else -1


def _facts(parts: Sequence[Dataset]) -> dict[str, Any]:
    tasks = [(x.source, x.manifest["task"]) for x in parts if x.manifest.get("task")]
    for source, task in tasks:
        if task["env_id"] != tasks[0][1]["env_id"]:
            raise InputError(
                f"{source} was recorded in {task['env_id']}, and {tasks[0][0]} in "
                f"{tasks[0][1]['env_id']}. All sources must be of one task."
            )
    words = {x.manifest["true_ends_from"] for x in parts}
    return {
        **{f"{role}_fields": parts[0].fields(role) for role in ROLES},
        "task": tasks[0][1] if tasks else None,
        "unfinished_steps": parts[-1].manifest["unfinished_steps"],
        "ends_are": max(x.manifest.get("ends_are") or "" for x in parts) or None,
        "true_ends_from": "inferred" if "inferred" in words else min(words),
        "has_cuts": any(x.manifest.get("has_cuts") for x in parts),
        "parts": [
            {"source": x.source, "steps": len(x.rewards), "remarks": x.how_it_was_read()}
            for x in parts
        ],
    }
