"""The two ways to feed a GPU. With `graph.py`, this is the code that only a GPU can run."""

import numpy as np
import torch
from torch import Tensor

from cdt_fast import _C
from cdt_fast.config import Settings
from cdt_fast.data.sampler import (
    HostSampler,
    batch_size_in_floats,
    batch_views,
    empty_batch,
    native_sampler,
)
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import Dataset
from cdt_fast.engine.runtime import Runtime
from cdt_fast.engine.uploads import bytes_to_upload, uploaded
from cdt_fast.errors import TrainingError

SLOTS = 8  # how many steps the host may sample ahead of the GPU


class ResidentFeed:
    """The data stays on the GPU, and a kernel inside the step gathers the windows."""

    description = "CUDA sampler, with the data on the GPU"

    def __init__(
        self, data: Dataset, scaling: Scaling, settings: Settings, device: torch.device
    ) -> None:
        self.device = device
        self.batch = empty_batch(scaling.spec, settings, device)
        self.arrays = uploaded(data, device)
        self._shared = {id(getattr(data, name)): copy for name, copy in self.arrays.items()}
        self._alive: list[Tensor] = []
        self._native = native_sampler(data, scaling, self.batch, self._upload)

    def _upload(self, array: np.ndarray) -> int:
        if id(array) in self._shared:
            return self._shared[id(array)].data_ptr()
        self._alive.append(torch.tensor(array, device=self.device))
        return self._alive[-1].data_ptr()

    def stage(self, step: int) -> None:
        """Nothing: the kernel reads the step from the clock."""

    def draw(self, clock: Tensor) -> None:
        stream = torch.cuda.current_stream(self.device).cuda_stream
        try:
            self._native.on_device(clock.data_ptr(), self.device.index, stream)
        except RuntimeError as error:
            raise TrainingError(
                f"the CUDA sampler could not start: {error}. The nvcc that built it may be newer "
                "than this driver. Reinstall cdt_fast with CDT_FAST_CUDA=0 to sample on the CPU."
            ) from error


class StreamingFeed:
    """The C++ sampler fills a ring of pinned buffers, ahead of the steps that are queued."""

    def __init__(
        self, data: Dataset, scaling: Scaling, settings: Settings, device: torch.device, why: str
    ) -> None:
        self.description = f"C++ sampler through pinned buffers, since {why}"
        self._seed = settings.seed
        size = batch_size_in_floats(scaling.spec, settings)
        self._flat = torch.zeros(size, dtype=torch.float32, device=device)
        self.batch = batch_views(self._flat, scaling.spec, settings)
        self._slots = []
        for _ in range(SLOTS):
            pinned = torch.zeros(size, dtype=torch.float32, pin_memory=True)
            sampler = HostSampler(data, scaling, batch_views(pinned, scaling.spec, settings))
            self._slots.append((pinned, sampler, torch.cuda.Event()))

    def stage(self, step: int) -> None:
        pinned, sampler, copied = self._slots[step % SLOTS]
        copied.synchronize()  # the slot's last copy must end before it is refilled
        sampler.fill(self._seed, step)
        # On the steps' own stream, so it runs after the last step and before the next.
        self._flat.copy_(pinned, non_blocking=True)
        copied.record(torch.cuda.current_stream(self._flat.device))

    def draw(self, clock: Tensor) -> None:
        """Nothing: `stage` has queued the copy."""


def gpu_feed(
    data: Dataset, scaling: Scaling, settings: Settings, runtime: Runtime
) -> ResidentFeed | StreamingFeed:
    free_bytes, _ = torch.cuda.mem_get_info(runtime.device)
    if not runtime.graphed:
        why = "the back end is the reference"
    elif not _C.HAS_CUDA:
        why = "cdt_fast was built without nvcc"
    elif bytes_to_upload(data, runtime.device) > free_bytes // 2:
        why = "the data would take over half of the GPU's free memory"
    else:
        return ResidentFeed(data, scaling, settings, runtime.device)
    return StreamingFeed(data, scaling, settings, runtime.device, why)
