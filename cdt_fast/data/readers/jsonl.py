"""JSON Lines: an object a line, which is a row of a table.

Python parses them, since Arrow refuses a key that has numbers on some lines and "Bad" on others.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.csv import open_text
from cdt_fast.data.readers.row_metadata import SourceLocation
from cdt_fast.data.readers.typed_tables import Table
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

BLOCK_LINES = 1 << 15


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    blocks, numbers = [], []
    with open_text(path, reading) as text:
        lines = ((i, line) for i, line in enumerate(text, 1) if line.strip("\ufeff \t\n"))
        while block := list(itertools.islice(lines, BLOCK_LINES)):
            blocks.append(_columns([_object(path, *line) for line in block]))
            numbers.append(np.array([number for number, _ in block]))
        if not blocks:
            raise InputError(f"{path}: the file is empty.")
        table, line_of = _joined(blocks), np.concatenate(numbers)

        def batches(size: int, names: list[str]) -> list[pa.RecordBatch]:
            return table.select(names).combine_chunks().to_batches(size)

        location = SourceLocation(str(path), lambda row: f"line {line_of[row]}", "key ")
        yield from Table(location, table.schema, len(line_of), batches, reading).chunks()


def _object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(row := json.loads(line.lstrip("\ufeff")), dict):
            return row
        cause = f"it is a {type(row).__name__}"
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or too long").removesuffix(" at")
    advice = "" if line.endswith("\n") else " The file may be cut off."
    raise InputError(f"{path}, line {number}: each line must be one JSON object ({cause}).{advice}")


def _columns(rows: list[dict[str, Any]]) -> dict[str, pa.Array]:
    keys = dict.fromkeys(itertools.chain.from_iterable(rows))
    columns: dict[str, pa.Array] = {}
    for key in keys:
        cells, name = [row.get(key) for row in rows], key.encode(errors="replace").decode()
        if set(map(type, cells)) - {type(None)} == {dict}:
            inner = _columns([cell or {} for cell in cells])
            columns |= {f"{name}/{x}": inner[x] for x in sorted(inner)}
            continue
        try:
            columns[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError, UnicodeError):  # of mixed types
            if all(isinstance(x, list) for x in cells):
                texts = [list(map(_text, x or ())) for x in cells]
                columns[name] = pa.array(texts, pa.list_(pa.string()))
            else:
                columns[name] = pa.array(list(map(_text, cells)), pa.string())
    return columns


def _text(cell: Any) -> bytes:
    return b"" if cell is None else str(cell).encode(errors="replace")


def _joined(blocks: list[dict[str, pa.Array]]) -> pa.Table:
    """A key that has text in one block is text in all."""
    kinds = pa.string(), pa.list_(pa.string())
    texts = {name: x.type for block in blocks for name, x in block.items() if x.type in kinds}
    tables = [
        pa.table({name: x.cast(texts.get(name, x.type)) for name, x in block.items()})
        for block in blocks
    ]
    return pa.concat_tables(tables, promote_options="permissive")
