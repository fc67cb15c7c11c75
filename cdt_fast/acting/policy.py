"""Acting without rewards. Evaluation and users go through this one class."""

import collections
import dataclasses
import functools
import os
import threading
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from cdt_fast.acting.actor import Actor
from cdt_fast.acting.labels import numbers, observation_array
from cdt_fast.acting.policy_file import PolicyFile, load_policy_file
from cdt_fast.config import RewardSource, within_limits
from cdt_fast.engine.runtime import Runtime, choose_runtime
from cdt_fast.errors import InputError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Episodes(NamedTuple):
    """Replaced whole and never changed, so an error, a copy or a fork finds it sound."""

    target: float
    earned: np.ndarray  # [N], according to the reward source
    banked: np.ndarray  # [N], the part of that from before this lap
    step: int = 0
    history: tuple[np.ndarray, ...] = ()  # returns-to-go, observations, actions; all scaled
    single: bool = True
    awaits_reward: bool = False


def _one_at_a_time(
    method: Callable[Concatenate["Policy", _Arguments], _Result],
) -> Callable[Concatenate["Policy", _Arguments], _Result]:
    """Waiting for a turn would not help: two threads' steps would mix in one episode."""

    @functools.wraps(method)
    def guarded(self: "Policy", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        turn = self._turns[os.getpid()]  # a forked child must not wait for its parent's threads
        if turn.locked():
            raise InputError(
                "another thread is using this policy, which holds one episode's history. "
                "Give each thread its own copy.copy(policy)."
            )
        with turn:
            return method(self, *args, **kwargs)

    return guarded


class Policy:
    """Takes observations and gives actions, in the user's units.

    It plays one episode, given observations of shape [O], or N side by side, given [N, O].
    If the data's observations had named parts, a dictionary or labelled row of those does as well.

    No logged episode outlasted `lap_steps`, so the networks know nothing of later steps. An episode
    that goes on is played in laps of that length, each of which aims for the target afresh.
    """

    def __init__(
        self, contents: PolicyFile, runtime: Runtime, reward_source: str | None = None
    ) -> None:
        self.reward_source = _reward_source(contents.variant, reward_source)
        self.contents = contents
        self.observation_fields = contents.observation_fields
        self.action_fields = contents.action_fields
        self.variant, self.env = contents.variant, contents.env
        self.target_return, self.runtime = contents.target_return, runtime
        self.needs_rewards = self.reward_source == "true"
        self.observation_dim = contents.size.observation_dim
        self.action_dim = contents.size.action_dim
        self.lap_steps = contents.lap_steps
        self.steps_trained, self.steps_planned = contents.steps_trained, contents.steps_planned
        self._size, self._scaling = contents.size, contents.scaling
        (_, self._return_factor), self._observation_map, _, _ = contents.scaling.affine()
        self._action_span = contents.scaling.action_span()
        self._prepare()
        self.reset()

    def _prepare(self) -> None:
        """Makes what no two policies may share."""
        used = ("policy.", "reward.") if self.reward_source == "model" else "policy."
        weights = {name: x for name, x in self.contents.weights.items() if name.startswith(used)}
        self._actor = Actor(self._size, weights, self.runtime)
        self._turns: dict[int, threading.Lock] = collections.defaultdict(threading.Lock)

    def __getstate__(self) -> dict[str, Any]:
        # Clones: multiprocessing moves the tensors that it sends, from under the actor's addresses.
        weights = {name: x.clone() for name, x in self.contents.weights.items()}
        state = {name: x for name, x in vars(self).items() if name not in ("_actor", "_turns")}
        return state | {"contents": dataclasses.replace(self.contents, weights=weights)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str = "cpu",
        backend: str = "auto",
        reward_source: str | None = None,
    ) -> "Policy":
        """From a run's folder, or from its policy.safetensors alone.

        `reward_source` is what the return-to-go falls by: the reward `model`'s estimate, the `true`
        reward from `observe`, the data's `mean` reward, or `zero`. By default the variant's own.
        """
        contents = load_policy_file(Path(path).expanduser())
        return cls(contents, choose_runtime(device, backend), reward_source)

    @_one_at_a_time
    def reset(self, target_return: float | None = None) -> None:
        """Begin an episode that aims for `target_return`, or for the run's own target."""
        target = self.target_return if target_return is None else target_return
        target = within_limits("target_return", target, whole=False, called="target_return")
        self._episodes = _Episodes(target, np.zeros(1), np.zeros(1))

    @_one_at_a_time
    def act(self, observation: ArrayLike | Mapping[str, Any]) -> np.ndarray:
        """The next action. If this raises, the episode is as it was."""
        target, earned, banked, step, past, _, awaits_reward = self._episodes
        if awaits_reward:
            raise InputError(
                f"this {self.variant} policy needs policy.observe(reward) after each action. "
                "With their reward model, the cdt, dt-cr and dt-r variants act without rewards."
            )
        observations, single = self._checked(observation)
        count, size = len(observations), self._size
        earned = earned if step else np.zeros(count)
        time = step % self.lap_steps
        banked = banked if time else earned
        shift, factor = self._observation_map
        history = [
            ((target - (earned - banked)) * self._return_factor).astype(np.float32)[:, None],
            ((observations - shift) * factor)[:, None],
            np.zeros((count, 1, size.action_dim), np.float32),
        ]
        # Each window is computed afresh: cached keys would be stale once it starts to slide.
        steps = min(time + 1, size.context)
        if steps > 1:
            pairs = zip(past, history, strict=True)
            history = [np.concatenate([old[:, 1 - steps :], now], 1) for old, now in pairs]
        first_step = min(time + 1 - steps, size.time_steps)
        actions, rewards = self._actor(
            [
                *history,
                np.zeros((count, steps), np.float32),
                np.full(count, first_step, np.int32),
                np.full(count, steps, np.int32),
            ]
        )
        if not (np.isfinite(actions).all() and np.isfinite(rewards).all()):
            raise InputError(
                f"at step {step}, the observation or the target return is so far from the "
                "training data that the networks overflow."
            )

        history[2][:, -1] = actions
        if self.reward_source in ("model", "mean"):  # with no model, `rewards` is the mean: 0
            earned = earned + self._scaling.user_rewards(rewards)
        self._episodes = _Episodes(
            target, earned, banked, step + 1, tuple(history), single, self.needs_rewards
        )
        middle, reach = self._action_span
        actions = middle + (actions[0] if single else actions) * reach
        return np.minimum(np.maximum(actions, self._scaling.action_low), self._scaling.action_high)

    @_one_at_a_time
    def observe(self, reward: ArrayLike) -> None:
        """Give the last action's reward. It is ignored unless the reward source is `true`."""
        if not self.needs_rewards:
            return
        now = self._episodes
        if not now.awaits_reward:
            raise InputError("policy.observe(reward) must come once, after each policy.act.")
        rewards = numbers(reward, "the reward", np.float64).reshape(-1)
        if rewards.shape != now.earned.shape or not np.isfinite(rewards).all():
            raise InputError(f"expected {len(now.earned)} finite reward(s), not {reward!r}.")
        self._episodes = now._replace(earned=now.earned + rewards, awaits_reward=False)

    @_one_at_a_time
    def keep(self, episodes: ArrayLike) -> None:
        """Go on with only the episodes where this boolean mask [N] is set."""
        now, mask = self._episodes, np.asarray(episodes)
        if not now.step:
            raise InputError("policy.keep(mask) must come after policy.act: no episode has begun.")
        if mask.dtype != bool or mask.shape != now.earned.shape:
            raise InputError(
                f"policy.keep takes True or False for each of the {len(now.earned)} episode(s) "
                f"under way, not {mask.dtype} of shape {mask.shape}."
            )
        self._episodes = now._replace(
            earned=now.earned[mask],
            banked=now.banked[mask],
            history=tuple(past[mask] for past in now.history),
            single=now.single and bool(mask.all()),
        )

    @property
    def estimated_return(self) -> float | np.ndarray | None:
        """The reward model's estimate of each episode's return so far; None if it is not used."""
        if self.reward_source != "model":
            return None
        now = self._episodes
        return float(now.earned[0]) if now.single else now.earned.copy()

    def _checked(self, observation: Any) -> tuple[np.ndarray, bool]:
        """[N, O], and whether it came as [O]."""
        array, width = observation_array(observation, self.observation_fields), self.observation_dim
        if array.ndim not in (1, 2) or array.shape[-1] != width or not array.size:
            raise InputError(f"the observation has shape {array.shape}; expected ({width},).")
        rows = array.reshape(-1, width)
        now = self._episodes
        if now.step and len(rows) != len(now.earned):
            raise InputError(
                f"got {len(rows)} observation(s) for {len(now.earned)} episode(s) under way. "
                "Call policy.reset() to begin again."
            )
        if not np.isfinite(rows).all():
            place = np.argwhere(~np.isfinite(array))[0].tolist()
            raise InputError(f"observation{place} is {array[tuple(place)]}, not a finite number.")
        return rows, array.ndim == 1


def _reward_source(variant: str, asked: str | None) -> str:
    if asked is None:
        return "true" if variant == "dt" else "model"
    if asked not in typing.get_args(RewardSource):
        choices = ", ".join(typing.get_args(RewardSource))
        raise InputError(f"the reward source must be one of {choices}, not {asked!r}.")
    if (variant, asked) == ("dt", "model"):
        raise InputError("a dt policy has no reward model. Its source can be true, mean or zero.")
    return asked
