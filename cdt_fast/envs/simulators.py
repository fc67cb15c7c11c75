"""Many copies of a task, stepped side by side: in EnvPool where it is the same, else Gymnasium."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from cdt_fast.envs.fields import flatten
from cdt_fast.envs.tasks import Task, is_gymnasiums_own, old_versions_allowed
from cdt_fast.errors import InputError

Step = tuple[np.ndarray, np.ndarray, np.ndarray]  # observations, rewards, done
# EnvPool rewrites each task, and a test holds these to Gymnasium's. Its Ant and humanoids move or
# observe otherwise, and so does its Pendulum at full speed.
_SAME = "HalfCheetah Hopper Walker2d Swimmer Reacher InvertedPendulum InvertedDoublePendulum"
SAME_IN_ENVPOOL = tuple(f"{name}-{version}" for name in _SAME.split() for version in ("v4", "v5"))


class Simulator(Protocol):
    """Calls name the copies that they act on. A copy that is done waits for `reset`."""

    def reset(self, envs: np.ndarray) -> np.ndarray: ...

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Step: ...

    def success_rate(self) -> float | None:
        """The share of copies whose latest step was a success; None if the task never says."""

    def close(self) -> None: ...


class EnvPoolSimulator:
    def __init__(self, task: Task, count: int, seed: int) -> None:
        import envpool.mujoco.gym.registration  # by name, since a command skips the other families
        import torch

        threads = min(count, torch.get_num_threads())
        with old_versions_allowed():
            self._pool = envpool.make_gymnasium(
                task.env_id,
                num_envs=count,
                num_threads=threads,
                seed=seed,
                max_episode_steps=task.horizon,
            )
            self._action_type = self._pool.action_space.dtype
            _ = self._pool.observation_space  # made on first use, with a warning of its own

    def reset(self, envs: np.ndarray) -> np.ndarray:
        return self._pool.reset(envs.astype(np.int32))[0]

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Step:
        result = self._pool.step(actions.astype(self._action_type), envs.astype(np.int32))
        observations, rewards, terminated, truncated, _ = result
        return observations, rewards, terminated | truncated

    def success_rate(self) -> None:
        """None of `SAME_IN_ENVPOOL` has a goal."""

    def close(self) -> None:
        self._pool.close()


class GymnasiumSimulator:
    """Gymnasium's own vector environments cannot leave finished copies out of a step."""

    def __init__(self, task: Task, count: int, seed: int) -> None:
        with old_versions_allowed():
            self._envs = [_make(task) for _ in range(count)]
        self._fields, self._form = task.fields, task.action_form
        self._successes, self._tells_success = np.zeros(count, bool), False
        for i, env in enumerate(self._envs):
            env.reset(seed=seed + i)

    def reset(self, envs: np.ndarray) -> np.ndarray:
        return self._stacked([self._envs[i].reset()[0] for i in envs])

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Step:
        results = [self._envs[i].step(self.in_space(a)) for i, a in zip(envs, actions, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        said = [info.get("is_success", info.get("success")) for info in infos]
        self._successes[envs] = [x is not None and np.all(x) for x in said]
        self._tells_success |= any(x is not None for x in said)
        done = np.array(terminated, bool) | np.array(truncated, bool)
        return self._stacked(observations), np.array(rewards, np.float64).reshape(-1), done

    def in_space(self, action: np.ndarray) -> Any:
        """One copy's action, of the type that its space contains."""
        if self._form == "discrete":
            return int(action.item())
        return action if self._form == "box" else action.astype(self._envs[0].action_space.dtype)

    def success_rate(self) -> float | None:
        return float(self._successes.mean()) if self._tells_success else None

    def _stacked(self, observations: Sequence[Any]) -> np.ndarray:
        rows = [flatten(x, self._fields, ()) if self._fields else np.ravel(x) for x in observations]
        return np.stack(rows)

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _make(task: Task) -> Any:
    import gymnasium

    if task.make is None:
        return gymnasium.make(task.env_id, task.horizon)
    return gymnasium.wrappers.TimeLimit(task.make(), task.horizon)


def _in_envpool(task: Task) -> bool:
    same = task.env_id in SAME_IN_ENVPOOL and importlib.util.find_spec("envpool") is not None
    return same and is_gymnasiums_own(task.env_id)


def simulator_name(task: Task) -> str:
    if _in_envpool(task):
        return f"EnvPool {importlib.metadata.version('envpool')}"
    if importlib.util.find_spec("gymnasium") is None:
        raise InputError(f"{task.env_id} needs a simulator: pip install 'gymnasium[mujoco]'.")
    return f"Gymnasium {importlib.metadata.version('gymnasium')}"


def open_simulator(task: Task, count: int, seed: int) -> contextlib.closing[Simulator]:
    """Copy i is seeded with seed + i."""
    kind = EnvPoolSimulator if _in_envpool(task) else GymnasiumSimulator
    return contextlib.closing(kind(task, count, seed))
