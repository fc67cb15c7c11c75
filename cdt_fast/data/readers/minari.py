"""Minari datasets, through the minari package."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.arrays import read_episodes
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter

METADATA = "metadata.json"


def find(name: str, reporter: Reporter) -> Path:
    """The folder of the dataset with this id, downloaded if it is not there."""
    import minari
    from minari.storage.datasets_root_dir import get_dataset_path

    if not re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name):
        raise InputError(f"minari:{name}: an id looks like minari:mujoco/walker2d/medium-v0.")
    folder = get_dataset_path(name)
    if not folder.exists():
        reporter.line(f"downloading minari:{name} to {folder}")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                minari.download_dataset(name)
        except Exception as error:  # each of Minari's remotes has errors of its own
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(
                f"minari:{name} is not in {folder}, and could not be downloaded ({cause}). Check "
                "the id, or copy the dataset's folder there."
            ) from error
    return folder


def read(folder: Path, reading: Reading) -> Iterator[Chunk]:
    """`folder` is the dataset's `data` folder."""
    from minari.dataset.minari_storage import MinariStorage

    try:
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would make the environment to learn them, importing whatever the file names.
            raise InputError(
                f"{folder / METADATA}: it has no observation_space or action_space. Save the "
                "dataset again with both."
            )
        reading.facts["task"] = _task(metadata)
        storage = MinariStorage.read(folder)
        episodes = storage.get_episodes(range(storage.total_episodes))
        yield from read_episodes(str(folder), map(_without_tuples, episodes), reading)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AssertionError, AttributeError) as error:
        raise InputError(
            f"{folder}: the Minari dataset is cut off or damaged ({error!r}). Delete it and "
            "download it again."
        ) from error


def _without_tuples(tree: Any) -> Any:
    """The parts of a Tuple space get their positions as keys."""
    if isinstance(tree, tuple | dict):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {key: _without_tuples(value) for key, value in items}
    return tree


def _task(metadata: dict[str, Any]) -> dict[str, Any] | None:
    """Only facts: the spec's entry point and wrappers are never imported."""
    text = metadata.get("eval_env_spec") or metadata.get("env_spec")
    if text is None:
        return None
    spec = json.loads(text)
    horizon, references = spec.get("max_episode_steps"), None
    if metadata.get("ref_min_score") is not None and metadata.get("ref_max_score") is not None:
        low, high = float(metadata["ref_min_score"]), float(metadata["ref_max_score"])
        references = [low, high] if low < high else None
    return {
        "env_id": str(spec["id"]),
        "horizon": int(horizon) if horizon else None,
        "arguments": dict(spec.get("kwargs") or {}),
        "wrappers": [str(wrapper["name"]) for wrapper in spec.get("additional_wrappers") or ()],
        "reference_returns": references,
    }
