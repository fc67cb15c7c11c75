"""CSV files. PyArrow parses them; Python's own reader finds the header, and a fault's line."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import Columns, choose_columns
from cdt_fast.data.readers.steps import Block, Places, assemble, record_columns
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

SEPARATORS = ",;\t|"
HEAD_LINES, BLOCK_BYTES = 100, 1 << 21  # where the header may be; the longest line
WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def read(path: Path, reading: Reading, is_one_episode: bool = False) -> Iterator[Chunk]:
    try:
        table = _Table(path, reading, is_one_episode)
        columns = table.columns
        record_columns(str(path), reading, columns, dict.fromkeys(columns.used, 1))
        for chunk in assemble(table.blocks(), columns, reading, table.places, is_one_episode):
            if reading.all_actions_whole is not False:
                reading.all_actions_whole = bool((chunk.actions % 1 == 0).all())
            yield chunk
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(
            f"{path}: the file is cut off or damaged, or a quote is never closed ({error})."
        ) from error


class _Table:
    def __init__(self, path: Path, reading: Reading, is_one_episode: bool) -> None:
        self.path, self.layout = path, reading.layout
        self.places = Places(str(path), self._line_of, "column ")
        with pa.input_stream(path) as stream:
            head = stream.read(BLOCK_BYTES)
        if b"\0" in head[:1024]:
            raise InputError(f"{path}: this is UTF-16 or not text. Save it as CSV in UTF-8.")

        # The header is the first line that has the columns. Failing that, the widest is to blame.
        self.offset, faults = 0, []
        for self.header_line, line in enumerate(head.splitlines(True)[:HEAD_LINES], 1):
            self.offset += len(line)
            text = line.decode("utf-8-sig", "replace").lstrip("# ")  # as np.savetxt marks it
            self.separator = max(SEPARATORS, key=lambda x: len(_cells(text, x)))
            self.names = _cells(text, self.separator)
            where = f"{path}, line {self.header_line}"
            try:
                self.columns: Columns = choose_columns(
                    where, self.names, self.layout, True, is_one_episode
                )
                return
            except InputError as error:
                faults.append((len(list(filter(None, self.names))), error))
        if not faults:
            raise InputError(f"{path}: the file is empty.")
        raise max(faults, key=lambda fault: fault[0])[1]

    def blocks(self) -> Iterator[Block]:
        start, index = 0, {name: i for i, name in enumerate(self.names)}
        for batch in self._batches():
            if pc.any(_is_empty(batch.column(index[self.columns.reward]))).as_py():
                blank = np.all([_is_empty(column) for column in batch.columns], 0)
                batch = batch.filter(~blank)
            block, faults = {}, []
            for name in self.columns.used:
                cells = pc.ascii_trim_whitespace(batch.column(index[name]))
                try:
                    block[name] = self._values(name, cells)[:, None]
                except pa.ArrowInvalid:
                    faults.append((*self._first_unreadable(name, cells), name))
            if faults:
                row, cause, name = min(faults)
                raise self.places.fault(start + row, name, cause)
            yield block
            start += batch.num_rows

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Of text cells, in every column: a row is blank only if all of them are."""
        keys = list(map(str, range(len(self.names))))
        blank = self.separator + '" \t'
        options = (
            pyarrow.csv.ReadOptions(column_names=keys, block_size=BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(keys, pa.string())
            ),
        )
        with pa.input_stream(self.path) as stream:
            stream.read(self.offset)
            try:
                yield from pyarrow.csv.open_csv(stream, *options)
            except pa.ArrowInvalid:
                if self._check_row_lengths():
                    raise

    def _values(self, name: str, cells: pa.Array) -> np.ndarray:
        if name == self.columns.episode:
            return cells.view(pa.binary()).to_numpy(zero_copy_only=False)
        if self.layout.decimal_comma:  # a point would group thousands, so it is made unreadable
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        try:
            return pc.cast(cells, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            if name not in self.columns.flags and name not in self.columns.observations:
                raise
        found = pc.index_in(pc.ascii_lower(cells), pa.array(WORDS))
        cells = pc.coalesce(pa.array(WORDS.values()).take(found), cells)
        return pc.cast(cells, pa.float64()).to_numpy()

    def _first_unreadable(self, name: str, cells: pa.Array) -> tuple[int, str]:
        low, high = 0, len(cells)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self._values(name, cells[low:middle])
                low = middle
            except pa.ArrowInvalid:
                high = middle
        text = cells.view(pa.binary())[low].as_py().decode(errors="replace")[:40]
        if not text:
            return low, "the value is missing. Fill it in, or remove that episode."
        advice = "Write plain numbers, such as -1234.5."
        if self.layout.decimal_comma:
            advice = "With --decimal-comma, write plain numbers such as -1234,5."
        elif "," in text:
            advice = "If the comma is a decimal mark, add --decimal-comma; thousands take no mark."
        return low, f"{text!r} is not a number. {advice}"

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the line on which it begins."""
        with pa.input_stream(self.path) as stream:
            stream.read(self.offset)
            text = io.TextIOWrapper(stream, "utf-8", "replace", newline="")
            rows, line = csv.reader(text, delimiter=self.separator), self.header_line + 1
            try:
                for cells in rows:
                    if any(cell.strip() for cell in cells):
                        yield line, cells
                    line = self.header_line + rows.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self.path}, line {line}: a quote is never closed, or a field is too long."
                ) from error

    def _line_of(self, row: int) -> str:
        return f"line {next(itertools.islice(self._rows(), row, None))[0]}"

    def _check_row_lengths(self) -> bool:
        """Returns whether there are any rows."""
        cells = None
        for line, cells in self._rows():
            if len(cells) != len(self.names):
                cause = "cut off" if len(cells) < len(self.names) else "split by a stray separator"
                raise InputError(
                    f"{self.path}, line {line}: this row has {len(cells)} field(s), and the header "
                    f"{len(self.names)}. It may have been {cause}. Fix or remove it."
                )
        return cells is not None


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _is_empty(cells: pa.Array) -> pa.Array:
    return pc.equal(pc.binary_length(pc.ascii_trim_whitespace(cells)), 0)
