"""The Triton kernels, a file an op. Importing this package imports Triton."""

import torch
import triton.language as tl
from triton.runtime import JITFunction, driver

from cdt_fast.ops.triton.action_head import ActionHeadKernels
from cdt_fast.ops.triton.add_norm import AddNormKernels
from cdt_fast.ops.triton.attention import AttentionKernels
from cdt_fast.ops.triton.embed import EmbedKernels
from cdt_fast.ops.triton.layer.launches import LayerKernels
from cdt_fast.ops.triton.optimizer import OptimizerKernels
from cdt_fast.ops.triton.relu import ReluKernels
from cdt_fast.ops.triton.reward_head import RewardHeadKernels

# Triton settles this for the whole process when it is first imported.
INTERPRETED = not isinstance(tl.sum, JITFunction)


def target_capability(device: torch.device) -> int | None:
    """What kernels on `device` are compiled for: 0 in the interpreter, None if they cannot run."""
    if INTERPRETED:
        return 0 if device.type == "cpu" else None
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return 10 * major + minor
    try:  # a driver may be a stand-in that takes CPU tensors, to compile or to emulate
        stands_in = driver.active.get_active_torch_device().type == "cpu"
    except RuntimeError:
        return None
    return driver.active.get_current_target().arch if stands_in else None


class TritonKernels(
    LayerKernels,
    EmbedKernels,
    AttentionKernels,
    ReluKernels,
    AddNormKernels,
    ActionHeadKernels,
    RewardHeadKernels,
    OptimizerKernels,
):
    """All of `ops.kernels.LayerKernels`."""
