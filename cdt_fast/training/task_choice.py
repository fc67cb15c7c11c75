"""The task to evaluate in, from what the user named and what the dataset or the policy knows."""

import dataclasses
from typing import Any

import numpy as np

from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.config import Env
from cdt_fast.data.store import Dataset
from cdt_fast.envs.tasks import Task, find_task, task_from_flag
from cdt_fast.errors import InputError


def match_task(
    flag: Env | None, named: Task | None, data: Dataset
) -> tuple[Task | None, list[str]]:
    """The task, if there is one, and notes for the user. `named` is what `flag` stands for."""
    recorded, task, notes = data.manifest.get("task"), named, []
    if recorded is not None and not callable(flag):  # a function has no id to hold against it
        env_id, (own, obstacle) = recorded["env_id"], _recorded_task(recorded)
        # A short name such as walker2d leaves the version to the dataset.
        is_family = flag is not None and flag.lower() == env_id.split("-v")[0].lower()
        if own is None:
            if is_family and named is not None:
                raise InputError(
                    f"{data.source} was recorded in {env_id}, {obstacle}. Leave out --env, or give "
                    "a full id to evaluate there all the same."
                )
            outcome = (
                "so there are no rollouts" if named is None else f"and {named.env_id} stands in"
            )
            notes.append(f"the data was recorded in {env_id}, {obstacle}, {outcome}")
        elif named is None or is_family or named.env_id == own.env_id:
            task = own
        else:
            raise InputError(
                f"{data.source} was recorded in {env_id}, not {named.env_id}. Leave out --env."
            )
    if task is None:
        return None, notes
    dims = data.observations.shape[1], data.actions.shape[1]
    task = task.fitted(data.source, *dims, data.fields("observation"))
    if not task.horizon:
        task = dataclasses.replace(task, horizon=int(np.diff(data.episode_starts).max()))
        notes.append(f"{task.env_id} has no time limit, so episodes stop at {task.horizon:,} steps")
    return task, notes


def _recorded_task(recorded: dict[str, Any]) -> tuple[Task | None, str]:
    """The task as it was recorded, or why it cannot be had."""
    try:
        task = find_task(recorded["env_id"])
    except InputError:
        return None, "which is not installed"
    if changes := recorded.get("wrappers", []) + _changed_arguments(task, recorded):
        # Passing them on would let a file choose what is imported or opened.
        return None, f"changed by {', '.join(changes)}"
    references = recorded.get("reference_returns")
    return dataclasses.replace(
        task,
        horizon=recorded.get("horizon") or task.horizon,
        reference_returns=tuple(references) if references else task.reference_returns,
    ), ""


def _changed_arguments(task: Task, recorded: dict[str, Any]) -> list[str]:
    arguments = {k: x for k, x in recorded.get("arguments", {}).items() if k != "render_mode"}
    if not arguments:
        return []
    import gymnasium

    registered = gymnasium.registry[task.env_id].kwargs
    return [f"{name}={x!r}" for name, x in arguments.items() if registered.get(name, ...) != x]


def task_of_policy(what: str, contents: PolicyFile, flag: Env | None) -> Task:
    """The task that a saved policy was evaluated in, or the one that `--env` names."""
    if flag is not None:
        task = task_from_flag(flag)
    elif contents.env is not None:
        task = find_task(contents.env)
    else:
        raise InputError(
            f"{what} was trained with no task that has an id. Name one with --env, or judge it "
            "from logs with --dataset."
        )
    size, (seen, done) = contents.size, contents.spec
    task = task.fitted(what, seen.width, done.width, seen.fields)
    if task.action_form != done.form:
        raise InputError(
            f"{what} gives actions for a {done.form} space, but {task.env_id} has a "
            f"{task.action_form} one. Train with that --env."
        )
    if task.env_id == contents.env:
        references = contents.reference_returns or task.reference_returns
        task = dataclasses.replace(
            task, reference_returns=references, horizon=contents.horizon or task.horizon
        )
    longest = max(size.time_steps, contents.longest_episode)
    return dataclasses.replace(task, horizon=task.horizon or longest)
