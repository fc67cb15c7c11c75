"""checkpoint.safetensors: all that resuming needs."""

import re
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
from cdt_fast.config import flag
from cdt_fast.errors import InputError
from cdt_fast.runs.folder import CHECKPOINT, RunFolder, read_json

VERSION = 3
TOTALS_OF_VERSION_1 = ("reward_loss", "hinge", "action_error", "steps")
FIXED_IN_VERSION_3 = {
    **{"discount": 0.99, "critic_learning_rate": 2e-3, "critic_weight_decay": 0.4},
    **{"critic_trace": 0.97, "critic_optimism": 0.3, "critic_step_scale": 1.0},
}


def save_checkpoint(
    run: RunFolder, state: Mapping[str, Tensor], recipe: Mapping[str, Any], setup: Mapping[str, Any]
) -> None:
    """A resumed run must have the same `recipe`, and takes over the `setup`."""
    header = {"recipe": recipe, "setup": setup, "rows": len(run.rows)}
    save_tensors(run.path / CHECKPOINT, "checkpoint", VERSION, state, header)


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    state, header = load_tensors(folder / CHECKPOINT, "checkpoint", VERSION)
    check_sum(folder / CHECKPOINT, state, header)
    return state, header


def load_checkpoint(
    run: RunFolder, like: Mapping[str, Tensor], recipe: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Also drops the metrics logged after the checkpoint, since those steps are run again."""
    state, header = _read_for(run.path, recipe)
    if header["version"] == 1 and "totals" in state:
        totals = zip(TOTALS_OF_VERSION_1, state.pop("totals").flatten(), strict=False)
        state |= {f"totals.{name}": x for name, x in totals if f"totals.{name}" in like}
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
    path = folder / CHECKPOINT
    state, header = read_checkpoint(folder)
    saved = _recipe(header)
    if saved.get("fingerprint") != recipe["fingerprint"]:
        raise InputError(f"{path}: this run was trained on other data.")
    if len({x.get("ends_checksum") for x in (saved, recipe)} - {None}) > 1:
        raise InputError(f"{path}: in this run, other episodes truly ended. See --true-ends.")
    if recipe["steps"] < (end := saved["steps"]):
        raise InputError(
            f"{path}: this run has --steps {end}, not {recipe['steps']}. Leave that flag out, or "
            "give more to extend the run."
        )
    # An extension must agree with the run up to its end.
    recipe = {**recipe, "steps": end, "restarts": [x for x in recipe["restarts"] if x < end]}
    for name, value in recipe.items():
        if saved.get(name) != value:
            raise InputError(
                f"{path}: this run has {flag(name)} {saved.get(name)}, not {value}. "
                "Resume with the flags that started it."
            )
    return state, header


def saved_choices(path: Path) -> dict[str, Any]:
    """The recipe and the set-up of the run in this folder, if it has a checkpoint."""
    if not (path / CHECKPOINT).is_file():
        return {}
    header = load_header(path / CHECKPOINT, "checkpoint", VERSION)
    return _recipe(header) | (header.get("setup") or setup_from_config(path / "config.json"))


def setup_from_config(path: Path) -> dict[str, Any]:
    """For a checkpoint without one. A run that was killed as it began has no config.json either."""
    return recorded_setup(read_json(path) if path.exists() else {})


def recorded_setup(config: Mapping[str, Any]) -> dict[str, Any]:
    names = "preset", "backend", "precision", "matmul", "simd", "kernels"
    setup = {name: config.get(name) for name in names}
    if setup["backend"] == "triton":
        setup["kernels"] = setup["kernels"] or "parts"  # the format leaves this key optional
    threads = re.search(r"(\d+) threads", config.get("runtime", ""))
    setup |= {"device": "cpu" if threads else "cuda", "threads": threads and int(threads[1])}
    return setup if config else {}


def _recipe(header: dict[str, Any]) -> dict[str, Any]:
    recipe = {"holdout": 0.0, "restarts": []} | header.get("recipe", {})
    if "steps" in recipe and "discount" not in recipe:
        first_leg = min([*recipe["restarts"], recipe["steps"]])
        recipe |= FIXED_IN_VERSION_3 | {"critic_steps": min(15 * first_leg, 10_000)}
    return recipe
