"""One step of acting, for N episodes side by side: Figure 1's evaluation.

`Policy` runs this on NumPy arrays and the ONNX export traces it on tensors, so it keeps to what
both libraries spell alike, and takes the library as `xp`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cdt_fast.acting.policy_file import PolicyFile

Array = Any
# A window, how many of its last rows are real, and the time of the first of those, give the scaled
# actions [N, A] and rewards [N] of the last.
Networks = Callable[[Array, Any, Any], tuple[Array, Array]]


class Rules(NamedTuple):
    context: int
    lap_steps: int | None
    adds_estimates: bool
    return_factor: Array
    observation_shift: Array
    observation_factor: Array
    action_middle: Array
    action_reach: Array
    action_low: Array
    action_high: Array
    reward_mean: Array
    reward_std: Array

    @classmethod
    def of(cls, xp: Any, contents: PolicyFile, reward_source: str) -> "Rules":
        scaling = contents.scaling
        (_, return_factor), observations, _, rewards = scaling.affine()
        actions = *scaling.action_span(), scaling.action_low, scaling.action_high
        arrays = return_factor, *observations, *actions, rewards[0], scaling.reward_std
        adds = reward_source in ("model", "mean")  # with no model, the scaled estimate is 0
        return cls(contents.window_steps, contents.lap_steps, adds, *map(xp.asarray, arrays))


class State(NamedTuple):
    """All zeros as an episode begins."""

    step: Any
    earned: Array  # [N] float64, according to the reward source
    banked: Array  # [N] float64, the part of that from before this lap
    window: Array  # [N, K, 1 + O + A]: scaled returns-to-go, observations and actions, newest last


def act(
    xp: Any, rules: Rules, networks: Networks, state: State, observations: Array, target: Any
) -> tuple[Array, State]:
    """[N, O] -> actions [N, A], both in the user's units, and the next state."""
    step, earned, banked, window = state
    time, motors = _time(rules, step), len(rules.action_low)
    banked = xp.where(time == 0, earned, banked)
    to_go = (target - (earned - banked)) * rules.return_factor
    row = (
        xp.asarray(to_go, dtype=xp.float32)[:, None],
        (observations - rules.observation_shift) * rules.observation_factor,
        window[:, -1, -motors:],  # a placeholder: the policy cannot see its own action
    )
    # Each window is computed afresh: cached keys would be stale once it starts to slide.
    window = xp.concatenate([window[:, 1:], xp.concatenate(row, 1)[:, None]], 1)
    first_step = _excess(time + 1, rules.context)

    actions, rewards = networks(window, time + 1 - first_step, first_step)

    window[:, -1, -motors:] = actions
    if rules.adds_estimates:
        earned = earned + (rules.reward_mean + rewards * rules.reward_std)
    actions = rules.action_middle + actions * rules.action_reach
    actions = xp.minimum(xp.maximum(actions, rules.action_low), rules.action_high)
    return actions, State(step + 1, earned, banked, window)


def _time(rules: Rules, step: Any) -> Any:
    """In its lap. With no laps it stops once the window is full, so it stays small for ever."""
    if rules.lap_steps is None:
        return step - _excess(step, rules.context - 1)
    return step % rules.lap_steps


def _excess(count: Any, limit: int) -> Any:
    return (count - limit) * (count > limit)


def columns(window: Array, motors: int) -> tuple[Array, Array, Array]:
    """Its returns-to-go, observations and actions."""
    return window[..., 0], window[..., 1:-motors], window[..., -motors:]
