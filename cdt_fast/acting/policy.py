"""Acting without rewards. Evaluation and users go through this one class."""

import collections
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from cdt_fast.acting import step
from cdt_fast.acting.actor import Actor
from cdt_fast.acting.labels import as_given, check_finite, numbers, vectors
from cdt_fast.acting.policy_file import PolicyFile, load_policy_file
from cdt_fast.config import Source, within_limits
from cdt_fast.engine.runtime import Runtime, choose_runtime
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import reward_sources

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Vectors = ArrayLike | Mapping[str, Any]


class _Episodes(NamedTuple):
    """Replaced whole and never changed, so an error, a copy or a fork finds it sound."""

    target: float
    state: step.State | None = None  # until the first action
    single: bool = True
    awaits_reward: bool = False
    observations: np.ndarray | None = None  # the last, [N, O]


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
    A policy with no target and no clock has no laps: its window just slides.
    """

    def __init__(
        self, contents: PolicyFile, runtime: Runtime, reward_source: str | None = None
    ) -> None:
        self.reward_source = _reward_source(contents, reward_source)
        self.contents = contents
        seen, done = contents.spec
        self.observation_fields, self.action_fields = seen.fields, done.fields
        self.action_levels = done.levels or ((),) * done.width
        self.variant, self.env = contents.variant, contents.env
        self.target_return, self.runtime = contents.target_return, runtime
        self.needs_rewards = self.reward_source == "true"
        self.observation_dim, self.action_dim = seen.width, done.width
        self.lap_steps = contents.lap_steps
        self.steps_trained, self.steps_planned = contents.steps_trained, contents.steps_planned
        self._reading_names = seen.names("observation")
        self._constants = step.Constants.of(np, contents, self.reward_source)
        self._prepare()
        self.reset()

    def _prepare(self) -> None:
        """Makes what no two policies may share."""
        contents, networks = self.contents, dict(self.contents.networks)
        if self.reward_source != "model":
            networks.pop("reward", None)
        self._actor = Actor(contents.size, networks, contents.weights, self.runtime)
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
        if self.target_return is None and target_return is not None:
            raise InputError(f"a {self.variant} policy reads no return, so it takes no target.")
        target = (self.target_return or 0.0) if target_return is None else target_return
        self._episodes = _Episodes(within_limits("target_return", target, False, "target_return"))

    @_one_at_a_time
    def act(self, observation: _Vectors, applied: _Vectors | None = None) -> np.ndarray:
        """The next action. If this raises, the episode is as it was.

        For a task with discrete actions, it is what the task's `step` takes. Where the log's
        actions had words, it is an array of objects that has them.

        `applied` is the action really taken on the last step, if that may not be the one given.
        An episode's first step has no last, and ignores it.
        """
        target, state, _, awaits_reward, _ = self._episodes
        if awaits_reward:
            raise InputError(
                f"this {self.variant} policy needs policy.observe(reward) after each action. "
                "A variant with a reward model acts without rewards."
            )
        observations, single = self._checked(observation)
        if state is None:
            count, row = len(observations), 1 + sum(space.dim for space in self.contents.spec)
            window = np.zeros((count, self._constants.context, row), np.float32)
            state = step.State(0, np.zeros(count), np.zeros(count), np.zeros(count), window)
        elif applied is not None:
            taken = self._checked_actions(applied, len(observations))
            if step.overrides(np, self._constants, state, taken):
                state = step.amend(np, self._constants, self._actor, state, taken)
        actions, after = step.act(np, self._constants, self._actor, state, observations, target)
        if not (np.isfinite(actions).all() and np.isfinite(after.earned).all()):
            raise InputError(
                f"at step {state.step}, the observation or the target return is so far from the "
                "training data that the networks overflow."
            )
        self._episodes = _Episodes(target, after, single, self.needs_rewards, observations.copy())
        given = as_given(actions, self.contents.spec.action)
        return given[0] if single else given

    @_one_at_a_time
    def observe(self, reward: ArrayLike) -> None:
        """Give the last action's reward. It is ignored unless the reward source is `true`."""
        if not self.needs_rewards:
            return
        now, state = self._episodes, self._episodes.state
        if state is None or not now.awaits_reward:
            raise InputError("policy.observe(reward) must come once, after each policy.act.")
        rewards = numbers(reward, "the reward", np.float64).reshape(-1)
        if rewards.shape != state.earned.shape or not np.isfinite(rewards).all():
            raise InputError(f"expected {len(state.earned)} finite reward(s), not {reward!r}.")
        state = state._replace(earned=state.earned + rewards)
        self._episodes = now._replace(state=state, awaits_reward=False)

    @_one_at_a_time
    def keep(self, episodes: ArrayLike) -> None:
        """Go on with only the episodes where this boolean mask [N] is set."""
        now, state, mask = self._episodes, self._episodes.state, np.asarray(episodes)
        if state is None or now.observations is None:
            raise InputError("policy.keep(mask) must come after policy.act: no episode has begun.")
        if mask.dtype != bool or mask.shape != state.earned.shape:
            raise InputError(
                f"policy.keep takes True or False for each of the {len(state.earned)} episode(s) "
                f"under way, not {mask.dtype} of shape {mask.shape}."
            )
        state = step.State(state.step, *(part[mask] for part in state[1:]))
        single = now.single and bool(mask.all())
        self._episodes = now._replace(
            state=state, single=single, observations=now.observations[mask]
        )

    @property
    def estimated_return(self) -> float | np.ndarray | None:
        """The reward model's estimate of each episode's return so far; None if it is not used."""
        if self.reward_source != "model":
            return None
        now = self._episodes
        earned = np.zeros(1) if now.state is None else now.state.earned
        return float(earned[0]) if now.single else earned.copy()

    @property
    def unfamiliar(self) -> list[str] | list[list[str]]:
        """The names of the last observation's readings that lie far outside the training data.

        For episodes side by side, a list for each.
        """
        now = self._episodes
        if now.observations is None:
            return []
        names = np.array(self._reading_names, object)
        found = [
            names[far].tolist() for far in step.unfamiliar(np, self._constants, now.observations)
        ]
        return found[0] if now.single else found

    def estimate_rewards(self, source: Source, **layout: Any) -> np.ndarray:
        """The reward model's estimate for each logged step, in the data's order and units.

        It takes a dataset, or what `load_dataset` does. The episode under way is left alone.
        """
        from cdt_fast.acting.logged import shadow_rewards
        from cdt_fast.acting.matching import matched
        from cdt_fast.data.sources import load_dataset

        if "reward" not in self.contents.networks:
            raise InputError(f"a {self.variant} policy has no reward model to estimate rewards.")
        data = matched(self.contents, load_dataset(source, **layout))
        return shadow_rewards(self.contents, data, self.runtime)

    def _checked(self, observation: Any) -> tuple[np.ndarray, bool]:
        """[N, O], and whether it came as [O]."""
        array = vectors(observation, self.contents.spec.observation, "the observation")
        array = array if array.ndim else array[None]  # a Discrete space gives a bare number
        width = self.observation_dim
        if array.ndim not in (1, 2) or array.shape[-1] != width or not array.size:
            raise InputError(f"the observation has shape {array.shape}; expected ({width},).")
        rows = array.reshape(-1, width)
        state = self._episodes.state
        if state is not None and len(rows) != len(state.earned):
            raise InputError(
                f"got {len(rows)} observation(s) for {len(state.earned)} episode(s) under way. "
                "Call policy.reset() to begin again."
            )
        check_finite(array, "observation")
        return rows, array.ndim == 1

    def _checked_actions(self, applied: Any, count: int) -> np.ndarray:
        """[N, A]. An axis of length 1 may be left out."""
        array = np.atleast_1d(vectors(applied, self.contents.spec.action, "the applied action"))
        shape = count, self.action_dim
        if array.shape != shape and not (1 in shape and array.shape == (max(shape),)):
            expected = shape[1:] if self._episodes.single else shape
            raise InputError(f"the applied action has shape {array.shape}; expected {expected}.")
        check_finite(array, "applied")
        array, space = array.reshape(shape), self.contents.spec.action
        for i, words in enumerate(space.words):
            if words and (array[:, i] < 0).any():
                name = space.names("action")[i]
                raise InputError(f"the applied {name} must be one of {listing(words)}.")
        return array


def _reward_source(contents: PolicyFile, asked: str | None) -> str:
    sources = reward_sources(contents.networks)
    if asked is not None and asked not in sources:
        lack = " has no reward model, so its" if asked == "model" else "'s"
        raise InputError(
            f"a {contents.variant} policy{lack} reward source must be one of "
            f"{', '.join(sources)}, not {asked!r}."
        )
    return asked or sources[0]
