"""Parquet files. A column may hold a number, a list of numbers or a struct of either."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from cdt_fast.data import readers
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import Columns, choose_columns
from cdt_fast.data.readers.steps import Block, Places, assemble, discrete_actions, record_columns
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
Route = tuple[str, ...]  # a column's name, then its keys in each struct


def read(path: Path, reading: Reading, is_one_episode: bool = False) -> Iterator[Chunk]:
    try:
        # With a buffer and no read-ahead, a row group of any size is read piece by piece.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield from _chunks(str(path), file, reading, is_one_episode)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path}: the file is cut off or damaged ({error}). Download or save it again."
        ) from error


def _chunks(
    where: str, file: pyarrow.parquet.ParquetFile, reading: Reading, is_one_episode: bool
) -> Iterator[Chunk]:
    found = [leaf for field in file.schema_arrow for leaf in _leaves(field)]
    names = ["/".join(route) for route, _ in found]
    columns = choose_columns(where, names, reading.layout, True, is_one_episode)
    leaves = {name: found[names.index(name)] for name in columns.used}
    for name, (_, kind) in leaves.items():
        _check_kind(where, name, kind, columns, reading)
    places, steps = Places(where, kind="column "), file.metadata.num_rows
    roots = list(dict.fromkeys(route[0] for route, _ in leaves.values()))
    if not steps:
        return

    first = next(file.iter_batches(1, columns=roots))
    widths = {name: _width(_cells(first, route)) for name, (route, _) in leaves.items()}
    record_columns(where, reading, columns, widths, steps)

    def blocks() -> Iterator[Block]:
        start, size = 0, max(readers.CHUNK_NUMBERS // sum(widths.values()), 1)
        for batch in file.iter_batches(size, columns=roots, use_threads=False):
            yield {
                name: _values(_cells(batch, route), widths[name], places, name, start)
                for name, (route, _) in leaves.items()
            }
            start += batch.num_rows
            reading.progress(start, steps)

    yield from assemble(blocks(), columns, reading, places, is_one_episode)


def _leaves(field: pa.Field, outer: Route = ()) -> Iterator[tuple[Route, pa.DataType]]:
    route = (*outer, field.name)
    if pa.types.is_struct(field.type):
        inner = sorted(field.type, key=lambda child: child.name)  # as any other dictionary
        yield from itertools.chain.from_iterable(_leaves(child, route) for child in inner)
    else:
        yield route, field.type


def _check_kind(
    where: str, name: str, kind: pa.DataType, columns: Columns, reading: Reading
) -> None:
    number = kind.value_type if isinstance(kind, LISTS) else kind
    is_real = pa.types.is_floating(number) or pa.types.is_decimal(number)
    if name == columns.episode:
        return
    if not (is_real or pa.types.is_integer(number) or pa.types.is_boolean(number)):
        raise InputError(
            f"{where}: the column {name} is of type {kind}. It must hold numbers or flat lists of "
            "them; images and text are not supported."
        )
    if name in columns.actions and not (is_real or reading.layout.continuous_actions):
        raise discrete_actions(where, f"of type {number}")


def _cells(batch: pa.RecordBatch, route: Route) -> pa.Array:
    cells = batch.column(route[0])
    return pc.struct_field(cells, list(route[1:])) if route[1:] else cells


def _width(cells: pa.Array) -> int:
    return len(cells.flatten()) or 1 if isinstance(cells.type, LISTS) else 1


def _values(cells: pa.Array, width: int, places: Places, name: str, start: int) -> np.ndarray:
    """[rows, width]."""
    if isinstance(cells.type, LISTS):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        if (lengths != width).any():
            row = int((lengths != width).argmax())
            cause = f"it has {lengths[row]} number(s), and the first row {width}."
            raise places.fault(start + row, name, cause)
        cells = cells.flatten()
    if cells.null_count:
        row = pc.index(cells.is_null(), True).as_py() // width
        cause = "the value is missing. Fill it in, or remove that episode."
        raise places.fault(start + row, name, cause)
    if pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.float64())
    return cells.to_numpy(zero_copy_only=False).reshape(-1, width)
