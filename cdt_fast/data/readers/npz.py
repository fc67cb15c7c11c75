"""NumPy's .npz archives."""

import errno
import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cdt_fast.data.cache import scratch_folder
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.arrays import read_arrays
from cdt_fast.data.readers.categorical import ReadAgain
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".npy"))
            if not names:
                raise InputError(f"{path}: this archive holds no NumPy arrays. Unpack it first.")
            named = {name.removesuffix(".npy"): name for name in names}
            opener = functools.partial(_Member, archive)
            yield from read_arrays(str(path), named, reading, opener=opener)
    except (InputError, ReadAgain):
        raise
    except Exception as error:  # what zipfile and NumPy raise for damage is not specified
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # the cache's disk, not this file
        raise InputError(
            f"{path}: the file is cut off or damaged ({error}). Download or save it again."
        ) from error


class _Member:
    """`np.load` would read a whole array into memory. This maps an unpacked copy, once asked."""

    def __init__(self, archive: zipfile.ZipFile, place: str, name: str) -> None:
        self._archive, self._name = archive, name
        with archive.open(name) as file:
            major, _ = np.lib.format.read_magic(file)
            header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")(file)
            (self.shape, self._by_column, self.dtype), self._offset = header, file.tell()
        self._size = self._offset + math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            raise InputError(
                f"{place} is a pickled object, which could run code. Save arrays of numbers or "
                "of str; a dictionary's go under names like observations/position."
            )

    @functools.cached_property
    def _mapped(self) -> np.ndarray:
        if self._size != self._archive.getinfo(self._name).file_size:
            raise ValueError(f"{self._name} is not of the size that its shape gives")
        with (
            self._archive.open(self._name) as file,
            tempfile.TemporaryFile(dir=scratch_folder()) as copy,
        ):
            shutil.copyfileobj(file, copy, 1 << 22)
            copy.flush()
            order = "F" if self._by_column else "C"
            return np.memmap(copy, self.dtype, "r", self._offset, self.shape, order)  # type: ignore[call-overload]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.asarray(self._mapped[rows])
