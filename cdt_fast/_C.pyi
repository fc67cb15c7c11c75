from collections.abc import Callable
from typing import Any

import numpy as np

HAS_CUDA: bool
SIMD_LEVELS: dict[str, Any]  # slowest first; each has the functions of csrc/cpu/kernels.inc

class Sampler:
    def __init__(
        self,
        fields: list[tuple[float, ...]],
        episode_starts: int,
        episode_rows: int,
        episodes: int,
        first_steps: int,
        lengths: int,
        windows: int,
        context: int,
        /,
    ) -> None: ...
    def on_host(self, seed: int, step: int, /) -> None: ...
    def on_device(self, clock: int, device: int, stream: int, /) -> None: ...

def fill_returns_to_go(
    rewards: np.ndarray, episode_starts: np.ndarray, out: np.ndarray
) -> None: ...
def takes_bf16(library: tuple[int, ...], /) -> bool: ...
def with_threads_asleep(function: Callable[[], Any], /) -> Any: ...
