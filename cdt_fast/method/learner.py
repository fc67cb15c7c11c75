"""Algorithm 1 of the paper. docs/paper.md states each reading taken."""

import math

import torch
from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.method.networks import Architecture, Transformer, initial_weights, roles
from cdt_fast.method.optimizer import FlatAdamW, make_schedule
from cdt_fast.ops.interface import Batch, Dropout, Dual, Ops
from cdt_fast.ops.stream import POLICY_SITES, REWARD_FIT_SITES, REWARD_SCORE_SITES


class Learner:
    """φ, θ and α, and all else that a step changes."""

    def __init__(
        self, size: Architecture, settings: Settings, ops: Ops, device: torch.device
    ) -> None:
        self.size, self.settings, self.ops = size, settings, ops
        self.schedule = make_schedule(settings, device)
        self.dropout = Dropout(settings.dropout, self.schedule.clock)
        self.totals = self.schedule.table.new_zeros(4)
        self.one, self.minus_one = self.totals.new_tensor([1, -1])

        generator = torch.Generator().manual_seed(settings.seed)
        shared = settings, self.schedule, ops, ops.splits(size.trunk)
        self.optimizers = {
            role: FlatAdamW(initial_weights(size, role, generator), *shared)
            for role in roles(settings.variant)
        }
        self.policy = Transformer(size, "policy", self.optimizers["policy"].weights, ops)
        self.has_reward_model = "reward" in self.optimizers
        self.conservative = settings.variant in ("cdt", "dt-cr")
        if self.has_reward_model:
            self.reward = Transformer(size, "reward", self.optimizers["reward"].weights, ops)
            self.frozen_reward = Transformer(
                size, "reward", self.optimizers["reward"].frozen(), ops
            )
        self.dual = _initial_dual(settings, device) if settings.variant == "cdt" else None

    def step(self, batch: Batch) -> None:
        """One pass of Algorithm 1: update θ, then φ, then α. Nothing is read back to the host."""
        ops = self.ops

        # φ does not move until Eq. 2, so one pass serves both updates.
        hidden = self.policy(batch, (batch.actions,), self.dropout.at(POLICY_SITES))
        proposed, error = ops.action_head(hidden, self.policy.head, batch)

        reward_terms = None
        if self.has_reward_model:  # Eq. 1, with the logged and generated passes as one batch
            actions = (batch.actions, proposed.detach()) if self.conservative else (batch.actions,)
            hidden = self.reward(batch, actions, self.dropout.at(REWARD_FIT_SITES))
            reward_terms = ops.reward_loss(hidden, self.reward.head, batch)
            self.optimizers["reward"].descend((self.one, reward_terms))
            reward_terms = reward_terms.detach()

        if self.dual is not None:  # Eq. 2, in a fresh pass, since θ has just moved
            hidden = self.frozen_reward(batch, (proposed,), self.dropout.at(REWARD_SCORE_SITES))
            estimate = ops.mean_reward(hidden, self.frozen_reward.head, batch)
            alpha = self.dual.state[0]
            self.optimizers["policy"].descend((alpha, error), (self.minus_one, estimate))
        else:
            self.optimizers["policy"].descend((self.one, error))

        ops.finish_step(
            error.detach(), reward_terms, self.dual, self.totals, self.schedule
        )  # Eq. 4

    def take_metrics(self) -> dict[str, float]:
        """Mean losses since the last call, and α now. Waits for the device."""
        squared_error, hinge, action_error, steps = self.totals.tolist()
        self.totals.zero_()
        if not steps:
            return {}
        metrics = {"action_error": action_error / steps}
        if self.has_reward_model:
            metrics["reward_loss"] = squared_error / steps
        if self.conservative:
            metrics["hinge"] = hinge / steps
        if self.dual is not None:
            metrics["alpha"] = self.dual.state[0].item()
        return metrics

    def weights(self) -> dict[str, Tensor]:
        """Live views of both networks' weights, as `role.name`."""
        return self._named("values", prefix="")

    def state(self) -> dict[str, Tensor]:
        """Live views of everything that one step hands to the next, under stable names."""
        state = self.weights() | self._named("mean", "mean.") | self._named("variance", "variance.")
        state |= {"clock": self.schedule.clock, "totals": self.totals}
        return state if self.dual is None else state | {"dual": self.dual.state}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """In place, so that a captured graph sees it."""
        for optimizer in self.optimizers.values():
            for buffer in (optimizer.state.values, optimizer.state.mean, optimizer.state.variance):
                buffer.zero_()  # a step that diverged leaves NaN in the gaps between weights
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    def _named(self, buffer: str, prefix: str) -> dict[str, Tensor]:
        return {
            f"{prefix}{role}.{name}": view
            for role, optimizer in self.optimizers.items()
            for name, view in optimizer.named(getattr(optimizer.state, buffer)).items()
        }


def _initial_dual(settings: Settings, device: torch.device) -> Dual:
    alpha = min(max(1.0, settings.alpha_min), settings.alpha_max)
    return Dual(
        torch.tensor([alpha, math.log(alpha), 0, 0], dtype=torch.float32, device=device),
        settings.action_error_threshold,
        settings.alpha_learning_rate,
        math.log(max(settings.alpha_min, 1e-30)),  # as good as 0, and finite in a kernel
        math.log(settings.alpha_max),
    )
