"""CSV files. PyArrow parses blocks that have a row on each line, and Python's reader the rest.

PyArrow lets a stray quote swallow lines in silence, and knows no line numbers.
"""

import array
import bisect
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.cells import block_of, head_of
from cdt_fast.data.readers.columns import Columns, choose_columns
from cdt_fast.data.readers.row_metadata import SourceLocation
from cdt_fast.data.readers.steps import Block, assemble, record_columns
from cdt_fast.data.readers.text_values import unit_rows
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

SEPARATORS = ",;\t|"
HEAD_LINES, BLOCK_BYTES = 100, 1 << 21  # where the header may be; the longest line
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
ESCAPE = "surrogateescape"  # bytes of another encoding matter only in the cells that are used
NUMBER = re.compile(r'[\s"]*[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?[\s"]*', re.IGNORECASE)
GROUPED, DECIMAL_COMMA = r"^ *-?\d{1,3}(\.\d{3})* *$", r"^ *-?([\d.]+,(\d\d?|\d{4,})|0,\d+) *$"


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    with open_text(path, reading) as text:
        yield from Table(str(path), text, reading).chunks()


@contextlib.contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    encoding = reading.layout.encoding or "utf-8"
    try:
        stream = pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower()))
        with io.TextIOWrapper(stream, encoding, ESCAPE) as text:
            yield text
    except UnicodeError as error:
        raise _wrong_encoding(str(path), encoding) from error
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: the file is cut off or damaged ({error}).") from error


def _wrong_encoding(where: str, encoding: str) -> InputError:
    return InputError(
        f"{where}: this is not text in {encoding.upper()}. Name its encoding: Windows programs "
        "often need --encoding cp1252 or, for UTF-16, --encoding utf-16."
    )


class _Lines:
    """The line on which each row of a file begins. It holds only the rows where that jumps."""

    def __init__(self) -> None:
        self._rows, self._shifts = array.array("q", [0]), array.array("q", [0])

    def add(self, start: int, lines: np.ndarray) -> None:
        shifts = lines - np.arange(start, start + len(lines))
        jumps = np.flatnonzero(np.diff(shifts, prepend=self._shifts[-1]))
        self._rows.extend(start + jumps)
        self._shifts.extend(shifts[jumps])

    def __call__(self, row: int) -> int:
        return row + self._shifts[bisect.bisect_right(self._rows, row) - 1]


class Table:
    def __init__(self, path: str, text: TextIO, reading: Reading, is_sheet: bool = False) -> None:
        self.path, self.text, self.reading, self.layout = path, text, reading, reading.layout
        self.separators, self.word = (",", "row") if is_sheet else (SEPARATORS, "line")
        self.line, self.lines = 0, _Lines()  # how many have been read
        self.location = SourceLocation(
            path, lambda row: f"{self.word} {self.lines(row)}", "column "
        )
        self.columns = self._find_header()
        self.index = {name: self.names.index(name) for name in self.columns.used}

    def chunks(self) -> Iterator[Chunk]:
        widths = dict.fromkeys(self.columns.used, 1)
        self.columns = record_columns(self._here(), self.reading, self.names, self.columns, widths)
        return assemble(self._blocks(), self.columns, self.reading, self.location)

    def _here(self) -> str:
        return f"{self.path}, {self.word} {self.line}"

    def _read_line(self, before: str = "") -> str:
        """The rest of the line in which `before`, a block of text, stops."""
        line = self.text.readline(BLOCK_BYTES + 1)
        if len(line) + len(before) - before.rfind("\n") - 1 > BLOCK_BYTES:
            number = self.line + before.count("\n") + 1
            raise InputError(
                f"{self.path}, line {number}: it is longer than the limit of {BLOCK_BYTES >> 20} "
                "MiB. Each step needs a line of its own."
            )
        return line

    def _find_header(self) -> Columns:
        """The first line that has the columns. Failing that, the widest is to blame."""
        faults, encoding = [], self.layout.encoding or "utf-8"
        rows_above: dict[int, InputError] = {}  # by their number of cells
        while self.line < HEAD_LINES and (line := self._read_line()):
            self.line += 1
            if "\0" in line:
                raise _wrong_encoding(str(self.path), encoding)
            line = line.lstrip("\ufeff# ")  # as np.savetxt marks it
            self.separator = max(self.separators, key=lambda x: len(_header_cells(line, x)))
            self.names = _header_cells(line, self.separator)
            filled = list(filter(None, self.names))
            try:
                columns = choose_columns(self._here(), self.names, self.layout, True)
            except InputError as error:
                fault = error if _is_decoded(line) else _wrong_encoding(self._here(), encoding)
                if 2 * sum(bool(NUMBER.fullmatch(x)) for x in filled) > len(filled):
                    fault = InputError(
                        f"{self._here()}: it holds numbers, and no header comes before it. Add a "
                        "first line that names the columns, such as obs_0,action_0,reward,done."
                    )
                    rows_above.setdefault(len(self.names), fault)
                    filled = filled[:2]  # so that a header above, if there is one, is blamed
                faults.append((len(filled), fault))
                continue
            if not _is_decoded("".join(columns.used)):
                raise _wrong_encoding(self._here(), encoding)
            if len(self.names) in rows_above:
                raise rows_above[len(self.names)]
            self.names = [x.encode(errors="replace").decode() for x in self.names]
            return columns
        if not faults:
            raise InputError(f"{self.path}: the file is empty.")
        raise max(faults, key=lambda fault: fault[0])[1]

    def _blocks(self) -> Iterator[Block]:
        start, comma = 0, self.layout.decimal_comma
        while text := self.text.read(BLOCK_BYTES):
            text += self._read_line(text)
            cells, lines = self._parse_quickly(text) or self._parse_with_care(text)
            if pc.any(_is_empty(cells[self.index[self.columns.reward]])).as_py():
                filled = ~np.all([_is_empty(column) for column in cells], 0)
                cells, lines = [column.filter(filled) for column in cells], lines[filled]
            if not start:
                head = head_of({name: cells[i] for name, i in self.index.items()})
                self.reading.count("unit_rows", units := unit_rows(head, self.columns))
                cells, lines = [column[units:] for column in cells], lines[units:]
            if not len(lines):
                continue
            self.lines.add(start, lines)
            used = {name: cells[i] for name, i in self.index.items()}
            block = block_of(
                used, self.columns, self.location, range(start, start + len(lines)), self.reading
            )
            if not (start or comma):
                self._check_points(cells)
            yield block
            start += len(lines)

    def _parse_quickly(self, text: str) -> tuple[list[pa.Array], np.ndarray] | None:
        """Text cells by column, and each row's line; or nothing, unless each line is a row."""
        keys = list(map(str, range(len(self.names))))
        # A last row of empty cells goes missing if a quote is still open.
        body = f"{text.removesuffix(chr(10))}\n{self.separator * (len(keys) - 1)}\n"
        content = body.encode(errors=ESCAPE)
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=keys
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(keys, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        rows = table.num_rows - 1
        if rows + 1 != np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")):
            return None
        self.line += rows
        cells = [column.chunk(0)[:rows] for column in table.combine_chunks().columns]
        return cells, np.arange(self.line - rows, self.line) + 1

    def _parse_with_care(self, text: str) -> tuple[list[pa.Array], np.ndarray]:
        """The same for any text. A row that runs past its end is read on from the file."""
        block, record = io.StringIO(text), list[str]()

        def source() -> Iterator[str]:
            for line in itertools.chain(block, iter(self._read_line, "")):
                record.append(line)
                yield line
            record.append("")  # only an open quote asks for more

        rows, lines, reader = [], [], self._reader(source())
        while block.tell() < len(text):
            where = f"{self.path}, line {self.line + 1}"
            try:
                cells = next(reader)
                if len(record) > 1:
                    self._check_quotes(record)
            except csv.Error as error:
                raise InputError(
                    f"{where}: a quote is never closed, or only in a later row, or a field is too "
                    'long. Remove the quote, or write it twice inside quotes: "5"" pipe".'
                ) from error
            if any(cell.strip() for cell in cells):
                if len(cells) != len(self.names):
                    is_short = len(cells) < len(self.names)
                    raise InputError(
                        f"{where}: this row has {len(cells)} field(s), and the header "
                        f"{len(self.names)}. It may have been "
                        f"{'cut off' if is_short else 'split by a stray separator'}. Fix or "
                        "remove it."
                    )
                rows.append([cell.encode(errors=ESCAPE) for cell in cells])
                lines.append(self.line + 1)
            self.line += len(record)
            record.clear()
        by_column = list(zip(*rows, strict=True)) or [()] * len(self.names)
        return [pa.array(x, pa.binary()).view(pa.string()) for x in by_column], np.array(lines, int)

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def _check_quotes(self, record: Sequence[str]) -> None:
        """A note may have several lines. Two stray quotes look like one, but with rows in it."""
        next(self._reader(record, strict=True))
        at, split = self.index[self.columns.reward], [x.split(self.separator) for x in record]
        if sum(len(x) >= len(self.names) and bool(NUMBER.fullmatch(x[at])) for x in split) > 1:
            raise csv.Error

    def _check_points(self, cells: list[pa.Array]) -> None:
        """Where other columns have decimal commas, 1.178 is likely to be over a thousand."""

        def matches(column: pa.Array, pattern: str) -> np.ndarray:
            found = pc.match_substring_regex(column[:1_000].view(pa.binary()), pattern)
            return found.to_numpy(zero_copy_only=False)

        for name in self.columns.values:
            column = cells[self.index[name]]
            points = matches(column, r"[1-9]\d*\.")
            if not (points.any() and matches(column, GROUPED).all()):
                continue
            for other, others in zip(self.names, cells, strict=True):
                if matches(others, DECIMAL_COMMA).any():
                    raise self.location.fault(
                        row := int(points.argmax()),
                        name,
                        f"the point in {column[row].as_py()!r} may group thousands, since {other} "
                        "has decimal commas. Save the file with one decimal mark, and none for "
                        "thousands.",
                    )
            return


def _header_cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a field too long to be a name
        return []
    return [cell.strip() for cell in cells]


def _is_decoded(text: str) -> bool:
    return not re.search("[\udc80-\udcff]", text)


def _is_empty(cells: pa.Array) -> pa.Array:
    return pc.equal(pc.binary_length(pc.ascii_trim_whitespace(cells)), 0)
