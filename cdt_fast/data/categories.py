"""Columns whose values have no order: words, each stored as its index, or numeric ids."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cdt_fast.envs.fields import listing

ROLES = "observation", "action"
Categories = dict[int, tuple[str, ...]]  # by place in the flat vector; ids have no words


def entries(categories: Mapping[int, Sequence[str]], table: np.ndarray) -> list[dict[str, Any]]:
    """As a manifest keeps them."""
    return [
        {"column": i, "words": list(words), "values": len(words or np.unique(table[:, i]))}
        for i, words in sorted(categories.items())
    ]


def renumbered(codes: np.ndarray, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """A word that `new` lacks gets -1. NaN and -1 stay as they are."""
    places = {word: i for i, word in enumerate(new)}
    table = np.array([*(places.get(word, -1) for word in old), -1], np.float32)
    return np.where(np.isnan(codes), codes, table[np.nan_to_num(codes).astype(np.intp)])


def look_alikes(words: Sequence[str]) -> tuple[str, str] | None:
    """Two words that may be one, typed in two ways."""
    seen: dict[str, str] = {}
    for word in words:
        key = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        if (first := seen.setdefault(re.sub(r"[\s_]", "", key), word)) != word:
            return first, word
    return None


def summary(name: str, entry: Mapping[str, Any]) -> str:
    words = [x if x.isprintable() and "," not in x else repr(x) for x in entry["words"]]
    return f"{name} ({listing(words) if words else format(entry['values'], ',') + ' values'})"
