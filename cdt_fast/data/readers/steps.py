"""What all readers share: from blocks of named columns to checked chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import ACTIONS, OBSERVATIONS, Columns, plain, short
from cdt_fast.data.store import Chunk
from cdt_fast.data.writer import MAX_MAGNITUDE, check_size
from cdt_fast.errors import InputError

Block = Mapping[str, np.ndarray]  # each column is [rows, width]


class Places(NamedTuple):
    """How errors name a spot in the source."""

    where: str
    row: Callable[[int], str] = "row {} (from 0)".format
    kind: str = ""  # what goes before a column's name

    def fault(self, row: int, column: str, cause: str) -> InputError:
        return InputError(f"{self.where}, {self.row(row)}, {self.kind}{column}: {cause}")


def discrete_actions(where: str, evidence: str) -> InputError:
    return InputError(
        f"{where}: actions are {evidence}, which means discrete. Only continuous actions are "
        "supported; if any value between these would do, add --continuous-actions."
    )


def record_columns(
    where: str, reading: Reading, columns: Columns, widths: Mapping[str, int], steps: int = 0
) -> None:
    """Refuses sizes past the limits, and notes the order in which vectors are put together."""
    for name in (columns.reward, *columns.flags, columns.episode):
        if name is not None and widths[name] != 1:
            raise InputError(f"{where}: {name} has {widths[name]} numbers a step; it needs one.")
    vectors = {"observation": columns.observations, "action": columns.actions}
    sizes = [sum(widths[name] for name in names) for names in vectors.values()]
    check_size(where, steps, *sizes)
    reading.record(where, "observation_and_action_sizes", sizes)
    reading.facts.setdefault("reward_column", columns.reward)
    for role, names in vectors.items():
        unnamed = len(names) == 1 and plain(names[0]) in (*OBSERVATIONS, *ACTIONS)
        fields = [] if unnamed else [[short(name), widths[name]] for name in names]
        reading.record(where, f"{role}_fields", fields)


def assemble(
    blocks: Iterable[Block],
    columns: Columns,
    reading: Reading,
    places: Places,
    is_one_episode: bool = False,
) -> Iterator[Chunk]:
    """A chunk is held back until the next row shows whether its episode goes on."""
    every, ids = reading.layout.episode_steps, _EpisodeIds(places, columns.episode or "")
    held, start = None, 0
    for block in blocks:
        rows = len(block[columns.reward])
        if not rows:
            continue
        chunk = Chunk(
            _joined(block, columns.observations),
            _joined(block, columns.actions),
            block[columns.reward][:, 0],
            np.zeros(rows, bool),
        )
        if not all(np.abs(x, dtype=np.float64).max() <= MAX_MAGNITUDE for x in chunk[:3]):
            raise _first_bad_value(block, columns, places, start)
        for name in columns.flags:
            chunk.ends[:] |= _flags(block[name][:, 0], name, places, start)
        if every:
            chunk.ends[(-start - 1) % every :: every] = True
        if columns.episode is not None:
            begins = ids.begins(block[columns.episode][:, 0], start)
            chunk.ends[:-1] |= begins[1:]
            if held is not None:
                held.ends[-1] |= begins[0]
        if held is not None:
            yield held
        held, start = chunk, start + rows
    ids.check_contiguous()
    if held is not None:
        held.ends[-1] |= is_one_episode or columns.episode is not None
        yield held


def _joined(block: Block, names: list[str]) -> np.ndarray:
    return block[names[0]] if len(names) == 1 else np.concatenate([block[x] for x in names], 1)


def _first_bad_value(block: Block, columns: Columns, places: Places, start: int) -> InputError:
    faults = []
    for name in (*columns.observations, *columns.actions, columns.reward):
        table = block[name]
        bad = ~(np.abs(table, dtype=np.float64) <= MAX_MAGNITUDE)
        if bad.any():
            row, column = divmod(int(bad.argmax()), table.shape[1])
            place = name if table.shape[1] == 1 else f"{name} column {column}"
            faults.append((row, place, table[row, column]))
    row, place, value = min(faults, key=lambda fault: fault[0])
    cause = f"is beyond ±{MAX_MAGNITUDE:g}" if np.isfinite(value) else "is not a finite number"
    return places.fault(start + row, place, f"{value} {cause}. Fix or remove that episode.")


def _flags(values: np.ndarray, name: str, places: Places, start: int) -> np.ndarray:
    odd = (values != 0) & (values != 1)
    if odd.any():
        row = int(odd.argmax())
        raise places.fault(start + row, name, f"{values[row]} is neither 0 nor 1.")
    return values == 1


class _EpisodeIds:
    def __init__(self, places: Places, name: str) -> None:
        self._places, self._name = places, name
        self._last: object = None
        self._hashes: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []

    def begins(self, ids: np.ndarray, start: int) -> np.ndarray:
        """Whether each row is its episode's first."""
        missing = ids != ids if ids.dtype.kind in "fiub" else (ids == "") | (ids == b"")
        if missing.any():
            raise self._places.fault(start + int(missing.argmax()), self._name, "it has no value.")
        begins = np.append(not start or ids[0] != self._last, ids[1:] != ids[:-1])
        self._last = ids[-1]
        self._hashes.append(np.fromiter((hash(str(x)) for x in ids[begins]), np.int64))
        self._rows.append(np.flatnonzero(begins) + start)
        return begins

    def check_contiguous(self) -> None:
        """Rows of several episodes in turn would pass for many episodes of one step."""
        if not self._rows:
            return
        rows, (_, firsts) = np.concatenate(self._rows), np.unique(np.hstack(self._hashes), True)
        if len(firsts) < len(rows):
            raise self._places.fault(
                int(np.delete(rows, firsts)[0]),
                self._name,
                "this episode began earlier, and others came between. Sort the rows by episode "
                "and then by time, or choose other ends with --end-flags.",
            )
