"""Which networks the layer kernels take, and how they are launched on each kind of card."""

from typing import NamedTuple

from cdt_fast.ops.interface import TrunkSize
from cdt_fast.ops.triton.launcher import SIXTEEN_BITS

WIDTHS = (16, 32, 64, 128)
MAX_TOKENS = 64
MAX_LAYERS = 16  # a launch's arguments hold a pointer to each tile, in at most 4 KB
# What one program may have, by compute capability. No card since 8.0 has less than the default.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227}
DEFAULT_SHARED_KIB = 99


class Tuning(NamedTuple):
    """Chosen from the compiler's counts of registers; `make gpu-report` times the alternatives."""

    warps: int
    chunk: int
    stages: int = 2


def default_tuning(precision: str) -> Tuning:
    return Tuning(8, 64 if precision in SIXTEEN_BITS else 32)


def token_tile(tokens: int) -> int:
    """Only two sizes, so that acting compiles little while its window fills."""
    return 32 if tokens <= 32 else MAX_TOKENS


def shared_kib(size: TrunkSize, precision: str, capability: int, tuning: Tuning) -> int:
    """What the hungriest kernel takes at most. The compile tests hold this to the compiler's."""
    tile, chunk = token_tile(size.tokens), min(tuning.chunk, size.width)
    # These tensor cores read their operands in shared memory, which takes one more buffer.
    in_place = 90 <= capability < 120
    weights = 2 * (tuning.stages - 1 + in_place) * chunk * size.width
    operands = weights + tile * (size.width + tile + 2 * chunk)
    gradients = 98 if in_place else 64
    return max(-(-operands * (2 if precision in SIXTEEN_BITS else 4) // 1024), gradients)


def obstacle(size: TrunkSize, precision: str, capability: int, tuning: Tuning) -> str | None:
    """What the layer kernels need that this network or card lacks, if anything."""
    if size.heads > 1:
        return "one head"
    if size.width not in WIDTHS:
        return "a width of 16, 32, 64 or 128"
    if size.tokens > MAX_TOKENS:
        return f"a context of at most {MAX_TOKENS // 3}"
    if size.layers > MAX_LAYERS:
        return f"at most {MAX_LAYERS} layers"
    needed = shared_kib(size, precision, capability, tuning)
    if needed > (available := SHARED_KIB.get(capability, DEFAULT_SHARED_KIB)):
        return f"{needed} KiB of shared memory, and this card has {available}"
    return None
