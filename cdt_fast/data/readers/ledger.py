"""What each row of a source says about its episode, and where the row came from."""

import bisect
import contextlib
import tempfile
from collections.abc import Callable
from typing import IO, Literal, NamedTuple

import numpy as np

from cdt_fast.data.cache import scratch_folder
from cdt_fast.errors import InputError

Role = Literal["end", "start", "outcome", "closing", "episode", "worker", "step", "time"]


class Places(NamedTuple):
    """How errors name a spot in the source."""

    where: str
    row: Callable[[int], str] = "row {} (from 0)".format
    kind: str = ""  # what goes before a column's name

    def fault(self, row: int, column: str | None, cause: str) -> InputError:
        named = "" if column is None else f", {self.kind}{column}"
        return InputError(f"{self.where}, {self.row(row)}{named}: {cause}")


class Ledger:
    """A source is a series of parts: files, or episodes. The rows' evidence waits on disk."""

    def __init__(self) -> None:
        self.rows = 0
        self.part_starts: list[int] = []
        self.parts_are: Literal["one file", "files", "episodes"] = "one file"
        self.names: dict[Role, str] = {}  # of the first column in each role
        self.lists_every_end: str | None = None  # the flag that was made from offsets
        self.unreadable: set[Role] = set()
        self._places: list[Places] = []
        self._spools: dict[tuple[Role, str], tuple[IO[bytes], np.dtype]] = {}
        self._files = contextlib.ExitStack()

    def begin_part(self, places: Places) -> None:
        self.part_starts.append(self.rows)
        self._places.append(places)

    def write(self, role: Role, name: str, values: np.ndarray) -> None:
        """For the rows from `rows` on. Rows that a column never gets hold 0."""
        key = role, (name if role in ("end", "start", "outcome") else "")
        if key not in self._spools:
            file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
            self._spools[key] = self._files.enter_context(file), values.dtype
            self.names.setdefault(role, name)
        spool, _ = self._spools[key]
        spool.seek(self.rows * values.itemsize)
        spool.write(np.ascontiguousarray(values).data)

    def columns(self) -> dict[tuple[Role, str], np.ndarray]:
        """By role and, for flags, name."""
        found = {}
        for key, (spool, dtype) in self._spools.items():
            spool.truncate(self.rows * dtype.itemsize)
            if key[0] not in self.unreadable:
                found[key] = np.asarray(np.memmap(spool, dtype, "r"))
        return found

    def close(self) -> None:
        self._files.close()

    def fault(self, row: int, column: str | None, cause: str) -> InputError:
        part = bisect.bisect_right(self.part_starts, row) - 1
        return self._places[part].fault(row - self.part_starts[part], column, cause)
