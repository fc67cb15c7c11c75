"""Refuses work that cannot fit in memory, before the system kills the process for it."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from cdt_fast.config import Settings
from cdt_fast.engine.runtime import Runtime
from cdt_fast.errors import InputError
from cdt_fast.method.networks import Architecture, weight_shapes
from cdt_fast.method.variants import find_variant

ADVICE = "Lower --batch-size, --context, --width, --layers or --eval-episodes."
# Where each version of cgroups is mounted, its limit's file, and the use that it cannot reclaim.
CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def training_bytes(size: Architecture, settings: Settings, runtime: Runtime) -> int:
    """An estimate of a run's peak, with factors fitted to measured ones."""
    variant = find_variant(settings.variant)
    shapes = [
        x for network in variant.networks.values() for x in weight_shapes(size, network).values()
    ]
    # Values, gradients and moments, and the copies made to record, save and refit. With chunks,
    # also the packed weights and each thread's gradients.
    copies = 14 + runtime.ops.shards if _in_chunks(size, runtime) else 12
    floats = copies * sum(map(math.prod, shapes))
    # The tokens of a step in each pass whose activations are alive at once.
    passes = [len(x.reads) for x in variant.networks.values()] + [2] * variant.conservative
    for kinds in passes:
        kept = _vectors_kept(size, runtime, kinds)
        floats += _pass_floats(size, runtime, settings.batch_size, kinds * size.context, kept)
    return 4 * floats + 48 * settings.steps


def acting_bytes(size: Architecture, episodes: int, runtime: Runtime) -> int:
    has_laps = size.time_steps > 1
    tokens = 3 * (min(size.context, size.time_steps) if has_laps else size.context)
    at_once = min(episodes, runtime.ops.shards) if _in_chunks(size, runtime) else episodes
    waiting = (episodes - at_once) * tokens * (size.observation_dim + size.action_dim)
    floats = _pass_floats(size, runtime, at_once, tokens, kept=12, layers=min(size.layers, 2))
    return 4 * (floats + waiting)


def _in_chunks(size: Architecture, runtime: Runtime) -> bool:
    return runtime.taped and runtime.ops.runs_whole(size.trunk)


def _vectors_kept(size: Architecture, runtime: Runtime, kinds: int) -> float:
    """Of the model's width, for each token of a pass that is trained."""
    if _in_chunks(size, runtime):  # as in `csrc/cpu/chunk.h`, and the result with its gradient
        keys, queried = 1 if size.heads == 1 else 3, size.layers - 1 + 1 / kinds
        padding = 1 + 16 / size.width
        return (1 + keys * size.layers + 7 * queried + 4 / kinds) * padding
    a_layer = 18 if runtime.ops.splits(size.trunk) else 12  # whole layers keep their gradients too
    pooling = 1.4 if runtime.taped else 1  # a tape keeps spare buffers of each size
    return (a_layer * size.layers + 5) * pooling


def _pass_floats(
    size: Architecture, runtime: Runtime, windows: int, tokens: int, kept: float, layers: int = 0
) -> int:
    """`kept` counts the vectors of the model's width that each token needs."""
    # Triton's attention stores no weights, and the last layer has queries for few tokens.
    weights = 0 if runtime.graphed else ((layers or size.layers) - 0.6) * size.heads * tokens
    inputs = size.observation_dim + size.action_dim
    return round(windows * tokens * (kept * size.width + weights + inputs))


def check_fits(needed: int, device: torch.device, advice: str = ADVICE) -> None:
    free, where = free_bytes(device)
    if needed > free:
        raise InputError(
            f"these settings need about {needed / 1e9:,.1f} GB of memory, and "
            f"{max(free, 0) / 1e9:,.1f} GB is free {where}. {advice}"
        )


@contextlib.contextmanager
def refusing_overflow(needed: int, device: torch.device) -> Iterator[None]:
    """For settings near the limit, which the estimate let through."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("allocate memory|out of memory|bad_alloc", str(error)):
            raise
        raise InputError(
            f"these settings need over {needed / 1e9:,.1f} GB of memory, and it ran out "
            f"{free_bytes(device)[1]}. {ADVICE}"
        ) from error


def free_bytes(device: torch.device, root: Path = Path("/")) -> tuple[float, str]:
    """Under the tightest limit, and words for that limit. A system that shows none sets none."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached, f"on {device}"

    def read(path: str | Path, label: str = "") -> float:
        """The number after a line's label; NaN if there is none, as for "max" or "unlimited"."""
        found = re.search(rf"^{label}:?[ \t]*(\d+)( kB)?", _text(root / path), re.MULTILINE)
        return int(found[1]) * (1024 if found[2] else 1) if found else math.nan

    system = read("proc/meminfo", "MemAvailable") + read("proc/meminfo", "SwapFree")
    rooms = [(system, "on this machine")]
    for limit, use, option in (("address space", "VmSize", "v"), ("data size", "VmData", "d")):
        room = read("proc/self/limits", f"Max {limit}") - read("proc/self/status", use)
        rooms.append((room, f"under this process's limit (ulimit -{option})"))
    groups = re.findall(r"^\d+:(|memory):/(.*)", _text(root / "proc/self/cgroup"), re.MULTILINE)
    for controller, group in groups:
        mount, limit, use = CGROUPS[controller]
        for folder in (mount / x for x in (Path(group), *Path(group).parents)):
            room = read(folder / limit) - read(folder / "memory.stat", use)
            rooms.append((room, "under this container's or job's limit"))
    return min((x for x in rooms if not math.isnan(x[0])), default=(math.inf, "on this machine"))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
