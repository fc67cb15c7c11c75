"""What a variant declares. Everything outside this folder asks this, and never goes by its name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `--help` and `report` read the declarations, and import no torch
    from torch import Tensor, nn

    from cdt_fast.method.learner import Learner
    from cdt_fast.method.networks import Architecture
    from cdt_fast.method.preparation import Preparation
    from cdt_fast.method.terms import Loss
    from cdt_fast.ops.interface import Batch

TOKENS = ("return", "observation", "action")


@dataclass(frozen=True)
class Network:
    """A causal transformer over the tokens that it `reads`, with a linear head at one of them."""

    reads: tuple[str, ...]
    answers_at: str
    outputs: int | None = None  # None: one for each action

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads", tuple(self.reads))
        if self.reads not in (TOKENS, TOKENS[1:]) or self.answers_at not in self.reads:
            raise ValueError(f"a network reads {TOKENS} or {TOKENS[1:]}, and answers at one")
        if self.outputs is not None and not (type(self.outputs) is int and self.outputs > 0):
            raise ValueError("a network's outputs must be a positive whole number, or None")


RETURN_POLICY = Network(TOKENS, answers_at="observation")
PLAIN_POLICY = Network(TOKENS[1:], answers_at="observation")
# It must not read returns-to-go: two in a row give the reward away.
REWARD_MODEL = Network(TOKENS[1:], answers_at="action", outputs=1)
# A policy file holds these alone, so that acting needs none of the variant's code.
ACTING = {"policy": (RETURN_POLICY, PLAIN_POLICY), "reward": (REWARD_MODEL,)}
POLICY_METRICS = {"action_error": "Action error"}


class Variant:
    """A method of training. docs/variants.md shows how to write one.

    It acts by its network `policy`. If that reads returns, they fall by the estimates of its
    network `reward`, or else by the true rewards.
    """

    name = ""
    networks: Mapping[str, Network] = MappingProxyType({})
    metrics: Mapping[str, str] = MappingProxyType({})
    """What `step` returns, each with the title of its panel in curves.png."""
    constrained = False
    """It has Eq. 4's multiplier α, and so a threshold on the action error."""
    conservative = False
    """Its reward model is biased on purpose."""
    valued = False
    """A critic is fitted to the log first, and windows come mostly from the better episodes."""
    timeless = False
    """Its networks do not know how long an episode has lasted, so its policy plays no laps."""
    presets: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """The settings in which it departs from a preset. Flags override them."""
    baselines: tuple[str, ...] = ("dt",)
    """The variants that a report compares it with, the nearest last."""

    def modules(self, size: Architecture) -> Mapping[str, nn.Module]:
        """Further PyTorch modules. `policy.x` moves with `policy`; `x` has its own optimiser."""
        return {}

    def preparation(self) -> Preparation:
        """What it fits to the log before its first step."""
        from cdt_fast.method.cdt_v.fitting import CriticPreparation
        from cdt_fast.method.preparation import Preparation

        return CriticPreparation() if self.valued else Preparation()

    def takes(self, setting: str) -> bool:
        """Whether that setting can change its runs."""
        if setting.startswith(("alpha_", "action_error_threshold")):
            return self.constrained
        if setting.startswith(("critic_", "discount")):
            return self.valued
        return setting != "target_return" or takes_target(self.networks)

    def step(self, learner: Learner, batch: Batch) -> Mapping[str, Loss | Tensor]:
        """Updates the networks once, and returns the metrics."""
        raise NotImplementedError

    def __str__(self) -> str:
        return self.name


def acting_networks(networks: Mapping[str, Network]) -> dict[str, Network]:
    """Raises ValueError if a policy could not act by these."""
    acting = {role: networks[role] for role in ACTING if role in networks}
    if "policy" not in acting:
        raise ValueError("it has no network named policy")
    for role, network in acting.items():
        if network not in ACTING[role]:
            raise ValueError(f"its {role} network must be {' or '.join(map(str, ACTING[role]))}")
    return acting


def takes_target(networks: Mapping[str, Network]) -> bool:
    return "return" in networks["policy"].reads


def reward_sources(networks: Mapping[str, Network]) -> tuple[str, ...]:
    """What the return-to-go can fall by, the default first."""
    others = ("true", "mean", "zero") if takes_target(networks) else ("zero",)
    return ("model", *others) if "reward" in networks else others
