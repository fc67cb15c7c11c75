"""What each row of a source says about its episode, and where the row came from."""

import bisect
import contextlib
import tempfile
from collections.abc import Callable
from typing import IO, Literal, NamedTuple

import numpy as np

from cdt_fast.data.cache import scratch_folder
from cdt_fast.data.readers.successors import Successors
from cdt_fast.errors import InputError

# A `time` has a usual name and is only a hint. An `instant` is of the user's time column, and a
# `term` of a column that the reward is computed from.
Role = Literal[
    "end", "start", "outcome", "closing", "episode", "worker", "step", "time", "instant", "term"
]


class SourceLocation(NamedTuple):
    """How errors name a spot in the source."""

    where: str
    row: Callable[[int], str] = "row {} (from 0)".format
    kind: str = ""  # what goes before a column's name

    def after(self, rows: int) -> "SourceLocation":
        """For what is left once the first `rows` are passed over."""
        return self._replace(row=lambda row: self.row(row + rows))

    def fault(self, row: int, column: str | None, cause: str) -> InputError:
        named = "" if column is None else f", {self.kind}{column}"
        return InputError(f"{self.where}, {self.row(row)}{named}: {cause}")


class RowMetadata:
    """A source is a series of parts: files, or episodes. The rows' evidence waits on disk."""

    def __init__(self) -> None:
        self.rows = 0
        self.part_starts: list[int] = []
        self.parts_are: Literal["one file", "files", "episodes"] = "one file"
        self.names: dict[Role, str] = {}  # of the first column in each role
        self.lists_every_end: str | None = None  # the flag that was made from offsets
        self.unreadable: set[Role] = set()
        self.successors = Successors()
        self._locations: list[SourceLocation] = []
        self._spools: dict[tuple[Role, str], tuple[IO[bytes], np.dtype]] = {}
        self._files = contextlib.ExitStack()

    def begin_part(self, location: SourceLocation) -> None:
        self.part_starts.append(self.rows)
        self._locations.append(location)

    def write(self, role: Role, name: str, values: np.ndarray, part: str = "") -> None:
        """For the rows from `rows` on. Rows that a column never gets hold 0."""
        key = role, (name if role in ("end", "start", "outcome") else part)
        if key not in self._spools:
            file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
            self._spools[key] = (
                self._files.enter_context(file),
                np.dtype((values.dtype, values.shape[1:])),
            )
            self.names.setdefault(role, name)
        spool, dtype = self._spools[key]
        spool.seek(self.rows * dtype.itemsize)
        spool.write(np.ascontiguousarray(values).data)

    def columns(self) -> dict[tuple[Role, str], np.ndarray]:
        """By role and, for flags, name."""
        left_out = {*self.unreadable, "term"}
        return {key: self._mapped(key) for key in self._spools if key[0] not in left_out}

    def terms(self) -> dict[str, np.ndarray]:
        """Each is [rows, width]."""
        return {key[1]: self._mapped(key) for key in self._spools if key[0] == "term"}

    def _mapped(self, key: tuple[Role, str]) -> np.ndarray:
        spool, dtype = self._spools[key]
        spool.truncate(self.rows * dtype.itemsize)
        return np.asarray(np.memmap(spool, dtype, "c"))

    def close(self) -> None:
        self._files.close()
        if self.successors.file:
            self.successors.file.close()

    def _located(self, row: int) -> tuple[SourceLocation, int]:
        part = bisect.bisect_right(self.part_starts, row) - 1
        return self._locations[part], row - self.part_starts[part]

    def place(self, row: int) -> str:
        location, row = self._located(row)
        return f"{location.where}, " * (len(self._locations) > 1) + location.row(row)

    def fault(self, row: int, column: str | None, cause: str) -> InputError:
        location, row = self._located(row)
        return location.fault(row, column, cause)
