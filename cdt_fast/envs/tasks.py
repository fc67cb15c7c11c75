"""The paper's three tasks, and any other Gymnasium task with continuous or discrete actions."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import math
import re
import reprlib
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cdt_fast.config import Env
from cdt_fast.envs.fields import Fields, column_names, leaves
from cdt_fast.errors import InputError

ActionForm = Literal["box", "discrete", "multi_discrete"]


@dataclass(frozen=True)
class Task:
    name: str
    env_id: str
    observation_dim: int
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    horizon: int  # 0: it has no time limit of its own
    target_return: float | None = None
    reference_returns: tuple[float, float] | None = None  # a random policy's and an expert's
    fields: Fields = ()  # the keys to read, if observations are dictionaries
    make: Callable[[], Any] | None = (
        None  # if it has no id; `env_id` then only names it in messages
    )
    action_form: ActionForm = "box"  # unless a box, the bounds are the least and greatest id
    categorical: tuple[int, ...] = ()  # the discrete places of the flat observation

    @property
    def action_dim(self) -> int:
        return len(self.action_low)

    def fitted(self, what: str, observation_dim: int, action_dim: int, fields: Fields) -> "Task":
        """This task as `what` sees it: of a dictionary, the keys that it has, in its order."""
        task = self
        if fields and self.fields and set(fields) <= set(self.fields):
            width = sum(width for _, width in fields)
            own = column_names(self.fields, self.observation_dim, "")
            discrete = {own[i] for i in self.categorical}
            places = tuple(
                i for i, x in enumerate(column_names(fields, width, "")) if x in discrete
            )
            task = dataclasses.replace(
                self, fields=fields, observation_dim=width, categorical=places
            )
        elif dict(fields).keys() & dict(self.fields).keys():
            raise InputError(
                f"{what} has the observations {dict(fields)}, but {self.env_id} has "
                f"{dict(self.fields)}. Change --env or --observation-columns."
            )
        if (observation_dim, action_dim) != (task.observation_dim, task.action_dim):
            raise InputError(
                f"{what} has {observation_dim} observations and {action_dim} actions a step, but "
                f"{self.env_id} has {task.observation_dim} and {task.action_dim}. Change --env."
            )
        return task

    @property
    def is_papers(self) -> bool:
        """Whether it is one of the paper's three, which keep its scales, threshold and target."""
        return self.env_id in (x.env_id for x in PAPER_TASKS.values()) and bool(self.target_return)

    def normalized_score(self, episode_return: float) -> float | None:
        if self.reference_returns is None:
            return None
        low, high = self.reference_returns
        return 100 * (episode_return - low) / (high - low)


def _paper_task(env_id: str, dims: tuple[int, int], target: float, low: float, high: float) -> Task:
    bounds = (-1.0,) * dims[1], (1.0,) * dims[1]
    return Task(env_id.split("-")[0].lower(), env_id, dims[0], *bounds, 1000, target, (low, high))


# The -v4 tasks have the physics that D4RL was recorded in; -v5 changed Walker2d's feet.
PAPER_TASKS = {
    "hopper": _paper_task("Hopper-v4", (11, 3), 3600.0, -20.272305, 3234.3),
    "halfcheetah": _paper_task("HalfCheetah-v4", (17, 6), 6000.0, -280.178953, 12135.0),
    "walker2d": _paper_task("Walker2d-v4", (17, 6), 5000.0, 1.629008, 4592.3),
}


def is_gymnasiums_own(env_id: str) -> bool:
    """Of a MuJoCo task: False if the user has registered another, or other arguments, as it."""
    import gymnasium

    name, version = env_id.split("-")
    module = re.sub(r"\B[A-Z]", r"_\g<0>", name).lower()
    spec = gymnasium.registry.get(env_id)
    if spec is None or spec.kwargs or spec.additional_wrappers:
        return False
    return spec.entry_point == f"gymnasium.envs.mujoco.{module}_{version}:{name}Env"


def _is_redefined(task: Task) -> bool:
    gymnasium = sys.modules.get("gymnasium")  # nothing can be registered without it
    return gymnasium is not None and not (
        is_gymnasiums_own(task.env_id)
        and gymnasium.registry[task.env_id].max_episode_steps == task.horizon
    )


@contextlib.contextmanager
def old_versions_allowed() -> Iterator[None]:
    """The data decides a task's version, so Gymnasium's advice to upgrade would mislead."""
    import gymnasium  # noqa: F401  (it installs a warning filter, which must come before ours)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is out of date")
        warnings.filterwarnings("ignore", ".*precision lowered by casting")  # EnvPool's spaces
        yield


def task_from_flag(name: Env) -> Task:
    """`module:Id` first imports the module that registers the task. Never pass a file's text."""
    if callable(name):
        return _task_from_function(name)
    module, _, name = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise InputError(f"--env {module}:{name}: {error}. Is it on PYTHONPATH?") from error
    return find_task(name)


def find_task(name: str) -> Task:
    """Needs no simulator for the paper's tasks."""
    for task in PAPER_TASKS.values():
        if name.lower() in (task.name, task.env_id.lower()):
            if not _is_redefined(task):
                return task
            name = task.env_id  # the paper's target and references are not this task's

    import gymnasium

    for own in ("dosing", "process", "maze"):
        importlib.import_module(f"cdt_fast.envs.{own}")  # registers it
    # A lookup, since `gymnasium.make` imports any module that a name like "module:Task" gives.
    if name not in gymnasium.registry:
        raise InputError(
            f"--env {name}: no such task. Use {', '.join(PAPER_TASKS)}, a Gymnasium id such as "
            "Pendulum-v1, or MODULE:ID for one that a module registers."
        )
    try:
        with old_versions_allowed(), gymnasium.make(name) as env:
            observations, actions = env.observation_space, env.action_space
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"--env {name}: Gymnasium cannot make this task: {error}") from error
    return _described(name, observations, actions, gymnasium.registry[name].max_episode_steps)


def function_name(make: Callable[[], Any]) -> str:
    """How a task's function is written down: `heavy()`, or for a partial `make(g=3.7)`."""
    if not isinstance(make, functools.partial):
        return f"{getattr(make, '__name__', type(make).__name__).strip('<>')}()"
    given = [*map(repr, make.args), *(f"{name}={x!r}" for name, x in make.keywords.items())]
    arguments = re.sub(r" at 0x\w+", "", ", ".join(given))  # an address differs in each process
    return f"{function_name(make.func)[:-1]}{arguments})"


def _task_from_function(make: Callable[[], Any]) -> Task:
    import gymnasium

    name = getattr(make, "__name__", type(make).__name__)
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise InputError(f"env={name}: it is called with no arguments ({error}).") from error
    if not isinstance(first := make(), gymnasium.Env):
        raise InputError(f"env={name}: it gave {reprlib.repr(first)}, not a gymnasium.Env.")
    with first as env, make() as other:
        if env.unwrapped is other.unwrapped:
            raise InputError(
                f"env={name}: it must make a new environment each time, since episodes are "
                "played side by side."
            )
        limit = "_max_episode_steps"  # a TimeLimit around an unregistered task has no spec
        horizon = env.get_wrapper_attr(limit) if env.has_wrapper_attr(limit) else None
        kind = type(env.unwrapped).__name__
        task = _described(kind, env.observation_space, env.action_space, horizon)
    return dataclasses.replace(task, make=make)


def is_discrete(space: Any) -> bool:
    from gymnasium import spaces

    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _actions(name: str, space: Any) -> tuple[ActionForm, np.ndarray, np.ndarray]:
    """Their form and bounds."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return "discrete", np.array([space.start]), np.array([space.start + space.n - 1])
    if len(space.shape or ()) == 1:
        if isinstance(space, spaces.MultiDiscrete):
            return "multi_discrete", space.start, space.start + space.nvec - 1
        if isinstance(space, spaces.MultiBinary):
            return "multi_discrete", np.zeros(space.shape), np.ones(space.shape)
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            return "box", space.low, space.high
    raise InputError(
        f"--env {name}: its actions are {space}. Supported are Discrete and, with one axis, a Box "
        "of floats, MultiDiscrete and MultiBinary."
    )


def _described(name: str, observations: Any, actions: Any, horizon: int | None) -> Task:
    from gymnasium import spaces

    form, low, high = _actions(name, actions)
    parts: dict[str, Any] = {"": observations}
    if isinstance(observations, spaces.Dict | spaces.Tuple):
        parts = dict(leaves(observations.spaces))
    # An image among a dictionary's keys does no harm unless the data has it too.
    shapes = {key: part.shape for key, part in parts.items() if part.shape is not None}
    widths = {key: math.prod(shape) for key, shape in shapes.items() if len(shape) <= 1}
    if not widths:
        raise InputError(f"--env {name}: its observations are images or text, not vectors.")
    bounds = tuple(map(float, low)), tuple(map(float, high))
    fields = () if "" in widths else tuple(widths.items())
    discrete = np.repeat([is_discrete(parts[key]) for key in widths], list(widths.values()))
    task = Task(name, name, len(discrete), *bounds, horizon or 0, fields=fields, action_form=form)
    return dataclasses.replace(task, categorical=tuple(np.flatnonzero(discrete).tolist()))
