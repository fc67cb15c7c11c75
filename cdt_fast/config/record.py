"""config.json, a run's record: its migration, and the settings that would make that run again."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast.config.merge import listed
from cdt_fast.errors import InputError

NAME = "config.json"
VERSION = 2  # of a run's folder
INIT = "init.safetensors"  # the run's own copy of the policy that it began with
IN_MEMORY = "arrays in memory"
NOT_RELATIVE = r"builtin:|d4rl:|minari:|~"
STRETCH = "heldout_stretch_steps"  # null where whole episodes are held out

# What a record has beside settings. A repeat takes the machine's choices only where it can.
FACTS: dict[str, Any] = {
    "format_version": int,
    **dict.fromkeys(("layout", "derived", "versions"), dict),
    **dict.fromkeys(("fingerprint", "runtime", "directory", "backend", "device", "precision"), str),
    **dict.fromkeys(("matmul", "kernels", "simd", "init_fingerprint", "env_function"), str | None),
    **dict.fromkeys(("simulator", "sampler", "out", "resumed_with"), str | None),
    **dict.fromkeys(("heldout_episodes", "ends_checksum", "builtin_steps"), int | None),
    **dict.fromkeys((STRETCH, "threads"), int | None),
}
# Left open, these follow from other settings or from the data.
DERIVED = ("env", "warmup_steps", "alpha_min", "target_return", "action_error_threshold", "holdout")
# What runs had before there was a setting for it.
ONCE_FIXED: dict[str, Any] = {
    **{"restarts": [], "holdout": 0.0, STRETCH: None, "init_fingerprint": None},
    **{"discount": 0.99, "critic_learning_rate": 2e-3, "critic_weight_decay": 0.4},
    **{"critic_trace": 0.97, "critic_optimism": 0.3, "critic_step_scale": 1.0},
}


def check_version(path: Path, version: Any, newest: int = VERSION) -> None:
    if version not in range(1, newest + 1):
        raise InputError(
            f"{path}: this file has format version {version}, and this release reads version "
            f"{newest}. Upgrade cdt_fast."
        )


def with_later_settings(old: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a file of any older format, with those that its release did not record."""
    first_leg = min([*old.get("restarts", ()), old["steps"]])
    fixed = ONCE_FIXED | {"critic_steps": min(15 * first_leg, 10_000)}
    return dict(old) | {name: x for name, x in fixed.items() if name not in old}


def migrated(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """The record as this release would have written it."""
    if not content.keys() >= {"fingerprint", "dataset", "seed", "steps"}:
        raise InputError(f"{path}: this is not a run's {NAME}.")
    if content["format_version"] == VERSION:
        return content
    try:
        threads = re.search(r"(\d+) threads", content.get("runtime", ""))
        content = with_later_settings(content) | {"threads": threads and int(threads[1])}
    except TypeError as error:
        raise InputError(f"{path}: this file is damaged ({error!r}).") from error
    if content.get("backend") == "triton":
        content["kernels"] = content.get("kernels") or "parts"
    return content | {"format_version": VERSION}


def settings(content: Mapping[str, Any], folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Of the run in `folder`. Those `given` are about to override them."""
    values = {name: x for name, x in content.items() if name not in FACTS}
    values |= content.get("layout", {})
    if content.get("env_function") and "env" not in given:
        raise InputError(_needs_python("a task that a function made", "env"))
    if IN_MEMORY in listed(values["dataset"]) and "dataset" not in given:
        raise InputError(_needs_python(IN_MEMORY, "dataset"))

    asked = {name: x for name, x in given.items() if name not in (*FACTS, "resume")}
    if any(not isinstance(x, str | int | float) or x != values.get(k) for k, x in asked.items()):
        values = without_derived(values, content)  # another run is asked for
    if not str(values["dataset"]).startswith("builtin:"):
        values["dataset_steps"] = content.get("builtin_steps")  # and not how much was read
    directory = Path(content.get("directory", ""))
    values |= {x: _located(values[x], directory) for x in ("dataset", "init") if x in values}
    if values.get("init") and (folder / INIT).is_file():
        values["init"] = str(folder / INIT)
    return values


def without_derived(values: Mapping[str, Any], content: Mapping[str, Any]) -> dict[str, Any]:
    """What the run left open, such as its warm-up, is open again, unless it was edited."""
    derived = content.get("derived", {})
    return {name: x for name, x in values.items() if name not in derived or derived[name] != x}


def _needs_python(what: str, name: str) -> str:
    return (
        f"this run had {what}, which no file can hold. Give --{name}, or from Python "
        f"TrainConfig.from_file(path, {name}=...)."
    )


def _located(path: Any, directory: Path) -> Any:
    """From where the run was started. If it is no longer there, the project has moved here."""
    if isinstance(path, list):
        return [_located(item, directory) for item in path]
    if not isinstance(path, str) or re.match(NOT_RELATIVE, path) or directory == Path.cwd():
        return path
    return str(directory / path) if (directory / path).exists() else path
