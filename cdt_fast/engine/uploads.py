"""A dataset's arrays on a device: one copy, for all the runs of a process that train on it."""

import threading
import weakref

import torch
from torch import Tensor

from cdt_fast.data.store import STEP_ARRAYS, Dataset

_copies: weakref.WeakValueDictionary[tuple[str, torch.device, str], Tensor]
_copies = weakref.WeakValueDictionary()
_uploading = threading.Lock()


def uploaded(data: Dataset, device: torch.device) -> dict[str, Tensor]:
    """By name. They stay on the device for as long as some run holds them."""
    arrays = {}
    with _uploading:
        for name in STEP_ARRAYS:
            copy = _copies.get(key := (data.fingerprint, device, name))
            if copy is None:
                copy = _copies[key] = torch.tensor(getattr(data, name), device=device)
            arrays[name] = copy
    return arrays


def bytes_to_upload(data: Dataset, device: torch.device) -> int:
    missing = (name for name in STEP_ARRAYS if (data.fingerprint, device, name) not in _copies)
    return sum(getattr(data, name).nbytes for name in missing)
