"""CUDA graphs and streams. With `gpu_feeds.py`, this is the code that only a GPU can run."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

WARM_UP_CALLS = 3
POOLED_STREAMS = 32  # PyTorch hands out the same ones in turn, whether they are in use or not

_lent: set[torch.cuda.Stream] = set()
_lending = threading.Lock()
# Capturing a graph and destroying one both change a set that PyTorch 2.11 does not guard.
_capturing = threading.Lock()
_dropped: list[torch.cuda.CUDAGraph] = []


@contextlib.contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Work inside goes to a stream that no other thread of ours has, and is over on the way out."""
    if device.type != "cuda":
        yield
        return
    with _lending:
        pool = (torch.cuda.Stream(device) for _ in range(POOLED_STREAMS))
        stream = next((stream for stream in pool if stream not in _lent), None)
        if stream is None:
            raise RuntimeError(f"all {POOLED_STREAMS} streams of {device} are in use")
        _lent.add(stream)
    try:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
        _lent.remove(stream)


def wait_for(device: torch.device) -> None:
    """Until all that this thread has queued is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def capture(
    function: Callable[[], None], device: torch.device, warm_up: Callable[[], None] | None = None
) -> Callable[[], None]:
    """Record `function`, inside `Runtime.active`, and return what replays it.

    It must work in place on tensors that outlive the graph. It really runs first, since kernels
    cannot be compiled or loaded in a capture, so the caller must undo what it changes. `warm_up`
    may make those calls instead. None may come earlier: autograd keeps to the stream of the first.
    """
    held = [torch.cuda.CUDAGraph()]  # its only reference, which `_drop` takes

    def replay() -> None:
        held[0].replay()

    weakref.finalize(replay, _drop, held)
    # Autograd would launch from a thread of its own, which other runs share.
    with own_stream(device), torch.autograd.set_multithreading_enabled(False):
        for call in [warm_up] if warm_up else [function] * WARM_UP_CALLS:
            call()
        stream = torch.cuda.current_stream(device)
        with (
            _no_destruction(),
            _no_collection(),
            _private_workspace(),
            # By default, a capture would forbid other threads to wait for their own streams.
            torch.cuda.graph(held[0], stream=stream, capture_error_mode="thread_local"),
        ):
            function()
    return replay


def _drop(held: list[torch.cuda.CUDAGraph]) -> None:
    """Any thread may come here at any time, through the collector, so it never waits."""
    while held:
        _dropped.append(held.pop())
    while _dropped and _capturing.acquire(blocking=False):
        try:
            _dropped.clear()
        finally:
            _capturing.release()


@contextlib.contextmanager
def _no_destruction() -> Iterator[None]:
    """Graphs that are dropped meanwhile last until the way out."""
    try:
        with _capturing:
            yield
    finally:
        _drop([])


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A host program's graph that was destroyed in this thread would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _private_workspace() -> Iterator[None]:
    """Makes cuBLAS take its workspace from the graph's own memory, and then forget it.

    Otherwise it belongs to the stream: graphs that replay at once could share it, and destroying
    one could free it under another.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
