"""Writes that leave a file whole, or name it when they fail."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def naming(path: Path) -> Iterator[Path]:
    """A failed write names no file by itself."""
    try:
        yield path
    except OSError as error:
        place = str(error.filename or path).removesuffix(".partial")
        raise OSError(error.errno, error.strerror or str(error), place) from error


def write_atomically(path: Path, content: bytes) -> None:
    """A crash or a full disk leaves the earlier file whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
