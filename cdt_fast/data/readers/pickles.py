"""Decision Transformer pickles. Nothing that a file names is imported or called.

NumPy's own constructors are not let in either, since they can be made to forge object pointers.
Stand-ins build arrays of plain numbers, as views of the mapped file.
"""

import collections
import mmap
import pickle
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.arrays import read_objects
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        content = _Unpickler(mapped).load()
    except _ForbiddenError as error:
        raise InputError(
            f"{path}, byte {mapped.tell():,}: this pickle would run {error}. Only NumPy arrays, "
            "numbers, lists and dictionaries are read."
        ) from None
    except Exception as error:  # what a damaged pickle raises is not specified
        raise InputError(
            f"{path}, byte {mapped.tell():,}: the file is cut off or damaged ({error!r}). "
            "Download or save it again."
        ) from error
    if mapped.tell() < len(mapped):
        raise InputError(
            f"{path}, byte {mapped.tell():,}: more follows the first pickle. Save all episodes "
            "as one list."
        )
    try:
        yield from read_objects(str(path), content, reading)
    except RecursionError:
        raise InputError(f"{path}: a dictionary in it contains itself.") from None


class _ForbiddenError(Exception):
    pass


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def array(self, data: Any, shape: tuple[int, ...], order: str = "C") -> np.ndarray:
        """Objects, as in `infos`, become an array that any use refuses, unless they are plain."""
        if isinstance(data, list) and data and all(isinstance(x, str | int | float) for x in data):
            return np.array(data, object).reshape(shape)
        if not re.fullmatch(r"[<>=|]([fiub][1248]|[SU][1-9]\d{0,3})", self.order + self.code):
            return np.array(None)
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, self.order + self.code).reshape(shape, order=order)  # type: ignore[call-overload]


class _Array:
    def __init__(self, *_: Any) -> None:
        self._array = np.array(None)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, by_column, data = state
        self._array = _Dtype.array(dtype, data, shape, "F" if by_column else "C")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._array, dtype)


def _from_buffer(
    data: Any, dtype: _Dtype, shape: tuple[int, ...], order: str, axes: Any = None
) -> np.ndarray:
    array = _Dtype.array(dtype, data, shape, order if axes is None else "C")
    return array if axes is None else array.transpose(axes)


STAND_INS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _Dtype.array(dtype, data, ())[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text,  # how protocol 2 writes bytes
    "builtins.bytes": lambda: b"",
    "builtins.list": lambda: [],
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
}


def _view_of_bytes(length: str) -> Callable[["_Unpickler"], None]:
    def load(self: "_Unpickler") -> None:
        (size,) = struct.unpack(length, self.mapped.read(struct.calcsize(length)))
        start = self.mapped.tell()
        self.mapped.seek(start + size)
        self.stack.append(memoryview(self.mapped)[start : start + size])

    return load


class _Unpickler(pickle._Unpickler):
    """The Python one, whose opcodes can be replaced: the C one keeps every array in memory."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.FRAME[0]: lambda self: self.mapped.read(8),
        pickle.BINBYTES[0]: _view_of_bytes("<I"),
        pickle.BINBYTES8[0]: _view_of_bytes("<Q"),
        pickle.BYTEARRAY8[0]: _view_of_bytes("<Q"),
    }

    def __init__(self, mapped: mmap.mmap) -> None:
        super().__init__(mapped, encoding="latin1")
        self.mapped = mapped

    def find_class(self, module: str, name: str) -> Any:
        home = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{home}.{name}" not in STAND_INS:
            raise _ForbiddenError(repr(f"{module}.{name}"))
        return STAND_INS[f"{home}.{name}"]
