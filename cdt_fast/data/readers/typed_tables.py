"""Tables with typed columns: Parquet and JSON Lines.

A column may hold a number, a list of numbers or a struct of either. A row is a step or, if its
reward is a list, an episode.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdt_fast.data import readers
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.arrays import read_rows
from cdt_fast.data.readers.cells import LISTS, block_of, head_of, is_text
from cdt_fast.data.readers.columns import Columns, choose_columns
from cdt_fast.data.readers.row_metadata import SourceLocation
from cdt_fast.data.readers.steps import Block, assemble, record_columns
from cdt_fast.data.readers.text_values import HEAD_ROWS, unit_rows
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

Route = tuple[str, ...]  # a column's name, then its keys in each struct
Batches = Callable[[int, list[str]], Iterable[pa.RecordBatch]]  # of at most a size, with columns


class Table:
    def __init__(
        self,
        location: SourceLocation,
        schema: pa.Schema,
        rows: int,
        read: Batches,
        reading: Reading,
    ) -> None:
        self.where, self.location, self.rows = location.where, location, rows
        self.read, self.reading = read, reading
        found = [leaf for field in schema for leaf in _leaves(field)]
        self.names = ["/".join(route) for route, _ in found]
        self.routes = {"/".join(route): route for route, _ in reversed(found)}
        self.kinds = {"/".join(route): kind for route, kind in reversed(found)}
        self.columns = choose_columns(self.where, self.names, reading.layout, True, self._width)

    def _width(self, name: str) -> int:
        return next((_width(batch[name]) for batch in self.batches(1, [name])), 1)

    def batches(self, size: int, names: list[str]) -> Iterator[dict[str, pa.Array]]:
        roots = list(dict.fromkeys(self.routes[name][0] for name in names))
        for batch in self.read(size, roots):
            yield {name: _cells(batch, self.routes[name]) for name in names}

    def chunks(self) -> Iterator[Chunk]:
        if not self.rows:
            return iter(())
        return self._episodes() if self._has_a_row_an_episode() else self._steps()

    def _has_a_row_an_episode(self) -> bool:
        """Not if the lists could as well be one step's rewards for several aims."""
        reward = self.columns.reward
        if not isinstance(_storage(self.kinds[reward]), LISTS):
            return False
        lengths = set()
        for batch in self.batches(1_024, [reward]):
            lengths |= set(pc.list_value_length(batch[reward]).drop_null().unique().to_pylist())
        others = [self.kinds[name] for name in self.columns.used if name not in self.columns.values]
        others += [
            getattr(_storage(self.kinds[x]), "value_type", None) for x in self.columns.values
        ]
        is_nested = any(isinstance(_storage(kind), (*LISTS, pa.StructType)) for kind in others)
        return len(lengths) > 1 or (is_nested and lengths != {1})

    def _episodes(self) -> Iterator[Chunk]:
        rows = (
            {name: _dense(cells[row : row + 1])[0] for name, cells in batch.items()}
            for batch in self.batches(16, self.columns.used)
            for row in range(len(batch[self.columns.reward]))
        )
        return read_rows(self.where, rows, self.columns, self.reading, True)

    def _steps(self) -> Iterator[Chunk]:
        where, reading, steps = self.where, self.reading, self.rows
        nested = [x for x in self.columns.used if pa.types.is_nested(_storage(self.kinds[x]))]
        columns = self.columns.without(list(filter(self.columns.is_hint, nested)))
        self._check_kinds(columns)
        first = next(self.batches(HEAD_ROWS, columns.used), None)
        if first is None:
            raise pa.ArrowInvalid("its rows are missing")
        widths = {name: _width(cells[:1]) for name, cells in first.items()}
        columns = record_columns(where, reading, self.names, columns, widths, steps)
        reading.count("unit_rows", units := unit_rows(head_of(first), columns))

        def blocks() -> Iterator[Block]:
            done, size = 0, max(readers.CHUNK_NUMBERS // sum(widths.values()), 1)
            for batch in self.batches(size, columns.used):
                rows = range(max(done, units), done + len(batch[columns.reward]))
                flat = {
                    x: _flat(cells[rows.start - done :], widths[x], self.location, x, rows.start)
                    for x, cells in batch.items()
                }
                if rows:
                    yield block_of(flat, columns, self.location, rows, reading)
                reading.progress(done := rows.stop, steps)
            if done != steps:
                raise pa.ArrowInvalid(f"{done:,} of its {steps:,} rows are there")

        yield from assemble(blocks(), columns, reading, self.location.after(units))

    def _check_kinds(self, columns: Columns) -> None:
        for name in columns.numbers:
            kind = _storage(self.kinds[name])
            number = kind.value_type if isinstance(kind, LISTS) else kind
            is_whole = pa.types.is_integer(number) or pa.types.is_boolean(number)
            is_real = pa.types.is_floating(number) or pa.types.is_decimal(number)
            is_flat = sum(size > 1 for size in getattr(self.kinds[name], "shape", ())) < 2
            if not (
                is_flat and (is_whole or is_real or is_text(number) or pa.types.is_null(number))
            ):
                raise InputError(
                    f"{self.where}: the column {name} is of type {self.kinds[name]}. It must hold "
                    "numbers, words or flat lists of them; images are not supported. Choose the "
                    "others with --observation-columns."
                )


def _leaves(field: pa.Field, outer: Route = ()) -> Iterator[tuple[Route, pa.DataType]]:
    route = (*outer, field.name)
    if pa.types.is_struct(field.type):
        inner = sorted(field.type, key=lambda child: child.name)  # as any other dictionary
        yield from itertools.chain.from_iterable(_leaves(child, route) for child in inner)
    else:
        yield route, field.type


def _storage(kind: pa.DataType) -> pa.DataType:
    """What a tensor or a category is made of."""
    is_category = isinstance(kind, pa.DictionaryType)
    return kind.value_type if is_category else getattr(kind, "storage_type", kind)


def _cells(batch: pa.RecordBatch, route: Route) -> pa.Array:
    cells = batch.column(route[0])
    cells = pc.struct_field(cells, list(route[1:])) if route[1:] else cells
    if isinstance(cells, pa.DictionaryArray):
        return cells.dictionary_decode()
    return getattr(cells, "storage", cells)


def _width(cells: pa.Array) -> int:
    return len(cells.flatten()) or 1 if isinstance(cells.type, LISTS) else 1


def _flat(cells: pa.Array, width: int, location: SourceLocation, name: str, start: int) -> pa.Array:
    """`width` cells for each row, which are null where the list is."""
    if not isinstance(cells.type, LISTS):
        return cells
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if (odd := (lengths != width) & (lengths != 0)).any():
        row = int(odd.argmax())
        cause = f"it has {lengths[row]} number(s), and the first row {width}."
        raise location.fault(start + row, name, cause)
    if lengths.all():
        return cells.flatten()
    present = np.repeat(lengths > 0, width)
    return cells.flatten().take(pa.array(np.cumsum(present) - 1, mask=~present))


def _dense(cells: pa.Array) -> Any:
    """An array with an axis for each depth of lists; or, if they are uneven, Python's lists."""
    cells = getattr(cells, "storage", cells)
    shape, inner = [len(cells)], cells
    while isinstance(inner.type, LISTS) and len(inner) and not inner.null_count:
        lengths = pc.list_value_length(inner).unique()
        shape, inner = [*shape, max(lengths.to_pylist())], inner.flatten()
        inner = getattr(inner, "storage", inner)
    if inner.null_count or len(inner) != math.prod(shape) or not pa.types.is_primitive(inner.type):
        return cells.to_pylist()
    return inner.to_numpy(zero_copy_only=False).reshape(shape)
