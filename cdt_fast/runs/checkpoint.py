"""checkpoint.safetensors: all that resuming needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from cdt_fast.acting.tensor_file import (
    check_shapes,
    check_sum,
    load_header,
    load_tensors,
    save_tensors,
)
from cdt_fast.config.merge import arithmetic_in, differences, refuse_differences
from cdt_fast.config.record import with_later_settings
from cdt_fast.config.settings import CADENCES
from cdt_fast.errors import InputError
from cdt_fast.method.variants import find_variant
from cdt_fast.runs.folder import CHECKPOINT, RunFolder, read_record

VERSION = 4
ADVICE = "Resume with the flags that started it."
TOTALS_OF_VERSION_1 = ("reward_loss", "hinge", "action_error", "steps")


def save_checkpoint(
    run: RunFolder, state: Mapping[str, Tensor], recipe: Mapping[str, Any], setup: Mapping[str, Any]
) -> None:
    """A resumed run must have the same `recipe`, and takes over the `setup`."""
    header = {"recipe": recipe, "setup": setup, "rows": len(run.rows)}
    save_tensors(run.path / CHECKPOINT, "checkpoint", VERSION, state, header)


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    state, header = load_tensors(folder / CHECKPOINT, "checkpoint", VERSION)
    check_sum(folder / CHECKPOINT, state, header)
    return state, _migrated(folder, header, state)


def saved_choices(folder: Path) -> dict[str, Any]:
    """The recipe and the set-up of the run in this folder, if it has a checkpoint."""
    if not (folder / CHECKPOINT).is_file():
        return {}
    header = _migrated(folder, load_header(folder / CHECKPOINT, "checkpoint", VERSION), {})
    return header["recipe"] | header["setup"]


def load_checkpoint(
    run: RunFolder, like: Mapping[str, Tensor], recipe: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Also drops the metrics logged after the checkpoint, since those steps are run again."""
    state, header = _read_for(run.path, recipe)
    check_shapes(run.path / CHECKPOINT, state, {name: x.shape for name, x in like.items()})
    run.rewind(header["rows"])
    return state


def load_part(
    folder: Path, prefix: str, like: Mapping[str, Tensor], recipe: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The tensors that have this prefix before the names in `like`."""
    state, _ = _read_for(folder, recipe)
    shapes = {prefix + name: x.shape for name, x in like.items()}
    check_shapes(folder / CHECKPOINT, {k: x for k, x in state.items() if k in shapes}, shapes)
    return {name: state[prefix + name].to(x) for name, x in like.items()}


def _read_for(folder: Path, recipe: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Refuses the checkpoint of a run with another recipe."""
    state, header = read_checkpoint(folder)
    path, saved = folder / CHECKPOINT, header["recipe"]
    changed = differences(recipe, saved)
    if "fingerprint" in changed:
        raise InputError(f"{path}: this run was trained on other data.")
    if "ends_checksum" in changed:
        raise InputError(f"{path}: in this run, other episodes terminated. See --true-ends.")
    if recipe["steps"] < (end := saved["steps"]):
        raise InputError(
            f"{path}: this run has --steps {end}, not {recipe['steps']}. Leave that flag out, or "
            "give more to extend the run."
        )
    # An extension must agree with the run up to its end.
    recipe = {**recipe, "steps": end, "restarts": [x for x in recipe["restarts"] if x < end]}
    refuse_differences(recipe, saved, f"{path}: this run has", ADVICE)
    return state, header


def _migrated(folder: Path, header: dict[str, Any], state: dict[str, Tensor]) -> dict[str, Any]:
    """The header as this release would have written it. `state` is changed in place."""
    if header["version"] == VERSION:
        return header
    recipe, config = with_later_settings(header["recipe"]), read_record(folder)
    if header["version"] == 1 and "totals" in state:
        own = *find_variant(recipe["variant"]).metrics, "steps"
        totals = zip(TOTALS_OF_VERSION_1, state.pop("totals").flatten(), strict=False)
        state |= {f"totals.{name}": x for name, x in totals if name in own}
    setup = {name: config[name] for name in ("preset", *CADENCES) if name in config}
    setup["choices"] = {"observation_choices": [], "action_choices": []}
    return header | {"recipe": recipe, "setup": setup | header.get("setup", arithmetic_in(config))}
