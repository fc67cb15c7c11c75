"""A dataset that a policy has not seen, with its columns as the policy reads them."""

import copy
import dataclasses
from typing import Any

import numpy as np

from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.store import Dataset
from cdt_fast.data.vocabulary import with_words
from cdt_fast.envs.fields import column_names, describe_fields, listing
from cdt_fast.errors import InputError


def matched(contents: PolicyFile, data: Dataset, adds_words: bool = False) -> Dataset:
    """By name where both have names, leaving out the others; else by position.

    Words get the policy's numbers. New ones get -1, or with `adds_words` the next numbers.
    """
    for role in ("observation", "action"):
        space, found = getattr(contents.spec, role), data.fields(role)
        wanted, width, own_width = space.fields, space.width, getattr(data, f"{role}s").shape[1]
        if wanted and found:
            names = column_names(wanted, width, role), column_names(found, own_width, role)
            data = _picked(data, role, *names)
        elif own_width != width:
            raise InputError(
                f"{data.source}: its {role}s are {describe_fields(found, own_width)}, and the "
                f"policy's are {describe_fields(wanted, width)}."
            )
        if wanted:
            data = dataclasses.replace(data, manifest=data.manifest | {f"{role}_fields": wanted})
        own = data.categories(role) if adds_words else {}
        words = {i: (*x, *own.get(i, ())) for i, x in enumerate(space.words) if x}
        data = with_words(data, role, {i: tuple(dict.fromkeys(x)) for i, x in words.items()})
    return data


def _picked(data: Dataset, role: str, wanted: list[str], found: list[str]) -> Dataset:
    if wanted == found:
        return data
    places, name = {column: i for i, column in enumerate(found)}, f"{role}s"
    if missing := [column for column in wanted if column not in places]:
        raise InputError(
            f"{data.source}: the policy needs the {role}(s) {listing(missing)}, and those read "
            f"are {listing(found)}. Choose with --{role}-columns, or rename them."
        )
    order, manifest = [places[column] for column in wanted], copy.deepcopy(data.manifest)
    levels = [manifest[x] for x in (f"{role}_levels", f"{role}_strays") if x in manifest]
    for by_column in (*manifest["statistics"][name].values(), *levels):
        by_column[:] = [by_column[i] for i in order]
    entries = {x["column"]: x for x in manifest.get(f"{role}_categories", ())}
    manifest[f"{role}_categories"] = [
        entries[old] | {"column": new} for new, old in enumerate(order) if old in entries
    ]
    manifest["fingerprint"] = data.fingerprint_after(f"{name} {order}")
    arrays: dict[str, Any] = {x: np.asarray(y).take(order, 1) for x, y in data.tables(role).items()}
    return dataclasses.replace(data, manifest=manifest, **arrays)
