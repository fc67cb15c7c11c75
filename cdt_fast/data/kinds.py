"""Decides which of a log's columns are choices, and what their options are."""

import numpy as np

from cdt_fast.data.spec import Choice, Space, Spec
from cdt_fast.data.store import Dataset
from cdt_fast.envs.tasks import Task
from cdt_fast.errors import InputError

MOST_DIMS = {"observation": 4_096, "action": 256}  # of a network's vector
LARGEST_ID = 32  # larger whole numbers with no levels are amounts, like a valve in whole percent
# A combination is ruled out if the log never has it, where chance would give it this often.
EXPECTED_BY_CHANCE = 20
SAMPLED_ROWS, BLOCK_ROWS = 50_000, 1 << 18


def find_spec(data: Dataset, task: Task | None) -> Spec:
    """All but the actions' levels, which depend on their bounds."""
    form = task.action_form if task else "box"
    readings = {*data.categories("observation"), *(task.categorical if task else ())}
    actions = {*data.categories("action"), *range(data.actions.shape[1] * (form != "box"))}
    if task is not None and form != "box":
        _check_ids(data, task)
    groups = [[i] for i in sorted(actions)]
    if not (data.origin.get("layout", {}).get("continuous_actions") or (task and task.is_papers)):
        groups = _action_groups(data, actions, task)
    return Spec(
        _space(data, "observation", [[i] for i in sorted(readings)]),
        _space(data, "action", groups, form),
    )


def logged_choice(data: Dataset, role: str, columns: list[int]) -> Choice:
    """With the options that the log has. A stray value among an actuator's levels is none."""
    options = _distinct(getattr(data, f"{role}s"), columns)
    for place, i in enumerate(columns):
        if role == "action" and i not in data.categories(role) and data.action_levels[i]:
            options = options[np.isin(options[:, place], data.action_levels[i])]
    return Choice(tuple(columns), tuple(map(tuple, options.tolist())))


def _space(data: Dataset, role: str, groups: list[list[int]], form: str = "box") -> Space:
    array, categories = getattr(data, f"{role}s"), data.categories(role)
    choices = [logged_choice(data, role, columns) for columns in groups]
    words = tuple(categories.get(i, ()) for i in range(array.shape[1]))
    space = Space(
        array.shape[1], data.fields(role), (), tuple(choices), words if any(words) else (), form
    )
    if space.dim > MOST_DIMS[role]:
        widest = max(choices, key=lambda choice: len(choice.options))
        raise InputError(
            f"{data.source}: {space.names(role)[widest.columns[0]]} has {len(widest.options):,} "
            f"different values, and a policy takes at most {MOST_DIMS[role]:,} options and amounts "
            f"among its {role}s. Group its values, or leave it out of --categorical-columns."
        )
    return space


def _action_groups(data: Dataset, declared: set[int], task: Task | None) -> list[list[int]]:
    """Whole numbers may be ids, and a choice is right whether they are or not."""
    sample = np.array(data.actions[:: len(data.actions) // SAMPLED_ROWS + 1])
    low, high = (data.statistic("actions", x) for x in ("min", "max"))
    inside = np.ones(len(low), bool)
    if task is not None:  # an option beyond the task's bounds would be clipped to none of them
        bounds = np.array([task.action_low, task.action_high], np.float32)
        inside = (low >= bounds[0]) & (high <= bounds[1])
    values, ids = {}, set(declared)
    for i, levels in enumerate(data.action_levels):
        is_small = low[i] in (-1, 0, 1) and high[i] <= LARGEST_ID and not (sample[:, i] % 1).any()
        if i in declared or (inside[i] and (levels or is_small)):
            values[i] = np.array(levels) if levels else _distinct(data.actions, [i])[:, 0]
            if len(values[i]) > 2 and not (values[i] % 1).any():
                ids.add(i)
    few = {i: x for i, x in values.items() if i in ids or data.action_levels[i]}
    few = {i: x for i, x in few.items() if len(x) <= MOST_DIMS["action"]}
    groups = [x for x in _linked(sample, few) if len(x) > 1]
    groups = [x for x in groups if len(_distinct(data.actions, x)) <= max(len(x) + 1, 64)]
    return sorted(groups + [[i] for i in ids.difference(*groups)])


def _linked(sample: np.ndarray, values: dict[int, np.ndarray]) -> list[list[int]]:
    """Columns in groups, such that the log rules out no combination across two groups."""
    if len(values) < 2:
        return []
    owners = np.repeat(list(values), [len(x) for x in values.values()])
    is_on = (sample[:, owners] == np.concatenate(list(values.values()))).astype(np.float32)
    counts, together = is_on.sum(0), is_on.T @ is_on
    ruled_out = (together == 0) & (np.outer(counts, counts) >= EXPECTED_BY_CHANCE * len(sample))
    labels = np.arange(sample.shape[1])
    for a, b in [*owners[np.argwhere(ruled_out)], *_one_hot_neighbours(sample, values)]:
        labels[labels == labels[b]] = labels[a]
    return [np.flatnonzero(labels == label).tolist() for label in np.unique(labels[list(values)])]


def _one_hot_neighbours(sample: np.ndarray, values: dict[int, np.ndarray]) -> list[tuple[int, int]]:
    """Runs of switches of which exactly one is always on, however rare some of them are."""
    pairs = []
    for first in values:
        total, last = np.zeros(len(sample)), first
        while np.isin(values.get(last, 2), (0, 1)).all() and total.max() <= 1 and not total.all():
            total, last = total + sample[:, last], last + 1
        if (total == 1).all():
            pairs += [(first, i) for i in range(first + 1, last) if i in values]
    return pairs


def _distinct(array: np.ndarray, columns: list[int]) -> np.ndarray:
    """[options, columns], sorted."""
    mixing, found = np.random.default_rng(0).uniform(1, 2, len(columns)), []
    for start in range(0, len(array), BLOCK_ROWS):
        block = array[start : start + BLOCK_ROWS, columns] + np.float32(0)  # no negative zero
        found.append(block[np.unique(block @ mixing, return_index=True)[1]])
    return np.unique(np.concatenate(found), axis=0)


def _check_ids(data: Dataset, task: Task) -> None:
    names = data.names("action")
    for i, (low, high) in enumerate(zip(task.action_low, task.action_high, strict=True)):
        words, values = data.categories("action").get(i), _distinct(data.actions, [i])[:, 0]
        wrong = values[(values % 1 != 0) | (values < low) | (values > high)]
        if words or len(wrong):
            raise InputError(
                f"{data.source}: {names[i]} has {words[0] if words else f'{wrong[0]:g}'}, but "
                f"{task.env_id} takes the whole numbers from {low:g} to {high:g}. Log the task's "
                "own actions, or leave out --env."
            )
