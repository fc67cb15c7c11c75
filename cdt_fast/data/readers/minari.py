"""Minari datasets, through the minari package."""

import contextlib
import json
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
from filelock import FileLock

from cdt_fast.data.download_errors import root_cause
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.arrays import read_episodes
from cdt_fast.data.store import Chunk
from cdt_fast.envs.fields import leaves
from cdt_fast.envs.tasks import is_discrete
from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter

METADATA = "metadata.json"


def find(name: str, reporter: Reporter) -> Path:
    """The folder of the dataset with this id, downloaded if it is not there or not whole."""
    from minari.storage.datasets_root_dir import get_dataset_path

    if not re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name):
        raise InputError(f"minari:{name}: an id looks like minari:mujoco/walker2d/medium-v0.")
    folder = get_dataset_path(name)
    if not _is_whole(folder / "data"):
        with FileLock(get_dataset_path() / ".cdt_fast.lock"):
            if not _is_whole(folder / "data"):  # another process may have been fetching it
                _download(name, folder, reporter)
    return folder


def _is_whole(data: Path) -> bool:
    """A download brings whole files, in any order. HDF5 also notices that it was cut off."""
    try:
        metadata = json.loads((data / METADATA).read_bytes())
        if (ending := metadata.get("data_format", "hdf5")) == "hdf5":
            h5py.File(data / "main_data.hdf5", locking=False).close()
            return True
        episodes = (data / str(i) for i in range(metadata["total_episodes"]))
        return all((x / METADATA).is_file() and any(x.glob(f"*.{ending}")) for x in episodes)
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _download(name: str, folder: Path, reporter: Reporter) -> None:
    """Minari skips a folder that exists. What is there may be the user's own, so it is kept."""
    import minari

    state, aside = "not", folder.with_name(f".{folder.name}.damaged-{time.time_ns()}")
    if folder.exists():
        state = "cut off or damaged"
        reporter.line(f"{folder} is {state}; moving it to {aside.name}")
        folder.rename(aside)
    reporter.line(f"downloading minari:{name} to {folder}")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            minari.download_dataset(name)
        if not _is_whole(folder / "data"):
            raise FileNotFoundError("not all of its files came")
    except Exception as error:  # each of Minari's remotes has errors of its own
        raise InputError(
            f"minari:{name} is {state} in {folder}, and could not be downloaded "
            f"({root_cause(error)}). Check the id, or copy the dataset's folder there."
        ) from error
    finally:
        if aside.exists() and not _is_whole(folder / "data"):
            shutil.rmtree(folder, ignore_errors=True)
            aside.rename(folder)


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
        spaces = {"observations": storage.observation_space}
        if not reading.layout.continuous_actions:
            spaces["actions"] = storage.action_space
        reading.categorical.stated.update(
            name for name, space in leaves(_without_tuples(spaces)) if is_discrete(space)
        )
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
    tree = getattr(tree, "spaces", tree)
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
