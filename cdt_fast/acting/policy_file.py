"""policy.safetensors: all that acting needs."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdt_fast.acting.tensor_file import check_shapes, check_sum, load_tensors, save_tensors
from cdt_fast.config import VARIANT_NAME, within_limits
from cdt_fast.data.levels import MOST_LEVELS, Levels
from cdt_fast.data.scaling import Scaling
from cdt_fast.envs.fields import Fields
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Network, acting_networks, takes_target
from cdt_fast.method.networks import Architecture, weight_shapes
from cdt_fast.method.variants import VARIANTS

NAME = "policy.safetensors"
VERSION = 2
COUNTS = ("horizon", "longest_episode", "steps_trained", "steps_planned")
FACTS = (
    *("observation_fields", "action_fields", "reference_returns", *COUNTS),
    *("action_levels", "observation_ranges"),
)
MAX_TIME_STEPS = 4_096
FAMILIAR_MARGIN = 0.25  # of a reading's range in training, on either side

Ranges = tuple[tuple[float, ...], ...]  # each reading's least and greatest


@dataclass(frozen=True)
class PolicyFile:
    variant: str
    networks: dict[str, Network]  # those that act
    env: str | None
    target_return: float | None
    size: Architecture
    scaling: Scaling
    weights: dict[str, Tensor]  # as `role.name`
    longest_episode: int
    observation_ranges: Ranges
    action_levels: Levels = ()  # empty where none were looked for
    observation_fields: Fields = ()
    action_fields: Fields = ()
    horizon: int = 0  # these two are the task's as the run had it, which the dataset may decide
    reference_returns: tuple[float, float] | None = None
    steps_trained: int = 0
    steps_planned: int = 0

    @property
    def takes_target(self) -> bool:
        return takes_target(self.networks)

    @property
    def has_clock(self) -> bool:
        """Whether its actions depend on how far an episode has got."""
        return self.takes_target or self.size.time_steps > 1 or self.longest_episode == 1

    @property
    def window_steps(self) -> int:
        """The longest history that it acts on: none longer than training saw."""
        context = self.size.context
        return context if self.has_clock else min(context, self.longest_episode)

    @property
    def lap_steps(self) -> int | None:
        """How long the networks know an episode to last; None if they cannot tell."""
        return max(self.longest_episode, self.size.time_steps) if self.has_clock else None

    def familiar_bounds(self) -> np.ndarray:
        """[2, O] float32: a reading outside these lies far outside the training data."""
        low, high = np.transpose(self.observation_ranges)
        wobble = 8 * np.spacing(np.abs(self.scaling.observation_mean))  # a constant's, by rounding
        margin = wobble + FAMILIAR_MARGIN * (high - low)
        largest = np.finfo(np.float32).max
        return np.clip([low - margin, high + margin], -largest, largest).astype(np.float32)

    def training_note(self) -> str:
        """Empty if its run went to the end."""
        if self.steps_trained >= self.steps_planned:
            return ""
        return (
            f"This policy is from step {self.steps_trained:,} of {self.steps_planned:,}: its run "
            "has not finished. `train --resume` continues it."
        )


def save_policy_file(path: Path, contents: PolicyFile) -> None:
    scaling = {f"scaling.{name}": torch.tensor(x) for name, x in vars(contents.scaling).items()}
    header = {
        "variant": contents.variant,
        "networks": {role: dataclasses.asdict(x) for role, x in contents.networks.items()},
        "env": contents.env,
        "target_return": contents.target_return,
        "architecture": dataclasses.asdict(contents.size),
        **{name: getattr(contents, name) for name in FACTS},
    }
    save_tensors(path, "policy", VERSION, contents.weights | scaling, header)


def load_policy_file(path: Path) -> PolicyFile:
    path = path / NAME if path.is_dir() else path
    tensors, header = load_tensors(path, "policy", VERSION)
    try:
        variant, env, size = (
            header["variant"],
            header["env"],
            Architecture(**header["architecture"]),
        )
        if not (re.fullmatch(VARIANT_NAME, variant) and isinstance(env, str | None)):
            raise ValueError("the variant or task is unknown")
        networks, target = _networks(header), None
        if takes_target(networks):
            target = within_limits("target_return", header["target_return"], False, "target_return")
        # Kernels trust these sizes, so a file must not get past here with a wrong one.
        for name in ("context", "width", "layers", "heads"):
            within_limits(name, getattr(size, name), called=name)
        if not all(type(value) is int and value > 0 for value in vars(size).values()):
            raise ValueError("a size is not a positive whole number")
        if size.width % size.heads:
            raise ValueError("the heads do not divide the width")
        optional = _optional_facts(header, size)
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise InputError(f"{path}: its header is damaged ({error}).") from error

    scaling_shapes = Scaling.shapes(size.observation_dim, size.action_dim)
    shapes = {f"scaling.{name}": shape for name, shape in scaling_shapes.items()}
    for role, network in networks.items():
        shapes |= {f"{role}.{name}": shape for name, shape in weight_shapes(size, network).items()}
    stored, tensors = tensors, {name: tensor.float() for name, tensor in tensors.items()}
    check_shapes(path, tensors, shapes)
    check_sum(path, stored, header)
    scaling = Scaling(**{name: tensors.pop(f"scaling.{name}").numpy() for name in scaling_shapes})
    return _migrated(PolicyFile(variant, networks, env, target, size, scaling, tensors, **optional))


def _migrated(contents: PolicyFile) -> PolicyFile:
    """With stand-ins for what early releases did not record, under which it acts as it did."""
    size, scaling, longest = contents.size, contents.scaling, contents.longest_episode
    if not longest and size.time_steps == MAX_TIME_STEPS:
        # The table was cut short. This many mean rewards make up the data's largest return.
        steps = scaling.return_scale.item() / max(abs(scaling.reward_mean.item()), 1e-30)
        longest = max(round(min(steps, 2**31)), MAX_TIME_STEPS)
    longest = longest or (size.time_steps if contents.has_clock else size.context + 1)
    # With the margin, 8 deviations are familiar.
    reach = np.outer(scaling.observation_std, [-8, 8]) / (1 + 2 * FAMILIAR_MARGIN)
    usual = tuple(map(tuple, (scaling.observation_mean[:, None] + reach).tolist()))
    ranges = contents.observation_ranges or usual
    return dataclasses.replace(contents, longest_episode=longest, observation_ranges=ranges)


def _networks(header: dict[str, Any]) -> dict[str, Network]:
    if "networks" not in header:  # the format leaves this key optional for a built-in variant
        return acting_networks(VARIANTS[header["variant"]].networks)
    return acting_networks({role: Network(**x) for role, x in header["networks"].items()})


def _optional_facts(header: dict[str, Any], size: Architecture) -> dict[str, Any]:
    facts: dict[str, Any] = {name: int(header.get(name, 0)) for name in COUNTS}
    if not all(0 <= count <= 2**62 for count in facts.values()):
        raise ValueError("a count is out of range")
    for role in ("observation", "action"):
        fields = tuple((str(name), int(width)) for name, width in header.get(f"{role}_fields", ()))
        if fields and sum(width for _, width in fields) != getattr(size, f"{role}_dim"):
            raise ValueError(f"the {role}'s fields do not add up to its size")
        facts[f"{role}_fields"] = fields
    if header.get("reference_returns"):
        low, high = map(float, header["reference_returns"])
        facts["reference_returns"] = low, high
    levels = facts["action_levels"] = _rising(header, "action_levels", size.action_dim)
    ranges = _rising(header, "observation_ranges", size.observation_dim)
    if any(len(x) > MOST_LEVELS for x in levels) or any(len(x) != 2 for x in ranges):
        raise ValueError("a list of levels or a range has the wrong length")
    return facts | {"observation_ranges": ranges}


def _rising(header: dict[str, Any], name: str, count: int) -> tuple[tuple[float, ...], ...]:
    """That many lists of rising numbers, or none."""
    rows = tuple(tuple(map(float, row)) for row in header.get(name, ()))
    is_sound = all(all(map(math.isfinite, row)) and list(row) == sorted(row) for row in rows)
    if not is_sound or len(rows) not in (0, count):
        raise ValueError(f"{name} must have rising numbers for each of {count} columns")
    return rows
