"""The store: a folder of .npy arrays and a manifest, memory-mapped for sampling."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdt_fast.errors import InputError
from cdt_fast.fields import Fields

VERSION = 1
MANIFEST = "manifest.json"
STEP_ARRAYS = ("returns_to_go", "observations", "actions", "rewards")  # in the batch's order


class Chunk(NamedTuple):
    """Consecutive steps from a reader. An episode may span chunks."""

    observations: np.ndarray  # [N, O]
    actions: np.ndarray  # [N, A]
    rewards: np.ndarray  # [N]
    ends: np.ndarray  # [N] bool: the last step of an episode, however it ended


@dataclass(frozen=True)
class Dataset:
    """A row a step, in the user's units. The arrays are read-only maps of the store."""

    source: str
    observations: np.ndarray  # [N, O] float32
    actions: np.ndarray  # [N, A] float32
    rewards: np.ndarray  # [N] float32
    returns_to_go: np.ndarray  # [N] float32
    episode_starts: np.ndarray  # [episodes + 1] int64, ending with N
    manifest: dict[str, Any]
    held_out: tuple[int, ...] = ()  # episodes from which no window is drawn

    def fields(self, role: str) -> Fields:
        """The named parts of the `observation` or `action`; none if it came as one array."""
        return tuple(map(tuple, self.manifest.get(f"{role}_fields", ())))

    @property
    def episode_returns(self) -> np.ndarray:
        return self.returns_to_go[self.episode_starts[:-1]].astype(np.float64)

    @property
    def fingerprint(self) -> str:
        """A hash of the steps and the episodes' bounds, whatever file they came from."""
        return self.manifest["fingerprint"]

    def episodes(self) -> Iterator[Chunk]:
        for start, end in itertools.pairwise(self.episode_starts):
            arrays = (x[start:end] for x in (self.observations, self.actions, self.rewards))
            yield Chunk._make([*arrays, np.arange(start, end) == end - 1])

    def statistic(self, array: str, name: str) -> np.ndarray:
        """The `mean`, `std`, `min` or `max` of each column of an array."""
        return np.array(self.manifest["statistics"][array][name], np.float32)

    def spread(self, array: str) -> np.ndarray:
        """Each column's deviation, or 0 if it moves by no more than float32's rounding."""
        mean, std, low, high = (self.statistic(array, x) for x in ("mean", "std", "min", "max"))
        return np.where(high - low > 4 * np.spacing(np.abs(mean)), std, np.float32(0))

    def describe(self) -> dict[str, Any]:
        returns, lengths = self.episode_returns, np.diff(self.episode_starts)
        return {
            "source": self.source,
            "steps": len(self.rewards),
            "episodes": len(returns),
            "observation_dim": self.observations.shape[1],
            "action_dim": self.actions.shape[1],
            "return_min": float(returns.min()),
            "return_mean": float(returns.mean()),
            "return_max": float(returns.max()),
            "return_std": float(returns.std()),
            "return_quartiles": np.percentile(returns, [25, 50, 75]).tolist(),
            "length_min": int(lengths.min()),
            "length_mean": float(lengths.mean()),
            "length_max": int(lengths.max()),
            "unfinished_steps": self.manifest["unfinished_steps"],
            "action_min": self.statistic("actions", "min").tolist(),
            "action_max": self.statistic("actions", "max").tolist(),
            "constant_observations": np.flatnonzero(self.spread("observations") == 0).tolist(),
            "observation_fields": self.fields("observation"),
            "action_fields": self.fields("action"),
            "env": (self.manifest.get("task") or {}).get("env_id"),
        }


def open_store(folder: Path, source: str) -> Dataset:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] != VERSION:
            raise InputError(
                f"{folder}: this store has format version {manifest['version']}, and this release "
                f"reads version {VERSION}. Upgrade cdt_fast."
            )
        names = (*STEP_ARRAYS, "episode_starts")
        arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in names}
        data = Dataset(source, manifest=manifest, **arrays)
        _check_layout(data)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, TypeError) as error:
        raise InputError(
            f"{folder}: the store is damaged ({error}). Delete that folder, and it is made again."
        ) from error
    return data


def _check_layout(data: Dataset) -> None:
    """The samplers follow these arrays with raw pointers."""
    starts = data.episode_starts
    if starts.dtype != np.int64 or starts.ndim != 1 or len(starts) < 2:
        raise ValueError("episode_starts has the wrong type or shape")
    if starts[0] != 0 or (np.diff(starts) < 1).any():
        raise ValueError("episode_starts does not rise from 0")
    for name, dims in zip(STEP_ARRAYS, (1, 2, 2, 1), strict=True):
        array = getattr(data, name)
        fits = array.ndim == dims and len(array) == starts[-1] and array.flags.c_contiguous
        if array.dtype != np.float32 or not fits:
            raise ValueError(f"{name} has the wrong type or shape")
