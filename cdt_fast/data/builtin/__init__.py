"""Built-in data: MuJoCo steps from the policies that ship in this folder, and small tasks."""

import dataclasses
import hashlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cdt_fast.config import within_limits
from cdt_fast.data.builtin.behaviour import load_behaviour
from cdt_fast.data.builtin.recorder import SEED, record
from cdt_fast.data.cache import cached_store
from cdt_fast.data.store import Chunk, Dataset
from cdt_fast.data.termination import Cause
from cdt_fast.envs.simulators import simulator_name
from cdt_fast.envs.tasks import PAPER_TASKS, Task, find_task
from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter

# Each set's snapshots, which record equal shares of it in this order.
SETS = {
    "medium": ("medium",),
    "medium-replay": (*(f"replay{i}" for i in range(6)), "medium"),
    "medium-expert": ("medium", "expert"),
}
# As D4RL's sets, to the nearest 100,000.
REPLAY_STEPS = {"hopper": 400_000, "halfcheetah": 200_000, "walker2d": 300_000}
STEPS_A_SNAPSHOT = 1_000_000
# Each has its task and its size, and a module of its name in this folder that records it.
SMALL_SETS = {
    "dosing": ("cdt_fast/Dosing-v0", 200_000),
    "process": ("cdt_fast/Process-v0", 100_000),
    "maze": ("cdt_fast/Maze-v0", 100_000),
    "pendulum": ("Pendulum-v1", 100_000),
    "cartpole": ("CartPole-v1", 100_000),
    "acrobot": ("Acrobot-v1", 200_000),
}
DISCRETE_SETS = "cartpole", "acrobot"


def builtin_name(source: str, env: str | None) -> str:
    if source.removeprefix("builtin:") in SMALL_SETS:
        return f"{source} (simulated by cdt_fast)"
    return f"{source} for {env} (recorded in MuJoCo by cdt_fast, not D4RL)"


def load_builtin(quality: str, env: str | None, steps: int | None, reporter: Reporter) -> Dataset:
    if quality in SMALL_SETS:
        return _small(quality, steps)
    if quality not in SETS:
        names = ", ".join(f"builtin:{name}" for name in (*SETS, *SMALL_SETS))
        raise InputError(f"there is no dataset builtin:{quality}. The built-in ones are {names}.")
    task = None if env is None else find_task(env)
    if task is None or task.name not in PAPER_TASKS:
        raise InputError(
            f"builtin:{quality} needs --env to be one of {', '.join(PAPER_TASKS)}. "
            "For anything else, name a file with --dataset."
        )
    if steps is None:
        replay = quality == "medium-replay"
        steps = REPLAY_STEPS[task.name] if replay else STEPS_A_SNAPSHOT * len(SETS[quality])
    return _recorded(task, quality, within_limits("dataset_steps", steps), reporter)


def _small(name: str, asked: int | None) -> Dataset:
    env_id, usual = SMALL_SETS[name]
    steps = within_limits("dataset_steps", usual if asked is None else asked)

    def read() -> Iterator[Chunk]:  # the import of Gymnasium is spared once the set is cached
        return getattr(importlib.import_module(f"{__name__}.{name}"), f"record_{name}")(steps)

    source = builtin_name(f"builtin:{name}", None)
    choices = {0: ()} if name in DISCRETE_SETS else {}
    facts = {"task": {"env_id": env_id}, "action_categories": choices}
    return cached_store(f"{name}-v0-{steps}", source, read, facts)


def _recorded(task: Task, quality: str, steps: int, reporter: Reporter) -> Dataset:
    path = Path(__file__).with_name(f"{task.name}.safetensors")
    behaviours = [load_behaviour(path, snapshot) for snapshot in SETS[quality]]
    shares = np.diff(steps * np.arange(len(behaviours) + 1) // len(behaviours)).tolist()

    def read() -> Iterator[Chunk]:
        for part, (behaviour, share) in enumerate(zip(behaviours, shares, strict=True)):
            if share and (quality, part) == ("medium-expert", 0):
                yield from _recorded(task, "medium", share, reporter).episodes()
            else:
                yield from record(task, behaviour, share, reporter, SEED + 1_000 * part)

    recipe = "".join(behaviour.fingerprint for behaviour in behaviours) + simulator_name(task)
    key = f"{task.name}-{quality}-{steps}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    facts = {"task": {"env_id": task.env_id}, "true_ends_from": "stated"}
    data = cached_store(key, builtin_name(f"builtin:{quality}", task.name), read, facts)
    return data if "task" in data.manifest else _migrated(data, task.horizon, shares, facts)


def _migrated(data: Dataset, horizon: int, shares: list[int], facts: dict[str, Any]) -> Dataset:
    """Recordings in stores before version 3 state neither their task nor their falls."""
    starts = data.episode_starts
    early = np.where(np.isin(starts[1:], np.cumsum(shares)), Cause.CUT, Cause.TERMINATED)
    causes = np.where(np.diff(starts) < horizon, early, Cause.TIMEOUT).astype(np.int8)
    return dataclasses.replace(data, end_causes=causes, manifest=data.manifest | facts)
