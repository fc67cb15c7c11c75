"""From Arrow's columns, which all tables give, to blocks of numbers."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdt_fast.config import Layout
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.categorical import MOST_VALUES, is_numeral, too_many
from cdt_fast.data.readers.columns import Columns
from cdt_fast.data.readers.row_metadata import SourceLocation
from cdt_fast.data.readers.steps import column_name
from cdt_fast.data.readers.text_values import (
    DECLARE,
    HEAD_ROWS,
    IMPUTE,
    NUMBER,
    STATES,
    STATUS,
    WORDS,
    is_word,
)

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
LIKE_A_NUMBER = (
    r"^[^a-z\[]{0,6}(\d|\xef\xbc[\x90-\x99])"  # in bytes: any sign, and full-width digits
)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def text_of(cell: pa.Scalar) -> str:
    if not cell.is_valid:
        return ""
    if is_text(cell.type):  # it need not be UTF-8
        return cell.as_buffer().to_pybytes().decode(errors="replace").strip()
    return str(cell)


def as_text(objects: np.ndarray) -> pa.Array:
    """A data frame's column of text or of mixed things. What stands for nothing is blank."""
    if objects.dtype.kind == "O":
        return pa.array(list(map(_as_bytes, objects)), pa.binary()).view(pa.string())
    texts = pa.array(
        np.char.encode(objects.astype(str), errors="replace")
        if objects.dtype.kind != "S"
        else objects
    )
    return texts.view(pa.string())


def _as_bytes(cell: Any) -> bytes:
    if isinstance(cell, bytes):
        return cell
    is_blank = type(cell).__name__ in ("NoneType", "NAType", "NaTType")
    return b"" if is_blank else str(cell).encode(errors="replace")


def without_nones(texts: pa.Array) -> pa.Array:
    """Among numbers, these are what `astype(str)` has made of blanks."""
    return pc.if_else(pc.is_in(texts, pa.array(["None", "<NA>", "NaT"])), "", texts)


def coded(
    cells: pa.Array,
    name: str,
    rows: range,
    columns: Columns,
    location: SourceLocation,
    reading: Reading,
) -> pa.Array:
    """With the digits of its code in place of each word. Columns of numbers stay as they are."""
    known, width, parts = reading.categorical, len(cells) // max(len(rows), 1), {}
    if not (is_text(cells.type) or known.has_words(name)):
        return cells
    for i in range(width):
        key = name, i
        if known.verdicts.get(key) is False:
            continue
        if (role := columns.role(name)) is None or name in columns.terms:
            break
        is_declared = columns.is_declared(key)
        if not is_declared and is_numeral(text_of(cells[i])):  # spares a look at the others
            known.settle(key)
            continue
        column = cells[i::width].cast(pa.large_string()).fill_null("").dictionary_encode()
        texts = [text_of(x).rstrip("\0 ") for x in column.dictionary]  # as fixed widths are padded
        codes = known.codes(key, texts, is_declared, not (reading.meta.rows or rows.start))
        if codes is None:
            continue
        if garbled := next((j for j, x in enumerate(texts) if "\ufffd" in x), -1) + 1:
            row = rows[pc.index(column.indices, garbled - 1).as_py()]
            cause = f"{texts[garbled - 1][:40]!r} is not UTF-8. Name a CSV's with --encoding."
            raise location.fault(row, column_name(name, i, width), cause)
        if len(known.words[key]) > MOST_VALUES[role]:
            row = rows[pc.index(column.indices, codes.index(MOST_VALUES[role])).as_py()]
            raise location.fault(row, column_name(name, i, width), too_many(role))
        parts[i] = pa.array(codes, pa.int32()).cast(pa.string()).take(column.indices)
    if not parts:
        return cells
    by_column = [
        parts[i] if i in parts else cells[i::width].cast(pa.string()) for i in range(width)
    ]
    return pa.concat_arrays(by_column).take(np.arange(len(cells)).reshape(width, -1).T.ravel())


def head_of(cells: Mapping[str, pa.Array]) -> dict[str, list[Any]]:
    """The rows that may hold units."""
    return {
        name: [text_of(x) if is_text(x.type) or not x.is_valid else x for x in column[:HEAD_ROWS]]
        for name, column in cells.items()
    }


def block_of(
    cells: Mapping[str, pa.Array],
    columns: Columns,
    location: SourceLocation,
    rows: range,
    reading: Reading,
) -> dict[str, Any]:
    """Each array has the same number of cells for each row."""
    layout = reading.layout
    block, faults, comma = {}, [], layout.decimal_comma
    numbers, values = set(columns.numbers), set(columns.values)
    for name, column in cells.items():
        if name in values:
            column = coded(column, name, rows, columns, location, reading)
        try:
            if name in numbers:
                column = numbers_of(column, layout, name in values)
            elif name in columns.labels:
                column = _labels(column)
            elif name in columns.instant:
                block[name] = column
                continue
            else:
                column = _ticks(column, comma, columns.is_hint(name))
        except pa.ArrowInvalid:
            index, cause = first_fault(column, layout, name, columns)
            faults.append((index * len(rows) // len(column), name, cause))
            continue
        block[name] = to_numpy(column).reshape(len(rows), -1)
    if faults:
        row, name, cause = min(faults)
        raise location.fault(rows[row], name, cause)
    return block


def to_numpy(cells: pa.Array) -> np.ndarray:
    values = cells.to_numpy(zero_copy_only=False)
    if not cells.null_count:
        return values
    values = values.astype(np.float64) if pa.types.is_boolean(cells.type) else values
    return np.ma.array(values, mask=cells.is_null().to_numpy(zero_copy_only=False))


def numbers_of(cells: pa.Array, layout: Layout, is_value: bool) -> pa.Array:
    """Only a value can be mended: a flag that is guessed could join two episodes."""
    return _numbers(cells, layout.decimal_comma, is_value and layout.missing != "refuse")


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    cells[:1].cast(kind)  # failing is slow, so a column of another kind fails on one cell
    return cells.cast(kind)


def _with_points(cells: pa.Array, comma: bool) -> pa.Array:
    """Beside a decimal comma a point would group thousands, so it is made unreadable."""
    return pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".") if comma else cells


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells.cast(pa.large_binary()), pattern).fill_null(False)


def readings(cells: pa.Array, comma: bool) -> pa.Array:
    """The numbers in a column of text, and null for all else."""
    cells = pc.ascii_trim_whitespace(_with_points(cells, comma))
    return pc.if_else(_matches(cells, NUMBER), cells, None).cast(pa.float64())


def _numbers(cells: pa.Array, comma: bool, imputes: bool = False) -> pa.Array:
    if not is_text(cells.type):
        is_odd = pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type)
        return cells.cast(pa.float64()) if is_odd else cells
    cells = _with_points(cells, comma)
    with contextlib.suppress(pa.ArrowInvalid):
        return _cast(cells, pa.float64())
    cells = pc.ascii_trim_whitespace(cells)
    with contextlib.suppress(pa.ArrowInvalid):
        return _cast(cells, pa.float64())
    return _spelled_out(cells, imputes).cast(pa.float64())


def _spelled_out(cells: pa.Array, imputes: bool) -> pa.Array:
    """With digits for each word that has a value, and null for each reading to be mended."""
    cells = pc.ascii_lower(cells)
    is_numeral = _matches(cells, LIKE_A_NUMBER)
    is_switch = not pc.any(pc.and_not(is_numeral, _matches(cells, r"^[01](\.0*)?$"))).as_py()
    words = WORDS | STATES if is_switch else WORDS
    found = pc.index_in(cells, pa.array([*words, ""], cells.type))
    digits = pa.array([*words.values(), None], cells.type).take(found)
    if imputes:
        # 1,5 is a number that was misread, and Low beside Off is a third level.
        is_bad = pc.invert(is_numeral)
        if is_switch and digits.null_count < len(digits):
            is_bad = pc.and_(is_bad, _matches(cells, f"{STATUS}|^[^a-z]*$"))
        cells = pc.if_else(is_bad, None, cells)
    return pc.if_else(found.is_valid(), digits, cells)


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


def _has_many_words(cells: pa.Array) -> bool:
    """More than could be bad readings."""
    texts = [
        text_of(x).lower() for x in cells.take(np.arange(0, len(cells), len(cells) // 500 + 1))
    ]
    others = [x for x in texts if not (is_numeral(x) or x in WORDS or x in STATES)]
    has_no_number = len(others) == len(texts) and len(set(others)) > 1
    return has_no_number or sum(map(is_word, others)) > max(len(texts) / 10, 1)


def first_fault(cells: pa.Array, layout: Layout, name: str, columns: Columns) -> tuple[int, str]:
    """The index of the first cell that is not a number, and what to tell the user."""
    is_value = name in columns.values
    comma, imputes = layout.decimal_comma, is_value and layout.missing != "refuse"
    spelled = _spelled_out(pc.ascii_trim_whitespace(_with_points(cells, comma)), imputes)
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            spelled[low:middle].cast(pa.float64())
            low = middle
        except pa.ArrowInvalid:
            high = middle
    text, advice = text_of(cells[low])[:40], "Write plain numbers, such as -1234.5."
    if not _matches(spelled[low : low + 1], LIKE_A_NUMBER)[0].as_py() and is_value:
        may_be_words = name not in columns.terms
        if imputes or _has_many_words(cells):
            advice = DECLARE if may_be_words else "A reward is made of numbers only."
        else:
            advice = f"{IMPUTE} {DECLARE}" if may_be_words else IMPUTE
    elif columns.role(name) and re.fullmatch(r"\d+[^\W\d]+", text):  # such as 2nd, or 5kg
        advice = f"{advice} {DECLARE}"
    elif (role := columns.role(name)) and re.match(r"\d+([-/:]\d+){2}|\d\d?:\d\d", text):
        advice = f"If it is a time, leave it out of --{role}-columns; --time-column takes times."
    elif comma:
        advice = "With --decimal-comma, write plain numbers such as -1234,5."
    elif "," in text:
        advice = "If the comma is a decimal mark, add --decimal-comma; thousands take no mark."
    return low, f"{text!r} is not a number. {advice}"
