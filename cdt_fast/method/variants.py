"""Algorithm 1 of the paper, and its baselines. The equations are in `losses.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from cdt_fast.config import Settings, TrainConfig, resolve_settings
from cdt_fast.errors import InputError
from cdt_fast.method.cdt_v import CDTV
from cdt_fast.method.declaration import (
    PLAIN_POLICY,
    POLICY_METRICS,
    RETURN_POLICY,
    REWARD_MODEL,
    Variant,
)

if TYPE_CHECKING:
    from cdt_fast.method.learner import Learner
    from cdt_fast.method.terms import Metrics
    from cdt_fast.ops.interface import Batch

REWARD_METRICS = {"reward_loss": "Reward model"}


class CDT(Variant):
    name = "cdt"
    networks = {"policy": RETURN_POLICY, "reward": REWARD_MODEL}
    metrics = POLICY_METRICS | REWARD_METRICS | {"hinge": "Reward model"}
    constrained = conservative = True
    baselines: tuple[str, ...] = ("dt", "dt-cr")

    def step(self, learner: Learner, batch: Batch) -> Metrics:
        """One pass of Algorithm 1: update θ, then φ, then α."""
        policy, reward, fixed = learner["policy"], learner["reward"], learner.frozen("reward")

        # φ does not move until Eq. 2, so one pass serves both updates.
        proposed, error = learner.action_error(policy(batch), policy.head, batch)

        both = reward(batch, batch.actions, proposed.detach())
        squared, hinge = learner.reward_loss(both, reward.head, batch)
        learner.descend("reward", squared + hinge)  # Eq. 1

        # A fresh pass, since θ has just moved.
        estimate = learner.mean_reward(fixed(batch, proposed), fixed.head, batch)
        learner.descend("policy", learner.alpha * error - estimate)  # Eq. 2

        learner.update_alpha(error)  # Eq. 4
        return {"action_error": error, "reward_loss": squared, "hinge": hinge}


class DTR(Variant):
    """A Decision Transformer, with a reward model for acting."""

    name = "dt-r"
    networks = CDT.networks
    metrics = POLICY_METRICS | REWARD_METRICS

    def step(self, learner: Learner, batch: Batch) -> Metrics:
        policy, reward = learner["policy"], learner["reward"]
        proposed, error = learner.action_error(policy(batch), policy.head, batch)
        rivals = [proposed.detach()] if self.conservative else []
        squared, hinge = learner.reward_loss(
            reward(batch, batch.actions, *rivals), reward.head, batch
        )
        learner.descend("reward", squared + hinge)
        learner.descend("policy", error)
        return {"action_error": error, "reward_loss": squared, "hinge": hinge}


class DTCR(DTR):
    """The same, with Eq. 1's hinge."""

    name = "dt-cr"
    metrics = CDT.metrics
    conservative = True
    baselines = ("dt", "dt-r")


class DT(Variant):
    """The Decision Transformer, which needs the true rewards to act."""

    name = "dt"
    networks = {"policy": RETURN_POLICY}
    metrics = POLICY_METRICS
    baselines: tuple[str, ...] = ()

    def step(self, learner: Learner, batch: Batch) -> Metrics:
        policy = learner["policy"]
        _, error = learner.action_error(policy(batch), policy.head, batch)
        learner.descend("policy", error)
        return {"action_error": error}


class BC(DT):
    """Behaviour cloning: no return token, and so no target and no reward."""

    name = "bc"
    networks = {"policy": PLAIN_POLICY}
    baselines = ("dt",)


class RewardFit(Variant):
    """No policy: it takes the hinge's bias out of a trained reward model."""

    name = "reward-fit"
    networks = {"reward": REWARD_MODEL}
    metrics = REWARD_METRICS

    def step(self, learner: Learner, batch: Batch) -> Metrics:
        reward = learner["reward"]
        squared, _ = learner.reward_loss(reward(batch), reward.head, batch)
        learner.descend("reward", squared)
        return {"reward_loss": squared}


VARIANTS = {variant.name: variant for variant in (CDT(), DTCR(), DTR(), DT(), BC(), CDTV())}
PAPER_VARIANTS = tuple(VARIANTS)[:4]  # in the order of its table

if TYPE_CHECKING:
    VariantName = str
else:
    VariantName = Literal[*VARIANTS]


def find_variant(variant: object) -> Variant:
    """A built-in one by its name, or a user's own."""
    if isinstance(variant, Variant):
        return variant
    if not (isinstance(variant, str) and variant in VARIANTS):
        raise InputError(
            f"--variant must be one of {', '.join(VARIANTS)}, or from Python an instance of "
            f"cdt_fast.Variant; not {variant!r}."
        )
    return VARIANTS[variant]


def settings_for(config: TrainConfig, preset: str) -> Settings:
    variant = config.variant
    own = variant if isinstance(variant, Variant) else VARIANTS.get(str(variant), Variant())
    return resolve_settings(config, preset, **own.presets.get(preset, {}))
