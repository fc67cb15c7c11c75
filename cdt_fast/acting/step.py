"""One step of acting, for N episodes side by side: Figure 1's evaluation.

`Policy` runs this on NumPy arrays and the ONNX export traces it on tensors, so it keeps to what
both libraries spell alike, and takes the library as `xp`.

The window holds what a log of the same steps would: each action as it was given or applied, scaled
as the sampler scales it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.spec import Array, Codec

# A network's role, a window, how many of its last rows are real, and the time of the first of
# those, give the last one's scaled actions [N, A] or rewards [N].
Networks = Callable[[str, Array, Any, Any], Array]


class Constants(NamedTuple):
    """A policy's normalisation and limits, in the library `xp`."""

    context: int
    lap_steps: int | None
    reward_source: str
    observation_codec: Codec
    action_codec: Codec
    return_factor: Array
    observation_shift: Array
    observation_factor: Array
    familiar_low: Array
    familiar_high: Array
    action_middle: Array
    action_reach: Array
    action_factor: Array
    action_low: Array
    action_high: Array
    scaled_low: Array
    scaled_high: Array
    reward_mean: Array
    reward_std: Array

    @classmethod
    def of(cls, xp: Any, contents: PolicyFile, reward_source: str) -> "Constants":
        scaling, one = contents.scaling, np.ones(contents.size.action_dim, np.float32)
        (_, return_factor), observations, (middle, action_factor), _ = scaling.affine()
        reach = contents.spec.action.by_dim(scaling.action_span()[1], 1)
        arrays = (
            *(return_factor, *observations, *contents.familiar_bounds()),
            *(middle, reach, action_factor, scaling.action_low, scaling.action_high),
            *(-one, one, scaling.reward_mean, scaling.reward_std),
        )
        codecs = Codec.of(xp, contents.spec.observation), Codec.of(xp, contents.spec.action)
        counts = contents.window_steps, contents.lap_steps
        return cls(*counts, reward_source, *codecs, *map(xp.asarray, arrays))


class State(NamedTuple):
    """All zeros as an episode begins."""

    step: Any
    earned: Array  # [N] float64, according to the reward source
    earlier: Array  # [N] float64, the part of that from before the last step
    banked: Array  # [N] float64, the part of that from before this lap
    window: Array  # [N, K, 1 + O + A]: scaled returns-to-go, observations and actions, newest last


def act(
    xp: Any,
    constants: Constants,
    networks: Networks,
    state: State,
    observations: Array,
    target: Any,
) -> tuple[Array, State]:
    """[N, O] -> actions [N, A], both in the user's units, and the next state."""
    step, earned, _, banked, window = state
    time, action_dim = time_at(constants, step), len(constants.action_middle)
    banked = xp.where(time == 0, earned, banked)
    row = (
        returns_to_go(xp, constants, target, earned - banked)[:, None],
        (constants.observation_codec.encode(xp, observations) - constants.observation_shift)
        * constants.observation_factor,
        window[:, -1, -action_dim:],  # a placeholder: the policy cannot see its own action
    )
    # Each window is computed afresh: cached keys would be stale once it starts to slide.
    window = xp.concatenate([window[:, 1:], xp.concatenate(row, 1)[:, None]], 1)
    span = span_at(constants, time)

    actions = user_actions(xp, constants, networks("policy", window, *span))

    window = _ending_in(xp, constants, window, actions)
    now = _after_reward(constants, networks, earned, window, span)
    return actions, State(step + 1, now, earned, banked, window)


def overrides(xp: Any, constants: Constants, state: State, applied: Array) -> Any:
    """Whether `amend` is called for."""
    differs = (
        scaled_actions(xp, constants, applied)
        != state.window[:, -1, -len(constants.action_middle) :]
    )
    return differs.any() & (state.step > 0)


def amend(xp: Any, constants: Constants, networks: Networks, state: State, applied: Array) -> State:
    """The state, had the last actions been these [N, A]."""
    window = _ending_in(xp, constants, state.window, applied)
    if constants.reward_source != "model":
        return state._replace(window=window)
    span = span_at(constants, time_at(constants, _excess(state.step, 1)))
    earned = _after_reward(constants, networks, state.earlier, window, span)
    return state._replace(earned=earned, window=window)


def unfamiliar(xp: Any, constants: Constants, observations: Array) -> Array:
    """[N, O] bool."""
    is_far = (observations < constants.familiar_low) | (observations > constants.familiar_high)
    return constants.observation_codec.unknown(xp, observations, is_far)


def returns_to_go(xp: Any, constants: Constants, target: Any, earned_in_lap: Array) -> Array:
    return xp.asarray((target - earned_in_lap) * constants.return_factor, dtype=xp.float32)


def user_actions(xp: Any, constants: Constants, proposed: Array) -> Array:
    """From the policy network's, to the nearest that each actuator takes."""
    actions = constants.action_codec.decode(
        xp, constants.action_middle + proposed * constants.action_reach
    )
    return xp.minimum(xp.maximum(actions, constants.action_low), constants.action_high)


def scaled_actions(xp: Any, constants: Constants, actions: Array) -> Array:
    scaled = (
        constants.action_codec.encode(xp, actions) - constants.action_middle
    ) * constants.action_factor
    return xp.minimum(xp.maximum(scaled, constants.scaled_low), constants.scaled_high)


def time_at(constants: Constants, step: Any) -> Any:
    """In its lap. With no laps it stops once the window is full, so it stays small for ever."""
    if constants.lap_steps is None:
        return step - _excess(step, constants.context - 1)
    return step % constants.lap_steps


def span_at(constants: Constants, time: Any) -> tuple[Any, Any]:
    """How many steps the window has, and the time of the first."""
    first_step = _excess(time + 1, constants.context)
    return time + 1 - first_step, first_step


def columns(window: Array, action_dim: int) -> tuple[Array, Array, Array]:
    """Its returns-to-go, observations and actions."""
    return window[..., 0], window[..., 1:-action_dim], window[..., -action_dim:]


def _ending_in(xp: Any, constants: Constants, window: Array, actions: Array) -> Array:
    """A copy, with these as its last actions."""
    kept = window.reshape(len(window), -1)[:, : -len(constants.action_middle)]
    return xp.concatenate([kept, scaled_actions(xp, constants, actions)], 1).reshape(window.shape)


def _after_reward(
    constants: Constants, networks: Networks, earned: Array, window: Array, span: tuple[Any, Any]
) -> Array:
    """With the reward for the window's last step, if that needs no word from outside."""
    if constants.reward_source == "model":
        return earned + (
            constants.reward_mean + networks("reward", window, *span) * constants.reward_std
        )
    return earned + constants.reward_mean if constants.reward_source == "mean" else earned


def _excess(count: Any, limit: int) -> Any:
    return (count - limit) * (count > limit)
