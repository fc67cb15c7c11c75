"""Which of a source's observations and actions are categorical, and the words that they hold."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from cdt_fast.config import Layout
from cdt_fast.data.categories import ROLES, renumbered
from cdt_fast.data.readers.columns import Columns
from cdt_fast.data.readers.text_values import (
    BLANK,
    NUMBER,
    STATES,
    STATUS,
    WORDS,
    is_word,
)

Key = tuple[str, int]  # a column's or an array's name, and the place in it
MOST_VALUES = {"observation": 1_024, "action": 256}
FREE_TEXT_SHARE, FREE_TEXT_ROWS = 0.8, 20  # of rows that bring a new word; to tell that by
WHOLE_IN_FLOAT32 = 2**24


class ReadAgain(Exception):
    """Rows so far were read as numbers in a column of words, or the reverse."""


class Categorical:
    """Only a whole column shows whether it holds words, so its first rows decide on trial."""

    def __init__(self, layout: Layout, verdicts: dict[Key, bool]) -> None:
        self.verdicts = verdicts  # whether each holds words; they outlast a `ReadAgain`
        self.stated: set[str] = set()  # the arrays that the source itself calls discrete
        self.keys: dict[str, list[Key]] = {}  # of each role's flat vector
        # Each column's words, numbered as they came.
        self.words: dict[Key, dict[str, int]] = {key: {} for key, x in verdicts.items() if x}
        self.ids: dict[Key, set[float]] = {}
        self._declared: set[Key] = set()
        self._imputes, self._comma = layout.missing != "refuse", layout.decimal_comma

    def has_words(self, name: str) -> bool:
        return any(key[0] == name for key in self.words)

    def places(self, role: str) -> dict[int, Key]:
        found = self.words.keys() | self._declared
        keys = enumerate(self.keys.get(role, ()))
        return {i: key for i, key in keys if key in found or key[0] in self.stated}

    def note(self, columns: Columns, widths: Mapping[str, int]) -> None:
        for role, names in zip(ROLES, (columns.observations, columns.actions), strict=True):
            self.keys[role] = [(name, i) for name in names for i in range(widths[name])]
            self._declared.update(filter(columns.is_declared, self.keys[role]))

    def codes(
        self, key: Key, texts: list[str], is_declared: bool, is_first: bool
    ) -> list[int | None] | None:
        """For a block's distinct cells, with None for a blank; or None if it holds numbers."""
        filled = [x for x in texts if not re.fullmatch(BLANK, x.lower())]
        if not is_declared and any(map(is_numeral, filled)):
            self.settle(key)
            return None
        if key not in self.verdicts:
            if not self._may_be_words(filled, is_declared):
                return None
            self.verdicts[key] = True
            if not is_first:
                raise ReadAgain
        known = self.words.setdefault(key, {})
        codes = {x: known.setdefault(self._spelled(x), len(known)) for x in filled}
        return [codes.get(x) for x in texts]

    def settle(self, key: Key) -> None:
        """It holds numbers."""
        self.verdicts[key] = False
        if key in self.words:
            raise ReadAgain

    def _number(self, text: str) -> float | None:
        text = text.replace(",", ".") if self._comma else text
        return float(text) if re.match(NUMBER, text) else None

    def _spelled(self, text: str) -> str:
        """2 and 2.0 are one word, and so are the forms of an accent, since formats differ."""
        text = unicodedata.normalize("NFC", text)
        number = self._number(text)
        is_long = number is not None and abs(number) >= 2**53
        return text if number is None or is_long else repr(number + 0.0).removesuffix(".0")

    def _may_be_words(self, texts: Collection[str], is_declared: bool) -> bool:
        if is_declared:
            others = {x.lower() for x in texts if self._number(x) is None}
            return bool(others - {"true", "false"})
        # Unless it is mended, any other text would be refused, so later rows may have their say.
        return _are_words(texts) if self._imputes else bool(_unswitched(texts))

    def confirm(self) -> None:
        """Once all rows are in. Bad readings, alone or in a switch or among ids, are no words."""
        for key, words in self.words.items():
            if key in self._declared:
                others = [x for x in words if self._number(x) is None]
                are_bad = len(others) < len(words) and not any(map(is_word, others))
                self.verdicts[key] = not (self._imputes and are_bad)
            else:
                self.verdicts[key] = _are_words(words)
        if not all(self.verdicts[key] for key in self.words):
            raise ReadAgain

    def id_fault(self, key: Key, role: str, values: np.ndarray) -> tuple[int, str] | None:
        """The row of a block of numeric ids that cannot be kept, and why."""
        known, found = self.ids.setdefault(key, set()), np.unique(values)
        found = found[np.abs(found, dtype=np.float64) < 1e38][: 1 << 16].tolist()
        if known.issuperset(found):
            return None
        stored = {float(np.float32(x)) for x in known}
        for x in (x for x in found if x not in known):
            kept, cause = float(np.float32(x)), None
            if kept in stored or (kept != x and abs(x) > WHOLE_IN_FLOAT32):
                cause = (
                    f"float32 cannot hold the id {x!r} exactly, and would merge it with others. "
                    "Number them from 0, or put a letter before each."
                )
            elif key in self._declared and len(known) == MOST_VALUES[role]:
                cause = too_many(role)
            if cause:
                return int((values == x).argmax()), cause
            known.add(x)
            stored.add(kept)
        return None

    def sort(
        self, role: str, table: np.ndarray, rows: np.ndarray, finals: np.ndarray | None
    ) -> dict[int, list[str]]:
        """Renumbers the words that these rows use in sorted order, and gives each column's."""
        found: dict[int, list[str]] = {}
        for i, key in self.places(role).items():
            found[i], old = [], list(self.words.get(key, ()))
            if old:
                used = np.append(table[rows, i], [] if finals is None else finals[:, i])
                found[i] = sorted(old[int(x)] for x in np.unique(used[~np.isnan(used)]))
                for array in (table,) if finals is None else (table, finals):
                    array[:, i] = renumbered(array[:, i], old, found[i])
        return found

    def free_text(self, rows: int) -> Key | None:
        most = FREE_TEXT_SHARE * rows if rows >= FREE_TEXT_ROWS else np.inf
        undeclared = (key for key in self.words if key not in self._declared)
        return next((key for key in undeclared if len(self.words[key]) > most), None)


def too_many(role: str) -> str:
    return (
        f"it has more than {MOST_VALUES[role]:,} different values, the limit for a categorical "
        f"{role}. If they are free text, times or amounts, they are no categories: leave the "
        f"column out of --{role}-columns, or amounts out of --categorical-columns."
    )


def is_numeral(text: str) -> bool:
    """A number, or what may be a misread one. A letter of any script before it makes a word."""
    return bool(re.match(r"[\W_]{0,6}\d", text)) and not text.startswith("[")


def _unswitched(texts: Iterable[str]) -> list[str]:
    return [x for x in map(str.lower, texts) if x not in WORDS and x not in STATES]


def _are_words(texts: Collection[str]) -> bool:
    others = _unswitched(texts)
    if len(others) < len(texts):  # what may be a switch's bad reading is taken as one
        others = [x for x in others if not re.search(STATUS, x)]
    return any(map(is_word, others))
