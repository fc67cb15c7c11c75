"""A fast training engine for the Conservative Decision Transformer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cdt_fast.acting.policy import Policy
    from cdt_fast.config import TrainConfig
    from cdt_fast.data.sources import load_dataset
    from cdt_fast.errors import CdtError
    from cdt_fast.method.cdt_v import CDTV
    from cdt_fast.method.declaration import Network, Variant
    from cdt_fast.method.variants import BC, CDT, DT, DTCR, DTR
    from cdt_fast.study.report.write import report
    from cdt_fast.study.sweep.launch import sweep
    from cdt_fast.training.judging import judge
    from cdt_fast.training.listeners import Listener
    from cdt_fast.training.scoring import evaluate
    from cdt_fast.training.trainer import Trainer

__all__ = [
    "BC",
    "CDT",
    "CDTV",
    "DT",
    "DTCR",
    "DTR",
    "CdtError",
    "Listener",
    "Network",
    "Policy",
    "TrainConfig",
    "Trainer",
    "Variant",
    "evaluate",
    "judge",
    "load_dataset",
    "report",
    "sweep",
]

# Imported on first use: `--help` needs no torch, and a deployed policy no trainer.
_HOMES = {
    "CdtError": "errors",
    "Policy": "acting.policy",
    "TrainConfig": "config",
    "Trainer": "training.trainer",
    "Listener": "training.listeners",
    "evaluate": "training.scoring",
    "judge": "training.judging",
    "load_dataset": "data.sources",
    "report": "study.report.write",
    "sweep": "study.sweep.launch",
    **dict.fromkeys(("Network", "Variant"), "method.declaration"),
    **dict.fromkeys(("BC", "CDT", "CDTV", "DT", "DTCR", "DTR"), "method.variants"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cdt_fast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cdt_fast.{_HOMES[name]}"), name)
