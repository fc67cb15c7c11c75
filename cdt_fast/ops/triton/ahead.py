"""Compiles launches before they are made, side by side."""

import contextlib
import contextvars
import copy
import os
import signal
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from cdt_fast.ops.fused import FusedOps

Launches = dict[Hashable, Callable[[], Any]]  # what compiles each, by all that decides its code


def noting(ops: FusedOps, launches: Launches) -> FusedOps:
    """These ops on meta tensors, which have no values. A launch only joins `launches`."""

    def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options = kernels.launch_options | options
        key = kernel.__name__, _kind(args), _kind(tuple(options.items()))
        launches[key] = partial(kernel.warmup, *args, grid=grid, **options)

    kernels: Any = copy.copy(ops.kernels)
    kernels.device, kernels.launch = torch.device("meta"), launch
    return type(ops)(kernels)


def _kind(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    return tuple(map(_kind, value)) if isinstance(value, tuple) else value


class _Pool(ThreadPoolExecutor):
    """Fails the jobs that it gives up: Triton would wait for ever on a cancelled one."""

    def __init__(self) -> None:
        # The assembler inherits the mask. If Ctrl-C killed it, Triton would print all of its input.
        mask = signal.SIG_BLOCK, {signal.SIGINT}
        super().__init__(len(os.sched_getaffinity(0)), "compile", signal.pthread_sigmask, mask)
        self.gives_up = False
        self.jobs: list[Future[Any]] = []

    def submit(self, function: Any, /, *args: Any, **options: Any) -> Future[Any]:
        def job() -> Any:
            if self.gives_up:
                raise CancelledError
            binary = function(*args, **options)
            # Triton 3.6 also compiles a launcher in C for each signature, and keeps it on disk.
            if launcher := getattr(triton.runtime.driver.active, "launcher_cls", None):
                launcher(binary.src, binary.metadata)
            return binary

        self.jobs.append(super().submit(job))
        return self.jobs[-1]


@contextlib.contextmanager
def side_by_side() -> Iterator[Callable[[Launches], None]]:
    """Yields what starts compiling. Leaving waits for all, or after an error for those begun.

    No other thread may launch meanwhile, since Triton's caches hold unfinished kernels. One that
    does not compile is left out of them, so that its launch raises the error.
    """

    def start(launches: Launches) -> None:
        for warm_up in launches.values():
            context.run(warm_up)

    context = contextvars.Context()  # keeps the mode from the caller's own launches
    with _Pool() as pool:
        mode = context.run(triton.AsyncCompileMode(pool, ignore_errors=True).__enter__)
        try:
            yield start
            wait(pool.jobs)
        finally:
            pool.gives_up = True
            context.run(mode.__exit__, None, None, None)
