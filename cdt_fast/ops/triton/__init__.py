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
    try:  # a driver may also be a stand-in that takes CPU tensors, to compile or to emulate
        runs_there = driver.active.get_active_torch_device().type == device.type
    except RuntimeError:
        return None
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return driver.active.get_current_target().arch if runs_there else None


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
