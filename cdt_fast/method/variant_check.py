"""Refuses a variant whose declaration the rest of the program could not honour."""

import re

from cdt_fast.config import PRESETS, VARIANT_NAME, TrainConfig
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Network, Variant, acting_networks
from cdt_fast.method.modules import RESERVED
from cdt_fast.method.variants import VARIANTS

# Lines of metrics.jsonl and summary.json have these already.
TAKEN = (
    r"steps?(_per_second)?|alpha|learning_rate|variant|out|heldout_.*|.*(return|length)_(mean|std)"
)


def check_variant(variant: Variant) -> Variant:
    try:
        _check(variant)
    except ValueError as error:
        raise InputError(f"variant {type(variant).__name__}: {error}.") from error
    return variant


def _check(variant: Variant) -> None:
    if not re.fullmatch(VARIANT_NAME, str(variant.name)):
        raise ValueError("its name must be small letters, digits, - and _")
    if type(VARIANTS.get(variant.name, variant)) is not type(variant):
        raise ValueError(f"it needs a name of its own, since {variant.name} is built in")
    for role, network in variant.networks.items():
        if not isinstance(network, Network) or not role.isidentifier() or role in RESERVED:
            raise ValueError(f"{role!r} must be a plain name, for a cdt_fast.Network")
    acting_networks(variant.networks)
    for preset, changes in variant.presets.items():
        if preset not in PRESETS or not changes.keys() <= vars(PRESETS[preset]).keys():
            raise ValueError(f"its presets must be among {', '.join(PRESETS)}, and hold settings")
        TrainConfig(**changes)  # checks their limits
    if not (hasattr(variant.metrics, "items") and variant.metrics):
        raise ValueError("its metrics must be a dictionary of names and their panels' titles")
    for name in variant.metrics:
        if re.fullmatch(TAKEN, name):
            raise ValueError(f"a run logs {name} by itself, so that metric needs another name")
