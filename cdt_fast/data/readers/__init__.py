"""A file for each format. A reader takes a `Reading` and yields `store.Chunk`s.

Its chunks mark no ends. The evidence goes to the `RowMetadata`, and `episodes.py` weighs all of it.
"""

from dataclasses import dataclass, field
from typing import Any

from cdt_fast.config import Layout
from cdt_fast.data.readers.categorical import Categorical, Key
from cdt_fast.data.readers.formula import Formula
from cdt_fast.data.readers.outliers import Rounding
from cdt_fast.data.readers.row_metadata import RowMetadata
from cdt_fast.errors import InputError
from cdt_fast.reporter import SILENT, Reporter

VERSION = 9  # part of the cache's keys: raise it when any file would be read differently
CHUNK_NUMBERS = 1 << 21
STEPS_WORTH_A_BAR = 2_000_000


@dataclass
class Reading:
    """What the user said about a source, and the `facts` that its reader finds for the manifest."""

    layout: Layout
    reporter: Reporter = SILENT
    facts: dict[str, Any] = field(default_factory=dict)
    meta: RowMetadata = field(default_factory=RowMetadata)
    rounding: Rounding = field(default_factory=Rounding)
    value_names: list[str] = field(default_factory=list)  # of each stored column, as in the source
    formula: Formula | None = None
    flags_end_episodes: bool = True  # in some formats a flag may rise while the episode goes on
    holds_words: dict[Key, bool] = field(default_factory=dict)  # as an earlier pass found

    def __post_init__(self) -> None:
        self.categorical = Categorical(self.layout, self.holds_words)

    def record(self, where: str, name: str, value: Any) -> None:
        """Every episode or file of one source must agree on it."""
        if self.facts.setdefault(name, value) != value:
            raise InputError(
                f"{where}: the {name.replace('_', ' ')} are {value}, but were "
                f"{self.facts[name]} before. All episodes need the same."
            )

    def count(self, name: str, more: int) -> None:
        if more:
            self.facts[name] = self.facts.get(name, 0) + more

    def progress(self, done: int, total: int) -> None:
        if total >= STEPS_WORTH_A_BAR:
            self.reporter.progress("converting", done, total)
