"""config.json, a run's record, read as the settings that would make that run again."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast.errors import InputError

NAME = "config.json"
VERSION = 1  # of a run's folder
INIT = "init.safetensors"  # the run's own copy of the policy that it began with
IN_MEMORY = "arrays in memory"
NOT_RELATIVE = r"builtin:|d4rl:|minari:|~"

# What a record has beside settings. A repeat takes the machine's choices only where it can.
FACTS: dict[str, Any] = {
    "format_version": int,
    **dict.fromkeys(("layout", "derived", "versions"), dict),
    **dict.fromkeys(("fingerprint", "runtime", "directory", "backend", "device", "precision"), str),
    **dict.fromkeys(("matmul", "kernels", "simd", "init_fingerprint", "env_function"), str | None),
    **dict.fromkeys(("simulator", "sampler", "out", "resumed_with"), str | None),
    "heldout_stretch_steps": int | None,
    **dict.fromkeys(("heldout_episodes", "ends_checksum", "builtin_steps"), int | None),
}
# Left open, these follow from other settings or from the data.
DERIVED = ("env", "warmup_steps", "alpha_min", "target_return", "action_error_threshold", "holdout")


def check_version(path: Path, version: Any, newest: int = VERSION) -> None:
    if version not in range(1, newest + 1):
        raise InputError(
            f"{path}: this file has format version {version}, and this release reads version "
            f"{newest}. Upgrade cdt_fast."
        )


def settings(content: Mapping[str, Any], folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Of the run in `folder`. Those `given` are about to override them."""
    if "fingerprint" not in content or "dataset" not in content or "seed" not in content:
        raise InputError(f"this is not a run's {NAME}.")
    values = {"holdout": 0.0} | {name: x for name, x in content.items() if name not in FACTS}
    values |= content.get("layout", {})
    if content.get("env_function") and "env" not in given:
        raise InputError(_needs_python("a task that a function made", "env"))
    if IN_MEMORY in _listed(values["dataset"]) and "dataset" not in given:
        raise InputError(_needs_python(IN_MEMORY, "dataset"))

    if any(x != values.get(name) for name, x in _settings_among(given).items()):
        # Another run is asked for, so what was left open is open again, unless it was edited.
        derived = content.get("derived", {})
        values = {name: x for name, x in values.items() if derived.get(name, ...) != x}
    if isinstance(values["dataset"], list):
        values["dataset_steps"] = content.get("builtin_steps")
    if not all(map(_has_builtin, (values["dataset"], given.get("dataset", "builtin:")))):
        values.pop("dataset_steps", None)  # it only says how much was read
    directory = Path(content.get("directory", ""))
    values |= {x: _located(values[x], directory) for x in ("dataset", "init") if x in values}
    if values.get("init") and (folder / INIT).is_file():
        values["init"] = str(folder / INIT)
    return values


def _settings_among(given: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: x if isinstance(x, str | int | float) else object() for name, x in given.items()}
    return {name: x for name, x in plain.items() if name not in (*FACTS, "resume")}


def _needs_python(what: str, name: str) -> str:
    return (
        f"this run had {what}, which no file can hold. Give --{name}, or from Python "
        f"TrainConfig.from_file(path, {name}=...)."
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _has_builtin(sources: Any) -> bool:
    return any(isinstance(x, str) and x.startswith("builtin:") for x in _listed(sources))


def _located(path: Any, directory: Path) -> Any:
    """From where the run was started. If it is no longer there, the project has moved here."""
    if isinstance(path, list):
        return [_located(item, directory) for item in path]
    if not isinstance(path, str) or re.match(NOT_RELATIVE, path) or directory == Path.cwd():
        return path
    return str(directory / path) if (directory / path).exists() else path
