"""Keeps a host program's PyTorch modes, and its forks, from changing or stopping our work."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

import torch

from cdt_fast import _C

OMP_PAUSE_SOFT = 1


def has_foreign_modes() -> bool:
    """Whether work that takes no gradient needs `own_modes`, which costs far more than asking."""
    return torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()


@contextlib.contextmanager
def own_modes(threads: int | None = None) -> Iterator[None]:
    """Gradients on, inference mode and autocast off, and that many threads; then the caller's."""
    with contextlib.ExitStack() as undo:
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            undo.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device, enabled=False))
        if threads not in (None, callers := torch.get_num_threads()):
            undo.callback(torch.set_num_threads, callers)
            torch.set_num_threads(threads or callers)
        yield


# A forked child would wait for ever on OpenMP threads that only its parent has. This ends those of
# the forking thread alone, and both processes start new ones when they next need them.
_pause = getattr(ctypes.CDLL(_C.__file__), "omp_pause_resource_all", None)
if _pause is not None and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=functools.partial(_pause, OMP_PAUSE_SOFT))
