"""`--init`: a run that starts from a trained policy."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cdt_fast.acting.matching import matched
from cdt_fast.acting.policy_file import PolicyFile, load_policy_file
from cdt_fast.config import SIZES, TrainConfig, flag
from cdt_fast.config.record import INIT
from cdt_fast.data.kinds import find_spec, logged_choice
from cdt_fast.data.levels import MOST_LEVELS
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.spec import Choice, Space, Spec
from cdt_fast.data.store import Dataset
from cdt_fast.envs.fields import column_names, listing
from cdt_fast.envs.tasks import Task
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import takes_target
from cdt_fast.method.variants import VARIANTS, find_variant


@dataclass(frozen=True)
class Init:
    path: Path
    policy: PolicyFile
    fingerprint: str

    @classmethod
    def load(cls, path: Path) -> "Init":
        try:
            policy = load_policy_file(path)
        except InputError as error:
            raise InputError(f"--init {error}") from error
        scales = {name: torch.tensor(x) for name, x in policy.scaling.arrays().items()}
        content = safetensors.torch.save(policy.weights | scales)
        return cls(path, policy, hashlib.sha256(content).hexdigest())

    def mismatch(self, cause: str) -> InputError:
        return InputError(f"--init {self.path}: {cause}")

    def settings(self, config: TrainConfig) -> TrainConfig:
        """With the policy's sizes and, unless another is asked for, its variant."""
        policy, sizes = self.policy, {name: getattr(self.policy.size, name) for name in SIZES}
        for name, size in sizes.items():
            if (asked := getattr(config, name)) not in (None, size):
                raise self.mismatch(f"it has {flag(name)} {size}, not {asked}. Leave that out.")
        if config.variant is None and policy.variant not in VARIANTS:
            raise self.mismatch(
                f"its variant {policy.variant} is not built in. Pass that Variant from Python, "
                "or name another with --variant."
            )
        variant = config.variant or policy.variant
        if takes_target(find_variant(variant).networks) != policy.takes_target:
            raise self.mismatch(
                f"a {policy.variant} policy cannot become a {variant} one, since only one of "
                "them reads a return. Leave out --variant, or --init."
            )
        return dataclasses.replace(config, variant=variant, **sizes)

    def aligned(self, data: Dataset) -> Dataset:
        """The data in the policy's order of columns, which programs that call it rely on."""
        for role in ("observation", "action"):
            space, width = getattr(self.policy.spec, role), getattr(data, f"{role}s").shape[1]
            fields, own_width = space.fields, space.width
            if fields and data.fields(role):
                ours, theirs = (column_names(x, width, role) for x in (fields, data.fields(role)))
                self._check_names(role, ours, theirs, data.source)
            elif width != own_width:
                raise self.mismatch(f"it has {own_width} {role}s, but {data.source} has {width}.")
        return matched(self.policy, data, adds_words=True)

    def spec(self, data: Dataset, task: Task | None) -> Spec:
        """The `aligned` data's, with the policy's choices, each with the options of both."""

        def joint(role: str, new: Space, old: Space) -> Space:
            choices = []
            for columns, known in old.choices:
                options = sorted({*known, *logged_choice(data, role, list(columns)).options})
                is_declared = set(columns) <= {i for x in new.choices for i in x.columns}
                if is_declared or len(options) <= max(len(known), MOST_LEVELS):
                    choices.append(Choice(columns, tuple(options)))
            return dataclasses.replace(new, choices=tuple(choices))

        return Spec(*map(joint, Spec._fields, find_spec(data, task), self.policy.spec))

    def _check_names(self, role: str, ours: list[str], theirs: list[str], source: str) -> None:
        lacking, extra = sorted(set(ours) - set(theirs)), sorted(set(theirs) - set(ours))
        if lacking or extra:
            causes = [f"lacks {listing(lacking)}"] * bool(lacking)
            causes += [f"also has {listing(extra)}"] * bool(extra)
            raise self.mismatch(
                f"among its {role}s, {source} {' and '.join(causes)}. The policy has "
                f"{listing(ours)}. Name just those with --{role}-columns."
            )

    def copy_into(self, weights: Mapping[str, Tensor], scaling: Scaling) -> None:
        """Any network that the policy lacks stays as it is."""
        old = dataclasses.replace(self.policy.scaling, spec=scaling.spec)
        seen, done = map(_sources, scaling.spec, self.policy.spec)
        for name, live in weights.items():
            if name not in self.policy.weights:
                continue
            weight, (role, _, part) = self.policy.weights[name], name.partition(".")
            if part == "embed.time":  # it follows the new episodes' length
                weight = weight[torch.arange(len(live)).clamp(max=len(weight) - 1)]
            elif part == "embed.inputs":
                kinds = len(self.policy.networks[role].reads)
                size = self.policy.size
                parts = weight.split([kinds - 2, size.observation_dim, size.action_dim, kinds])
                rows = parts[0], _taken(parts[1], seen), _taken(parts[2], done), parts[3]
                weight = _rescaled_inputs(torch.cat(rows), kinds, old, scaling)
            elif name in ("policy.head.weight", "policy.head.bias"):
                weight = _taken(weight, done)
            live.copy_(weight)
        _rescale_head(weights, old, scaling)


def find_init(config: TrainConfig, saved: Mapping[str, Any]) -> Init | None:
    """A resumed run has a copy of its own, so the original may have moved or changed."""
    path = None if config.init is None else Path(config.init).expanduser()
    if not saved:
        return None if path is None else Init.load(path)
    began_with, copy = saved.get("init_fingerprint"), Path(config.out or "").expanduser() / INIT
    if began_with is None:
        if path is not None:
            raise InputError(f"{config.out}: this run began with no --init. Leave that out.")
        return None
    init = Init.load(copy if copy.exists() or path is None else path)
    if init.fingerprint != began_with:
        raise init.mismatch(f"this is not the policy that {config.out} began with.")
    return init


def _sources(new: Space, old: Space) -> list[int]:
    """For each number of the new networks' vector, its place in the old; -1 if it had none."""

    def meanings(space: Space) -> list[Any]:
        return [*space.amounts.tolist(), *space.options]

    places = {meaning: i for i, meaning in enumerate(meanings(old))}
    return [places.get(meaning, -1) for meaning in meanings(new)]


def _taken(weight: Tensor, rows: list[int]) -> Tensor:
    """Row -1 is zero."""
    return torch.cat([weight, weight.new_zeros(1, *weight.shape[1:])])[rows]


def _rescaled_inputs(weight: Tensor, kinds: int, old: Scaling, new: Scaling) -> Tensor:
    """The same tokens from inputs that are scaled anew. An input that was ignored begins at 0."""
    weight, start = weight.clone(), 0
    for kind in range(-kinds, 0):
        (old_shift, old_factor), (shift, factor) = (x.affine()[:3][kind] for x in (old, new))
        rows = weight[start : (start := start + len(shift))]
        weight[kind] += torch.from_numpy((shift - old_shift) * old_factor) @ rows
        gain = np.divide(old_factor, factor, out=np.ones_like(factor), where=factor != 0)
        rows *= torch.from_numpy(gain)[:, None]
    return weight


def _rescale_head(weights: Mapping[str, Tensor], old: Scaling, new: Scaling) -> None:
    """Nearly the same actions within a new range: under the tanh, no line gives just the same."""
    (old_middle, old_reach), (middle, reach) = old.action_span(), new.action_span()
    scaled = np.linspace(-0.95, 0.95, 39)
    moved = ((old_middle != middle) | (old_reach != reach)) & (reach > 0)
    for output, i in enumerate(new.spec.action.amounts):
        if not moved[i]:
            continue
        wanted = ((old_middle[i] + scaled * old_reach[i] - middle[i]) / reach[i]).clip(-0.95, 0.95)
        gain, shift = np.polyfit(np.arctanh(scaled), np.arctanh(wanted), 1)
        weights["policy.head.weight"][output].mul_(gain)
        weights["policy.head.bias"][output].mul_(gain).add_(shift)
