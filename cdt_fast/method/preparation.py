"""What a variant fits to the log before its first step, and what it is given for that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import Dataset
from cdt_fast.method.networks import Architecture
from cdt_fast.ops.interface import Ops
from cdt_fast.ops.reference import ReferenceOps
from cdt_fast.reporter import SILENT, Reporter

Step = Callable[[], None]
Tensors = dict[str, Tensor]


class Compute(NamedTuple):
    """Where a fit runs. The defaults are plain PyTorch on the CPU."""

    ops: Ops = ReferenceOps()
    device: torch.device = torch.device("cpu")
    record: Callable[[Step], Step] | None = None
    """Returns what replays a step. That really runs a few times, which the caller must undo."""
    workers: int = 1
    """How many threads may each run a fit of their own."""
    verify: Callable[[str, Tensor, Tensor], None] | None = None
    """If the self-check is due: takes a fit's name, its gradients, and plain PyTorch's."""


class Context(NamedTuple):
    data: Dataset
    scaling: Scaling
    settings: Settings
    compute: Compute
    reporter: Reporter = SILENT


class Preparation:
    """This one fits nothing. A step has the tensors in `learner.fitted`; checkpoints keep them."""

    def blank(self, size: Architecture) -> Tensors:
        """The tensors, before they are fitted."""
        return {}

    def fit(self, context: Context, stored: Tensors | None) -> tuple[Tensors, Dataset]:
        """The tensors, or a resumed run's `stored` ones, and the data as windows come from it."""
        return {}, context.data

    def rehearse(self, size: Architecture, settings: Settings, compute: Compute) -> None:
        """Makes each kind of launch that `fit` would, with no data, so that all compile at once."""

    def recipe(self, log: Dataset) -> dict[str, Any]:
        """What the fit takes from the log beyond its fingerprint. A resumed run must agree."""
        return {}
