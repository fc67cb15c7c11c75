"""A dataset with its words numbered as another dataset or a policy numbers them."""

import copy
import dataclasses
from typing import Any

import numpy as np

from cdt_fast.data.categories import Categories, entries, renumbered
from cdt_fast.data.store import Dataset
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError


def check_words(data: Dataset, role: str, words: Categories, other: str) -> None:
    """Refuses a column that has words on one side and numbers on the other."""
    own = data.categories(role)
    for i in sorted(own | words):
        if bool(own.get(i)) != bool(words.get(i)):
            here, there = (
                f"words ({listing(x[i])})" if x.get(i) else "numbers" for x in (own, words)
            )
            raise InputError(
                f"{data.source}: the {role} {data.names(role)[i]} holds {here}, but {there} in "
                f"{other}. Write it in one way. Words like on and off are read as 1 and 0, unless "
                "--categorical-columns names their column."
            )


def with_words(data: Dataset, role: str, words: Categories) -> Dataset:
    """In a policy's vocabulary. A word that it lacks gets -1."""
    check_words(data, role, words, "the policy")
    own, name = data.categories(role), f"{role}s"
    if own | words == own:
        return data
    manifest, arrays = copy.deepcopy(data.manifest), dict[str, Any]()
    if changed := [i for i in words if words[i] != own.get(i, ())]:
        for key, stored in data.tables(role).items():
            arrays[key] = table = np.array(stored)
            for i in changed:
                table[:, i] = renumbered(table[:, i], own[i], words[i])
        for figure, by_column in manifest["statistics"][name].items():
            for i in changed:
                by_column[i] = float(getattr(np, figure)(arrays[name][:, i].astype(np.float64)))
        manifest["fingerprint"] = data.fingerprint_after(f"{name} {sorted(words.items())}")
    manifest[f"{role}_categories"] = entries(own | words, getattr(data, name))
    for i in words if role == "action" else ():
        manifest["action_levels"][i] = []
    return dataclasses.replace(data, manifest=manifest, **arrays)
