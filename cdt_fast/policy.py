"""Acting without rewards. Evaluation and users go through this one class."""

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cdt_fast.actor import Actor
from cdt_fast.config import RewardSource, within_limits
from cdt_fast.errors import InputError
from cdt_fast.fields import flatten
from cdt_fast.ops.runtime import Runtime, choose_runtime
from cdt_fast.runs.policy_file import PolicyFile, load_policy_file


class Policy:
    """Takes observations and gives actions, in the user's units.

    It plays one episode, given observations of shape [O], or N side by side, given [N, O].
    If the data's observations had named parts, a dictionary of those does as well.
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
        self._size, self._scaling = contents.size, contents.scaling
        (_, self._return_factor), self._observation_map, _, _ = contents.scaling.affine()
        used = ("policy.", "reward.") if self.reward_source == "model" else "policy."
        weights = {name: x for name, x in contents.weights.items() if name.startswith(used)}
        self._actor = Actor(contents.size, weights, runtime)
        self.reset()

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

    def reset(self, target_return: float | None = None) -> None:
        """Begin an episode that aims for `target_return`, or for the run's own target."""
        target = self.target_return if target_return is None else target_return
        self._target = within_limits("target_return", target, whole=False, called="target_return")
        self._step = 0
        self._single = True
        self._earned = np.zeros(1)  # according to the reward source
        self._history: list[np.ndarray] = []  # returns-to-go, observations, actions; all scaled
        self._awaiting_reward = False

    def act(self, observation: ArrayLike | Mapping[str, Any]) -> np.ndarray:
        """The next action. If this raises, the episode is as it was."""
        if self._awaiting_reward:
            raise InputError(
                f"this {self.variant} policy needs policy.observe(reward) after each action. "
                "With their reward model, the cdt, dt-cr and dt-r variants act without rewards."
            )
        observations, single = self._checked(observation)
        count, size = len(observations), self._size
        earned = self._earned if self._step else np.zeros(count)
        shift, factor = self._observation_map
        history = [
            ((self._target - earned) * self._return_factor).astype(np.float32)[:, None],
            ((observations - shift) * factor)[:, None],
            np.zeros((count, 1, size.action_dim), np.float32),
        ]
        # Each window is computed afresh: cached keys would be stale once it starts to slide.
        steps = min(self._step + 1, size.context)
        if steps > 1:
            pairs = zip(self._history, history, strict=True)
            history = [np.concatenate([past[:, 1 - steps :], now], 1) for past, now in pairs]
        first_step = min(self._step + 1 - steps, size.time_steps)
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
                f"at step {self._step}, the observation or the target return is so far from the "
                "training data that the networks overflow."
            )

        history[2][:, -1] = actions
        self._history, self._single, self._step = history, single, self._step + 1
        self._awaiting_reward = self.needs_rewards
        self._earned = earned
        if self.reward_source in ("model", "mean"):  # with no model, `rewards` is the mean: 0
            self._earned = earned + self._scaling.user_rewards(rewards)
        return self._scaling.user_actions(actions[0] if single else actions)

    def observe(self, reward: ArrayLike) -> None:
        """Give the last action's reward. It is ignored unless the reward source is `true`."""
        if not self.needs_rewards:
            return
        if not self._awaiting_reward:
            raise InputError("policy.observe(reward) must come once, after each policy.act.")
        rewards = _numbers(reward, "the reward", np.float64).reshape(-1)
        if rewards.shape != self._earned.shape or not np.isfinite(rewards).all():
            raise InputError(f"expected {len(self._earned)} finite reward(s), not {reward!r}.")
        self._earned, self._awaiting_reward = self._earned + rewards, False

    def keep(self, episodes: np.ndarray) -> None:
        """Go on with only the episodes where this boolean mask [N] is set."""
        self._earned = self._earned[episodes]
        self._history = [past[episodes] for past in self._history]

    @property
    def estimated_return(self) -> float | np.ndarray | None:
        """The reward model's estimate of each episode's return so far; None if it is not used."""
        if self.reward_source != "model":
            return None
        return float(self._earned[0]) if self._single else self._earned.copy()

    def _checked(self, observation: Any) -> tuple[np.ndarray, bool]:
        """[N, O], and whether it came as [O]."""
        if self.observation_fields and isinstance(observation, Mapping):
            observation = flatten(observation, self.observation_fields)
        array, width = _numbers(observation, "the observation", np.float32), self.observation_dim
        if array.ndim not in (1, 2) or array.shape[-1] != width or not array.size:
            raise InputError(f"the observation has shape {array.shape}; expected ({width},).")
        rows = array.reshape(-1, width)
        if self._step and len(rows) != len(self._earned):
            raise InputError(
                f"got {len(rows)} observation(s) for {len(self._earned)} episode(s) under way. "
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


def _numbers(value: ArrayLike, called: str, dtype: type) -> np.ndarray:
    try:
        return np.asarray(value, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{called} must be an array of numbers: {error}") from error
