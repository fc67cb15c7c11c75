"""The map between the user's units and the networks'."""

from dataclasses import dataclass

import numpy as np


def _reciprocal(spread: np.ndarray) -> np.ndarray:
    """0 where there is no spread: training saw nothing of such an input, so acting ignores it."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-30)


@dataclass(frozen=True)
class Scaling:
    """All float32."""

    observation_mean: np.ndarray  # [O]
    observation_std: np.ndarray  # [O], 0 for a constant
    action_low: np.ndarray  # [A]
    action_high: np.ndarray  # [A]
    reward_mean: np.ndarray  # [1]
    reward_std: np.ndarray  # [1], 0 for a constant
    return_scale: np.ndarray  # [1]

    @staticmethod
    def shapes(observation_dim: int, action_dim: int) -> dict[str, tuple[int, ...]]:
        sizes = {"observation": observation_dim, "action": action_dim}
        return {name: (sizes.get(name.split("_")[0], 1),) for name in Scaling.__annotations__}

    def affine(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """(shift, factor) for returns, observations, actions and rewards: (x − shift) × factor."""
        middle, reach = self.action_span()
        return [
            (np.zeros(1, np.float32), _reciprocal(self.return_scale)),
            (self.observation_mean, _reciprocal(self.observation_std)),
            (middle, _reciprocal(reach)),
            (self.reward_mean, _reciprocal(self.reward_std)),
        ]

    def action_span(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each action's range, and half of its length."""
        low, high = self.action_low / 2, self.action_high / 2
        return low + high, high - low

    def user_rewards(self, scaled: np.ndarray) -> np.ndarray:
        return self.reward_mean + scaled * self.reward_std
