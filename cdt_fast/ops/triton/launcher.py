"""What the Triton kernels' launch code shares."""

from typing import Any

import torch
import triton
from torch import Tensor

from cdt_fast.ops.interface import Dropout, Weight

TILE = 4096  # elements that a row-wise program holds at once: 16 for each thread
WARPS = 8
# fp16 is for tests: Triton's interpreter is right in it, and silently wrong in bf16.
SIXTEEN_BITS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def block(size: int) -> int:
    """The tile side that covers `size`; `tl.dot` needs at least 16."""
    return max(16, triton.next_power_of_2(size))


def dropout_args(dropout: Dropout) -> dict[str, Any]:
    return {
        "clock": dropout.clock if dropout.rate else None,
        "site": dropout.site,
        "THRESHOLD": dropout.threshold if dropout.rate else 0,
        "GAIN": dropout.gain,
    }


def shard_stride(weight: Weight) -> int:
    """The same for all vectors of a network, since they share one buffer."""
    return 0 if weight.grad is None else weight.grad.stride(0)


class Launcher:
    def __init__(self, device: torch.device, precision: str, shards: int) -> None:
        self.device, self.shards = device, shards
        self.operand_type = SIXTEEN_BITS.get(precision, torch.float32)
        # Of float32 operands. The embedding's stay float32 in the 16-bit precisions too.
        self.dot_precision = "ieee" if precision == "fp32" else "tf32"
        # Loops are a few turns long, so pipelining them would only cost shared memory.
        self.launch_options = {"num_warps": WARPS, "num_stages": 1, "enable_fp_fusion": True}

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        return out.addmm_(a, b) if add and out is not None else torch.mm(a, b, out=out)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        kernel[grid](*args, **self.launch_options | options)

    def row_tiles(self, rows: int, width: int, min_rows: int = 1) -> tuple[int, dict[str, int]]:
        """Whole rows cut into tiles: their number, and the sizes that a kernel takes."""
        columns = block(width)
        tile_rows = max(min_rows, TILE // columns)
        return triton.cdiv(rows, tile_rows), {"WIDTH": width, "ROWS": tile_rows, "COLS": columns}

    def turns(self, tiles: int) -> int:
        """How many tiles each shard's program walks through."""
        return triton.cdiv(tiles, self.shards)
