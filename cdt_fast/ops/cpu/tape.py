"""The CPU's counterpart of a CUDA graph: a list of kernel calls on fixed buffers.

Between its kernels, a step spends its time in Python and autograd, with cold caches. A replay
skips both, and its kernels allocate nothing. Kernels join it through `run`, and PyTorch's own ops
through `engine/replay.py`. As with a graph, tensors from outside must outlive the tape.
"""

import collections
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TENSORS = (Tensor, torch.nn.Parameter)  # isinstance would ask a slow metaclass about each number


class Tape:
    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._blocks: dict[int, Tensor] = {}  # by address
        self._spare: dict[int, list[Tensor]] = collections.defaultdict(list)  # by size

    def record(self, function: Callable[[], None]) -> None:
        """Run `function`, and keep its calls in place of any earlier ones."""
        self._calls = []
        _state.tape = self
        try:
            function()
        finally:
            _state.tape = None

    def note(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        kept = [self.unleased(x) if type(x) in _TENSORS else x for x in args]
        self._calls.append((function, tuple(kept)))

    def replay(self) -> None:
        for function, args in self._calls:
            function(*args)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        """The block freed last is reused first, since it is the likeliest to be in cache."""
        count = math.prod(shape)
        # Powers of two, so that near sizes share blocks. Pages that are never touched cost nothing.
        size = 1 << (count - 1).bit_length()
        spare = self._spare[size] or self._spare[2 * size]
        block = spare.pop() if spare else _block(size)
        self._blocks[block.data_ptr()] = block
        lease = block.numpy()[:count]  # lives as long as any view of the tensor below
        weakref.finalize(lease, self._spare[len(block)].append, block).atexit = False
        return torch.from_numpy(lease).view(shape)

    def unleased(self, x: Tensor) -> Tensor:
        """The same memory, without keeping its block from reuse."""
        block = self._blocks.get(x.untyped_storage().data_ptr())
        if block is None:
            return x.detach()
        return block.as_strided(x.shape, x.stride(), x.storage_offset())


def _floats(*shape: int) -> Tensor:
    """Kernels take its address, so the caller's default type and device must not apply."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _block(size: int) -> Tensor:
    """On a cache line. NumPy, unlike PyTorch, asks for huge pages, which spare the TLB."""
    room = np.empty(size + 16, np.float32)
    return torch.from_numpy(room[-room.ctypes.data % 64 // 4 :][:size])


class _State(threading.local):
    tape: Tape | None = None
    inside = False  # a kernel, or the tape's own work


_state = _State()


def is_inside() -> bool:
    return _state.inside


def empty(*shape: int) -> Tensor:
    tape, _state.inside = _state.tape, True
    try:
        return _floats(*shape) if tape is None else tape._empty(shape)
    finally:
        _state.inside = False


def run(function: Callable[..., Any], *args: Any) -> None:
    """Call a function that writes its results in place, now and on each replay."""
    tape, _state.inside = _state.tape, True
    try:
        function(*args)
        if tape is not None:
            tape.note(function, args)
    finally:
        _state.inside = False
