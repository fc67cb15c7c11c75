"""Moves a variant's ordinary PyTorch modules into the optimisers' flat buffers."""

import threading
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Variant
from cdt_fast.method.networks import Architecture
from cdt_fast.method.optimizer import FlatAdamW

_SEEDING = threading.Lock()  # modules draw their first weights from PyTorch's one generator
BUFFERS = "buffers."  # in a checkpoint, before all that no optimiser moves
RESERVED = ("mean", "variance", "totals", "buffers")  # these begin other names in a checkpoint


def initial_modules(
    variant: Variant, size: Architecture, seed: int, initial: dict[str, dict[str, Tensor]]
) -> dict[str, nn.Module]:
    """Also adds their parameters to `initial`, by optimiser and name."""
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        modules = dict(variant.modules(size))
    seen: set[int] = set()
    for key, module in modules.items():
        for name, parameter in module.named_parameters(key):
            role, _, own = name.partition(".")
            if key in variant.networks or role in RESERVED or own in initial.get(role, {}):
                raise InputError(f"variant {variant}: the name {key!r} is taken. Choose another.")
            if id(parameter) in seen:
                raise InputError(f"variant {variant}: {name} is in two modules. Make them one.")
            seen.add(id(parameter))
            if parameter.requires_grad:
                initial.setdefault(role, {})[own] = parameter.detach()
    return modules


def adopt(
    modules: Mapping[str, nn.Module], optimizers: Mapping[str, FlatAdamW], device: torch.device
) -> dict[str, Tensor]:
    """Points each module at its optimiser's weights. Returns their other state, by name."""
    buffers: dict[str, Tensor] = {}
    for key, module in modules.items():
        module.to(device, torch.float32)
        flat = {}
        for name, parameter in module.named_parameters(key):
            role, _, own = name.partition(".")
            if parameter.requires_grad:
                flat[parameter] = optimizers[role].weights[own].value
            else:
                buffers[BUFFERS + name] = parameter.detach()
        for part in module.modules():
            for name, parameter in list(
                part.named_parameters(recurse=False, remove_duplicate=False)
            ):
                setattr(part, name, flat.get(parameter, parameter))
        buffers |= {BUFFERS + name: x for name, x in module.named_buffers(key)}
    return buffers
