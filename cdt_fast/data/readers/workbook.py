"""Excel workbooks. A sheet is read as the CSV that it would be if saved with every digit."""

import csv
import fnmatch
import io
from collections.abc import Iterator
from pathlib import Path

import python_calamine

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.csv import Table
from cdt_fast.data.store import Chunk
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError

ROW_END = "\x1e"


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    wanted = reading.layout.sheet
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            kind = python_calamine.SheetTypeEnum.WorkSheet  # and not a chart
            everything = [x.name for x in book.sheets_metadata if x.typ == kind]
            names = [x for x in everything if x == wanted] or [
                x for x in everything if fnmatch.fnmatchcase(x.lower(), (wanted or "*").lower())
            ]
            sheets = {
                name: _as_csv(book.get_sheet_by_name(name, load_merged_cells=False))
                for name in names
            }
    except (python_calamine.CalamineError, OSError) as error:
        raise InputError(
            f"{path}: the workbook is damaged, cut off or locked ({error}). Save it again."
        ) from error
    if not sheets:
        raise InputError(f"{path}: --sheet {wanted} is none of its sheets: {listing(everything)}.")

    tables, faults = {}, []
    for name, text in sorted(sheets.items(), key=lambda x: 0 if wanted else -len(x[1])):
        try:
            tables[name] = Table(f"{path}, sheet {name}", io.StringIO(text), reading, is_sheet=True)
        except InputError as error:  # such as a sheet of notes
            faults.append(error)
    if faults and (wanted or not tables):
        raise faults[0]
    if len(tables) > 1 and not wanted:
        raise InputError(
            f"{path}: the sheets {listing([x for x in names if x in tables])} all have these "
            "columns. Choose with --sheet NAME, or take them all with --sheet '*'."
        )
    reading.facts["unused_sheets"] = [name for name in everything if name not in tables]
    if len(tables) > 1:
        reading.meta.parts_are = "files"
    for table in tables.values():
        yield from table.chunks()


def _as_csv(sheet: python_calamine.CalamineSheet) -> str:
    """With a line for each row, though a cell may have several."""
    text = io.StringIO()
    csv.writer(text, lineterminator=ROW_END).writerows(sheet.to_python(skip_empty_area=False))
    return text.getvalue().replace("\r", "").replace("\n", " ").replace(ROW_END, "\n")
