"""From Arrow's columns, which CSV and Parquet both give, to blocks of numbers."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdt_fast.data.readers.columns import Columns
from cdt_fast.data.readers.ledger import Places
from cdt_fast.data.readers.steps import STATES, WORDS, Block

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def block_of(
    cells: Mapping[str, pa.Array], columns: Columns, places: Places, start: int, comma: bool
) -> Block:
    """Each array has the same number of cells for each row. `comma` is the decimal mark."""
    block, faults, rows = {}, [], len(cells[columns.reward])
    numbers = set(columns.numbers)
    for name, column in cells.items():
        try:
            if name in numbers:
                column = _numbers(column, comma)
            elif name in columns.labels:
                column = _labels(column)
            else:
                column = _ticks(column, comma, columns.is_hint(name))
        except pa.ArrowInvalid:
            index = _first_unreadable(column, comma)
            faults.append((index * rows // len(column), name, _cause(column, index, comma)))
            continue
        values = column.to_numpy(zero_copy_only=False)
        if column.null_count:
            values = values.astype(np.float64) if pa.types.is_boolean(column.type) else values
            values = np.ma.array(values, mask=column.is_null().to_numpy(zero_copy_only=False))
        block[name] = values.reshape(rows, -1)
    if faults:
        row, name, cause = min(faults)
        raise places.fault(start + row, name, cause)
    return block


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    cells[:1].cast(kind)  # failing is slow, so a column of another kind fails on one cell
    return cells.cast(kind)


def _numbers(cells: pa.Array, comma: bool) -> pa.Array:
    if not is_text(cells.type):
        is_odd = pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type)
        return cells.cast(pa.float64()) if is_odd else cells
    if comma:  # a point would group thousands, so it is made unreadable
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):
        return _cast(cells, pa.float64())
    cells = pc.ascii_trim_whitespace(cells)
    with contextlib.suppress(pa.ArrowInvalid):
        return _cast(cells, pa.float64())
    with contextlib.suppress(pa.ArrowInvalid):
        return _translated(cells, WORDS)
    numbers = _translated(cells, WORDS | STATES)
    if not set(numbers.unique().to_pylist()) <= {0, 1, None}:
        raise pa.ArrowInvalid("a state among readings")
    return numbers


def _translated(cells: pa.Array, words: Mapping[str, str]) -> pa.Array:
    found = pc.index_in(pc.ascii_lower(cells), pa.array([*words, ""], cells.type))
    numbers = pa.array([*words.values(), None], cells.type).take(found)
    return pc.if_else(found.is_valid(), numbers, cells).cast(pa.float64())


def _labels(cells: pa.Array) -> pa.Array:
    if not is_text(cells.type):
        return cells
    with contextlib.suppress(pa.ArrowInvalid):
        return _cast(cells, pa.int64())
    return cells.cast(pa.large_binary())  # it need not be UTF-8


def _ticks(cells: pa.Array, comma: bool, is_hint: bool) -> pa.Array:
    if is_text(cells.type):
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):
                return _cast(cells, kind)
    try:
        _numbers(cells[:1], comma)
        cells = _numbers(cells, comma)
    except pa.ArrowInvalid:
        if not is_hint:
            raise
    if pa.types.is_time(cells.type):
        return cells.cast(pa.time64("ns")).cast(pa.int64())
    return cells if pa.types.is_primitive(cells.type) else pa.nulls(len(cells), pa.float64())


def _first_unreadable(cells: pa.Array, comma: bool) -> int:
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _numbers(cells[low:middle], comma)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


def _cause(cells: pa.Array, index: int, comma: bool) -> str:
    text = cells.cast(pa.large_binary())[index].as_py().decode(errors="replace").strip()[:40]
    advice = "Write plain numbers, such as -1234.5."
    if comma:
        advice = "With --decimal-comma, write plain numbers such as -1234,5."
    elif "," in text:
        advice = "If the comma is a decimal mark, add --decimal-comma; thousands take no mark."
    return f"{text!r} is not a number. {advice}"
