"""HDF5 files: flat ones from D4RL and d3rlpy 1, and episodes from d3rlpy 2 and robomimic."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.arrays import read_arrays
from cdt_fast.data.readers.names import by_number
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError

MAX_DEPTH = 8  # groups can link to themselves


def read(path: Path, reading: Reading) -> Iterator[Chunk]:
    try:
        with h5py.File(path, "r") as file:
            if "episode_0" in file and path.name == "main_data.hdf5":
                raise InputError(f"{path}: this is part of a Minari dataset. Name its folder.")
            discrete = file.get("discrete_action")  # d3rlpy 1 says so itself
            is_marked = isinstance(discrete, h5py.Dataset) and discrete.shape == () and discrete[()]
            episodes = _d3rlpy_episodes(path, file) if "num_episodes" in file else []
            if episodes and "actions" in episodes[0][1]:  # d3rlpy 2 keeps their type
                is_marked = _open(f"{path}: actions", episodes[0][1]["actions"]).dtype.kind in "iu"
            if is_marked and not reading.layout.continuous_actions:
                reading.categorical.stated.add("actions")

            if not episodes and "observations" not in file:
                episodes = _episode_groups(file.get("data")) or _episode_groups(file)
            for name, members in episodes:
                reading.meta.parts_are, reading.flags_end_episodes = "episodes", False
                yield from read_arrays(f"{path}, {name}", members, reading, True, _open)
            if not episodes:
                yield from read_arrays(str(path), _members(file), reading, False, _open)
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path}: the file is cut off or damaged ({error}). Download or save it again."
        ) from error


# Each array as its group and name there, since an open one costs memory.
Members = dict[str, tuple[h5py.Group, str]]


def _members(group: h5py.Group, prefix: str = "") -> Members:
    members: Members = {}
    for name in sorted(group):
        is_own = isinstance(group.get(name, getlink=True), h5py.HardLink)
        is_group = is_own and group.get(name, getclass=True) is h5py.Group
        if is_group and prefix.count("/") < MAX_DEPTH:
            members |= _members(group[name], f"{prefix}{name}/")
        else:
            members[prefix + name] = group, name
    return members


def _open(place: str, member: Any) -> h5py.Dataset:
    group, name = member
    array = None if isinstance(group.get(name, getlink=True), h5py.ExternalLink) else group[name]
    if array is not None and not isinstance(array, h5py.Dataset):
        raise InputError(f"{place} must be an array of numbers with a row a step.")
    if array is None or array.file != group.file or array.external or array.is_virtual:
        # The cache could not tell when that other file changes.
        raise InputError(f"{place} is kept in another file. Save it in this one.")
    return array


def _d3rlpy_episodes(path: Path, file: h5py.File) -> list[tuple[str, Members]]:
    """`observations_3` is episode 3's, and `observations_3_1` the second part of its tuple."""
    episodes: dict[int, Members] = collections.defaultdict(dict)
    for name in file:
        if match := re.fullmatch(
            r"(observations|actions|rewards|terminated)_(\d+)(?:_(\d+))?", name
        ):
            key = match[1] if match[3] is None else f"{match[1]}/{match[3]}"
            episodes[int(match[2])][key] = file, name
    if episodes and sorted(episodes) != list(range(int(file["num_episodes"][()]))):
        raise InputError(
            f"{path}: num_episodes is {file['num_episodes'][()]}, but {len(episodes):,} episodes "
            "are there. Save the file again."
        )
    return [(f"episode {number} (from 0)", episodes[number]) for number in sorted(episodes)]


def _episode_groups(parent: Any) -> list[tuple[str, Members]]:
    """`demo_3` and the like, as robomimic has them, and any other group with the same arrays."""
    if not isinstance(parent, h5py.Group):
        return []
    groups = {
        name: x
        for name in sorted(parent, key=by_number)
        if isinstance(x := parent.get(name), h5py.Group)
    }
    numbered = {x for x in groups if re.fullmatch(r"(demo|ep|episode|traj|trajectory)_?\d+", x)}
    keys = set(groups[min(numbered)]) if numbered else None
    return [(name, _members(x)) for name, x in groups.items() if name in numbered or set(x) == keys]
