"""How each step's windows reach the device that trains."""

from typing import Protocol

from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import Dataset
from cdt_fast.engine.gpu_feeds import gpu_feed
from cdt_fast.engine.runtime import Runtime
from cdt_fast.ops.cpu import tape
from cdt_fast.ops.interface import Batch


class Feed(Protocol):
    batch: Batch
    description: str

    def stage(self, step: int) -> None:
        """The host's work before a step, outside any graph."""

    def draw(self, clock: Tensor) -> None:
        """The device's work, inside the step."""


class CpuFeed:
    description = "C++ sampler"

    def __init__(self, data: Dataset, scaling: Scaling, settings: Settings) -> None:
        self.batch = empty_batch(scaling.spec, settings)
        self._sampler = HostSampler(data, scaling, self.batch)

    def stage(self, step: int) -> None:
        """Nothing: the host is the device."""

    def draw(self, clock: Tensor) -> None:
        tape.run(lambda: self._sampler.fill(*clock.tolist()))


def choose_feed(data: Dataset, scaling: Scaling, settings: Settings, runtime: Runtime) -> Feed:
    if runtime.device.type == "cuda":
        return gpu_feed(data, scaling, settings, runtime)
    return CpuFeed(data, scaling, settings)
