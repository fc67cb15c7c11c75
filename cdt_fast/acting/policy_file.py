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
from cdt_fast.config import SIZES, VARIANT_NAME, within_limits
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.spec import Spec
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Network, acting_networks, takes_target
from cdt_fast.method.networks import Architecture, weight_shapes
from cdt_fast.method.variants import VARIANTS

NAME = "policy.safetensors"
VERSION = 3
COUNTS = ("horizon", "longest_episode", "steps_trained", "steps_planned")
FACTS = ("reference_returns", *COUNTS, "observation_ranges")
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
    horizon: int = 0  # these two are the task's as the run had it, which the dataset may decide
    reference_returns: tuple[float, float] | None = None
    steps_trained: int = 0
    steps_planned: int = 0

    @property
    def spec(self) -> Spec:
        return self.scaling.spec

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
    scaling = {f"scaling.{name}": torch.tensor(x) for name, x in contents.scaling.arrays().items()}
    header = {
        "variant": contents.variant,
        "networks": {role: dataclasses.asdict(x) for role, x in contents.networks.items()},
        "env": contents.env,
        "target_return": contents.target_return,
        "architecture": dataclasses.asdict(contents.size),
        **contents.spec.facts(),
        **{name: getattr(contents, name) for name in FACTS},
    }
    save_tensors(path, "policy", VERSION, contents.weights | scaling, header)


def load_policy_file(path: Path) -> PolicyFile:
    path = path / NAME if path.is_dir() else path
    tensors, header = load_tensors(path, "policy", VERSION)
    try:
        variant, env, sizes = header["variant"], header["env"], header["architecture"]
        # Before version 3 there were no choices, so the networks' vectors were the user's.
        widths = {f"{role}_width": sizes[f"{role}_dim"] for role in Spec._fields}
        spec = Spec.from_facts(widths | header)
        size = Architecture.of(spec, [sizes[name] for name in SIZES], sizes["time_steps"])
        if not (re.fullmatch(VARIANT_NAME, variant) and isinstance(env, str | None)):
            raise ValueError("the variant or task is unknown")
        networks, target = _networks(header), None
        if takes_target(networks):
            target = within_limits("target_return", header["target_return"], False, "target_return")
        # Kernels trust these sizes, so a file must not get past here with a wrong one.
        for name in SIZES:
            within_limits(name, getattr(size, name), called=name)
        if not (type(size.time_steps) is int and size.time_steps > 0):
            raise ValueError("a size is not a positive whole number")
        if size.width % size.heads:
            raise ValueError("the heads do not divide the width")
        optional = _optional_facts(header, spec.observation.width)
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise InputError(f"{path}: its header is damaged ({error}).") from error

    scaling_shapes = Scaling.shapes(spec)
    shapes = {f"scaling.{name}": shape for name, shape in scaling_shapes.items()}
    for role, network in networks.items():
        shapes |= {f"{role}.{name}": shape for name, shape in weight_shapes(size, network).items()}
    stored, tensors = tensors, {name: tensor.float() for name, tensor in tensors.items()}
    check_shapes(path, tensors, shapes)
    check_sum(path, stored, header)
    scaling = Scaling(spec, *(tensors.pop(f"scaling.{name}").numpy() for name in scaling_shapes))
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


def _optional_facts(header: dict[str, Any], readings: int) -> dict[str, Any]:
    facts: dict[str, Any] = {name: int(header.get(name, 0)) for name in COUNTS}
    if not all(0 <= count <= 2**62 for count in facts.values()):
        raise ValueError("a count is out of range")
    if header.get("reference_returns"):
        low, high = map(float, header["reference_returns"])
        facts["reference_returns"] = low, high
    ranges = tuple((float(low), float(high)) for low, high in header.get("observation_ranges", ()))
    if len(ranges) not in (0, readings) or not all(
        -math.inf < a <= b < math.inf for a, b in ranges
    ):
        raise ValueError(
            f"observation_ranges must have rising numbers for each of {readings} columns"
        )
    return facts | {"observation_ranges": ranges}
