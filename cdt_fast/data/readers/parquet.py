"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.row_metadata import SourceLocation
from cdt_fast.data.readers.typed_tables import Table
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    try:
        # With a buffer and no read-ahead, a row group of any size is read piece by piece.
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        ) as file:

            def batches(size: int, names: list[str]) -> Iterator[pa.RecordBatch]:
                return file.iter_batches(size, columns=names, use_threads=False)

            location, rows = SourceLocation(str(path), kind="column "), file.metadata.num_rows
            yield from Table(location, file.schema_arrow, rows, batches, reading).chunks()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{path}: the file is cut off or damaged ({error}). Download or save it again."
        ) from error
