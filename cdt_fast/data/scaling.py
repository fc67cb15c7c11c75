"""The map between the user's units and the networks'."""

from dataclasses import dataclass

import numpy as np

from cdt_fast.data.spec import Space, Spec


def _reciprocal(spread: np.ndarray) -> np.ndarray:
    """0 where there is no spread: training saw nothing of such an input, so acting ignores it."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-30)


@dataclass(frozen=True)
class Scaling:
    """Float32 figures for each of the user's columns. Those of a choice go unused."""

    spec: Spec
    observation_mean: np.ndarray  # [O]
    observation_std: np.ndarray  # [O], 0 for a constant
    action_low: np.ndarray  # [A]
    action_high: np.ndarray  # [A]
    reward_mean: np.ndarray  # [1]
    reward_std: np.ndarray  # [1], 0 for a constant
    return_scale: np.ndarray  # [1]

    @staticmethod
    def shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
        """Of its arrays."""
        sizes = {role: space.width for role, space in spec._asdict().items()}
        _, *names = Scaling.__annotations__
        return {name: (sizes.get(name.split("_")[0], 1),) for name in names}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.shapes(self.spec)}

    def affine(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """(shift, factor) for returns, observations, actions and rewards: (x − shift) × factor.

        Observations and actions are encoded first, and their one-hots stay as they are.
        """
        (middle, reach), (seen, done) = self.action_span(), self.spec
        return [
            (np.zeros(1, np.float32), _reciprocal(self.return_scale)),
            (
                seen.by_dim(self.observation_mean, 0),
                seen.by_dim(_reciprocal(self.observation_std), 1),
            ),
            (done.by_dim(middle, 0), done.by_dim(_reciprocal(reach), 1)),
            (self.reward_mean, _reciprocal(self.reward_std)),
        ]

    def space_of(self, array: str) -> Space:
        """Of one of a dataset's arrays, by its name."""
        return self.spec._asdict().get(array.removesuffix("s"), Space(1))

    def action_span(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each action's range, and half of its length."""
        low, high = self.action_low / 2, self.action_high / 2
        return low + high, high - low

    def user_rewards(self, scaled: np.ndarray) -> np.ndarray:
        return self.reward_mean + scaled * self.reward_std
