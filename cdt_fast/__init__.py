"""A fast training engine for the Conservative Decision Transformer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cdt_fast.acting.policy import Policy
    from cdt_fast.config import TrainConfig
    from cdt_fast.data.sources import load_dataset
    from cdt_fast.errors import CdtError
    from cdt_fast.training.trainer import Trainer

__all__ = ["CdtError", "Policy", "TrainConfig", "Trainer", "load_dataset"]

# Imported on first use: `--help` needs no torch, and a deployed policy no trainer.
_HOMES = {
    "CdtError": "errors",
    "Policy": "acting.policy",
    "TrainConfig": "config",
    "Trainer": "training.trainer",
    "load_dataset": "data.sources",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cdt_fast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cdt_fast.{_HOMES[name]}"), name)
