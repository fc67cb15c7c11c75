"""The store: a folder of .npy arrays and a manifest, memory-mapped for sampling."""

import dataclasses
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cdt_fast import _C
from cdt_fast.data.categories import ROLES, Categories, look_alikes, summary
from cdt_fast.data.levels import Levels, level_facts
from cdt_fast.data.termination import Cause, after_lone_done, refined
from cdt_fast.envs.fields import Fields, column_names, listing
from cdt_fast.errors import InputError

VERSION = 3
MANIFEST = "manifest.json"
STEP_ARRAYS = ("returns_to_go", "observations", "actions", "rewards")  # in the batch's order
ARRAYS = (*STEP_ARRAYS, "episode_starts", "end_causes")
VALUES = STEP_ARRAYS[1:]  # those that a source supplies
MOST_LISTED = 32
REMARKS = {
    "ends_from": "episodes are told apart by {}",
    "ordered_by": "the rows were put in order by {}",
    "date_order": "dates are read in the order {}",
    "time_gaps": "{:,} gap(s) in time end an episode",
    "clock_changes": "the clock was put back {:,} time(s), and the rows go on through that",
    "rows_of_doubled_hours": "{:,} row(s) are left out, of an hour that came twice in no order",
    "repeated_rows": "{:,} row(s) repeat others, and are left out",
    "clashing_rows": "{:,} row(s) have the time of another with other values, and are left out",
    "untimed_rows": "{:,} row(s) have no time, and are left out",
    "unit_rows": "{:,} row(s) below the header hold units, and are not steps",
    "held_readings": "bad readings, held at the last good value of their episode: {}",
    "bad_readings": "bad readings: {}",
    "dropped_rows": "{:,} row(s) with a bad reading are left out, and no episode runs across one",
    "closing_rows": "{:,} closing observation(s) have no action, so they are not steps",
    "unused_columns": "not used: {}",
    "unused_sheets": "sheets that were not read: {}",
    "unused_files": "files that are not tables, and were not read: {}",
}
TRUE_ENDS_FROM = {
    "stated": "as the source states",
    "unmarked": "as the source marks no fall or goal",
    "inferred": "as inferred from their lengths and rewards; --true-ends overrules that",
    "--true-ends": "by --true-ends",
}


class DamagedStoreError(InputError):
    pass


class Chunk(NamedTuple):
    """Consecutive steps from a reader or a recorder. An episode may span chunks."""

    observations: np.ndarray  # [N, O]
    actions: np.ndarray  # [N, A]
    rewards: np.ndarray  # [N]
    ends: ArrayLike = ()  # [E]: the row after each episode that ends in it
    causes: ArrayLike = ()  # [E]
    final_observations: np.ndarray | None = None  # [E, O]

    @classmethod
    def episode(cls, observed: Any, actions: Any, rewards: Any, cause: Cause) -> "Chunk":
        """`observed` has one row more than the others."""
        observed, actions, rewards = map(np.array, (observed, actions, rewards))
        return cls(observed[:-1], actions, rewards, [len(rewards)], [cause], observed[-1:])


@dataclass(frozen=True)
class Dataset:
    """A row a step, in the user's units. The arrays are read-only maps of the store."""

    source: str
    observations: np.ndarray  # [N, O] float32
    actions: np.ndarray  # [N, A] float32
    rewards: np.ndarray  # [N] float32
    returns_to_go: np.ndarray  # [N] float32
    episode_starts: np.ndarray  # [episodes + 1] int64, ending with N
    end_causes: np.ndarray  # [episodes] int8: the `Cause` of each end
    manifest: dict[str, Any]
    final_observations: np.ndarray | None = None  # [episodes, O], after the last action; or NaN
    held_out: tuple[int, ...] = ()  # episodes from which no window is drawn
    origin: dict[str, Any] = field(default_factory=dict)  # the `dataset` and `layout` asked for
    first_steps: np.ndarray | None = None  # [episodes]: the time at which each begins, once cut
    # [episodes] int64, from 1: how often each step is drawn
    sampling_weights: np.ndarray | None = None

    def fields(self, role: str) -> Fields:
        """The named parts of the `observation` or `action`; none if it came as one array."""
        return tuple(map(tuple, self.manifest.get(f"{role}_fields", ())))

    def names(self, role: str) -> list[str]:
        return column_names(self.fields(role), getattr(self, f"{role}s").shape[1], role)

    def tables(self, role: str) -> dict[str, np.ndarray]:
        """By field, each array that has the role's columns."""
        tables = {f"{role}s": getattr(self, f"{role}s")}
        if role == "observation" and self.final_observations is not None:
            tables["final_observations"] = self.final_observations
        return tables

    def fingerprint_after(self, change: str) -> str:
        """For a changed copy, since runs on a GPU share their data by its fingerprint."""
        return hashlib.sha256(f"{self.fingerprint} {change}".encode()).hexdigest()

    def categories(self, role: str) -> Categories:
        """Each categorical column's words, which it holds by their index; none if it holds ids."""
        return {x["column"]: tuple(x["words"]) for x in self._categorical(role)}

    def _categorical(self, role: str) -> list[dict[str, Any]]:
        return self.manifest.get(f"{role}_categories", [])

    @property
    def action_levels(self) -> Levels:
        """For each action, its few levels in rising order; none if it is continuous."""
        return tuple(map(tuple, self.manifest["action_levels"]))

    @property
    def terminated(self) -> np.ndarray:
        """[episodes] bool: in a fall or at a goal, and not by a time-out or a cut."""
        return self.end_causes >= Cause.TERMINATED

    @property
    def terminated_early(self) -> np.ndarray:
        return self.terminated & (self.end_causes != Cause.HORIZON)

    @property
    def payout_rows(self) -> np.ndarray:
        """The last rows of truncated episodes whose reward there is for the whole episode."""
        return self.episode_starts[1:][np.isin(self.end_causes, self.manifest["payouts"])] - 1

    @property
    def training_episodes(self) -> np.ndarray:
        return np.delete(np.arange(len(self.episode_starts) - 1), list(self.held_out))

    @property
    def episode_returns(self) -> np.ndarray:
        if self.first_steps is not None:  # a return-to-go reaches past a cut
            return np.add.reduceat(self.rewards, self.episode_starts[:-1], dtype=np.float64)
        return self.returns_to_go[self.episode_starts[:-1]].astype(np.float64)

    @property
    def fingerprint(self) -> str:
        """A hash of the steps and the episodes' bounds, whatever file they came from."""
        return self.manifest["fingerprint"]

    def chunk(self, start: int, stop: int) -> Chunk:
        ended = slice(*np.searchsorted(self.episode_starts[1:], [start, stop], "right"))
        return Chunk(
            *(self.observations[start:stop], self.actions[start:stop], self.rewards[start:stop]),
            self.episode_starts[1:][ended] - start,
            self.end_causes[ended],
            None if self.final_observations is None else self.final_observations[ended],
        )

    def episodes(self) -> Iterator[Chunk]:
        return itertools.starmap(self.chunk, itertools.pairwise(self.episode_starts))

    def within(self, time_limit: int) -> "Dataset":
        """As a simulator with this limit would have recorded it."""
        if np.diff(self.episode_starts).max() > time_limit:
            return self
        causes = np.array(self.end_causes)
        causes[causes == Cause.EARLY] = Cause.TERMINATED
        return dataclasses.replace(self, end_causes=causes)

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
            "true_ends": int(self.terminated.sum()),
            "true_ends_from": self.manifest["true_ends_from"],
            "action_levels": self.action_levels,
            "action_strays": self.manifest.get("action_strays"),
            **{f"{role}_categories": self._categorical(role) for role in ROLES},
            "action_min": self.statistic("actions", "min").tolist(),
            "action_max": self.statistic("actions", "max").tolist(),
            "constant_observations": np.flatnonzero(self.spread("observations") == 0).tolist(),
            "observation_fields": self.fields("observation"),
            "action_fields": self.fields("action"),
            "env": (self.manifest.get("task") or {}).get("env_id"),
            **{
                name: self.manifest.get(name)
                for name in ("reward_column", "time_step", "parts", *REMARKS)
            },
        }

    def how_it_was_read(self) -> list[str]:
        """What the reader took as the reward and as the ends, and all that it left out."""
        facts = self.manifest
        said = [f"the reward is {facts['reward_column']}"] if "reward_column" in facts else []
        if facts.get("time_step"):
            unit = "" if facts.get("times") == "numbers" else " s"
            said.append(f"rows are {facts['time_step']:.4g}{unit} apart")
        for name, text in REMARKS.items():
            if value := facts.get(name):
                if isinstance(value, dict):
                    value = [f"{count:,} in {column}" for column, count in value.items()]
                said.append(text.format(listing(value) if isinstance(value, list) else value))
        for part in facts.get("parts", ()):
            said.append(
                "; ".join([f"{part['steps']:,} steps of {part['source']}", *part["remarks"]])
            )
        return said

    def remarks(self) -> list[str]:
        """All that a user should check before training."""
        said, facts = self.how_it_was_read(), self.manifest
        true = int(self.terminated.sum())
        word = facts["true_ends_from"]
        basis = TRUE_ENDS_FROM["unmarked" if word == "stated" and not true else word]
        said.append(
            f"{true:,} episode(s) terminated and {len(self.terminated) - true:,} timed out or "
            f"were cut, {basis}"
        )
        if paid := len(self.payout_rows):
            said.append(f"{paid:,} of the latter pay out on their last row, which a critic counts")
        for role in ROLES:
            names = self.names(role)
            if found := [summary(names[x["column"]], x) for x in self._categorical(role)]:
                more = f" and {len(found) - MOST_LISTED:,} more" * (len(found) > MOST_LISTED)
                said.append(f"categorical {role}s: {'; '.join(found[:MOST_LISTED])}{more}")
            for i, words in self.categories(role).items():
                if pair := look_alikes(words):
                    said.append(f"in {names[i]}, {pair[0]!r} and {pair[1]!r} count as two words")
        names = self.names("action")
        if few := [
            f"{name} ({', '.join(f'{x:g}' for x in levels)})"
            for name, levels in zip(names, self.action_levels, strict=True)
            if levels
        ]:
            said.append(f"only these levels are taken, unless --continuous-actions: {listing(few)}")
        for i, stray in enumerate(facts.get("action_strays", ())):
            if stray and self.action_levels[i]:
                said.append(
                    f"{stray[0]:,} stray value(s) of {names[i]}, such as {stray[1]:.7g}, are at "
                    "none of its levels"
                )
        return said


def open_store(folder: Path, source: str) -> Dataset:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise InputError(
                f"{folder}: this store has format version {manifest['version']}, and this release "
                f"reads version {VERSION}. Upgrade cdt_fast."
            )
        arrays = {x: np.load(folder / f"{x}.npy", mmap_mode="r") for x in _arrays_of(manifest)}
        _check_layout(arrays, manifest)
        _check_content(folder, arrays, manifest)
        if manifest["version"] < VERSION:
            _migrate(arrays, manifest)
        data = Dataset(source, manifest=manifest, **arrays)
        data.describe()  # it reads every key that a manifest must have
    except InputError:
        raise
    except Exception as error:  # what NumPy raises for a damaged header is not specified
        raise DamagedStoreError(
            f"{folder}: the store is damaged ({error}). Delete that folder, and it is made again."
        ) from error
    return data


def _arrays_of(manifest: dict[str, Any]) -> tuple[str, ...]:
    older = {1: ARRAYS[:-1], 2: (*ARRAYS[:-1], "terminated")}
    optional = ("final_observations",) if manifest.get("has_final_observations") else ()
    return older.get(manifest["version"], ARRAYS) + optional


def _migrate(arrays: dict[str, Any], manifest: dict[str, Any]) -> None:
    """Version 1 kept only where episodes end. Version 2 has levels, and which terminated."""
    starts, rewards = arrays["episode_starts"], arrays["rewards"]
    if manifest["version"] == 1:
        manifest.update(level_facts(arrays["actions"]), true_ends_from="inferred")
        causes = after_lone_done(starts, rewards, manifest["unfinished_steps"])
    else:
        causes = np.where(arrays.pop("terminated"), Cause.TERMINATED, Cause.UNKNOWN)
        causes[-1] = Cause.CUT if manifest["unfinished_steps"] else causes[-1]
    arrays["end_causes"], manifest["payouts"] = refined(causes, starts, rewards, manifest)


def checksum(folder: Path, manifest: dict[str, Any]) -> int:
    """Of the whole store. A CRC, as it is paid at each opening and SHA-256 is much slower."""
    crc = zlib.crc32(json.dumps(manifest | {"checksum": None}, sort_keys=True).encode())
    for name in _arrays_of(manifest):
        with (folder / f"{name}.npy").open("rb") as file:
            while block := file.read(1 << 18):
                crc = zlib.crc32(block, crc)
    return crc


def row_hash(row_shape: tuple[int, ...]) -> "hashlib._Hash":
    return hashlib.sha256(repr(row_shape).encode())


def fingerprint(hashes: Iterable["hashlib._Hash"], starts: np.ndarray) -> str:
    """From the `row_hash` of each of `VALUES`, once it has taken in the rows."""
    return hashlib.sha256(b"".join(x.digest() for x in hashes) + starts.tobytes()).hexdigest()


def returns_to_go(rewards: np.ndarray, starts: np.ndarray) -> np.ndarray:
    returns = np.empty(len(rewards), np.float32)
    _C.fill_returns_to_go(rewards, starts, returns)
    return returns


def _check_content(folder: Path, arrays: dict[str, Any], manifest: dict[str, Any]) -> None:
    if "checksum" in manifest:
        is_whole = checksum(folder, manifest) == manifest["checksum"]
    else:  # the first release wrote none, but its fingerprint covers all except the returns
        starts, hashes = arrays["episode_starts"], [row_hash(arrays[x].shape[1:]) for x in VALUES]
        for name, running in zip(VALUES, hashes, strict=True):
            running.update(arrays[name].data)
        is_whole = fingerprint(hashes, starts) == manifest["fingerprint"] and np.array_equal(
            returns_to_go(arrays["rewards"], starts), arrays["returns_to_go"]
        )
    if not is_whole:
        raise ValueError("its content has changed since it was written")


def _check_layout(arrays: dict[str, Any], manifest: dict[str, Any]) -> None:
    """The samplers follow these arrays with raw pointers."""
    starts = arrays["episode_starts"]
    if starts.dtype != np.int64 or starts.ndim != 1 or len(starts) < 2:
        raise ValueError("episode_starts has the wrong type or shape")
    if starts[0] != 0 or (np.diff(starts) < 1).any():
        raise ValueError("episode_starts does not rise from 0")
    for name, dims in zip(STEP_ARRAYS, (1, 2, 2, 1), strict=True):
        array = arrays[name]
        fits = array.ndim == dims and len(array) == starts[-1] and array.flags.c_contiguous
        if array.dtype != np.float32 or not fits:
            raise ValueError(f"{name} has the wrong type or shape")
    for name, figure in itertools.product(VALUES, ("mean", "std", "min", "max")):
        if np.shape(manifest["statistics"][name][figure]) != (arrays[name][0].size,):
            raise ValueError(f"the statistics do not fit the {name}")
