"""config.json, and the run made from one: it computes as the first did, or says where not."""

import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast.config import LIMITS, TrainConfig
from cdt_fast.config.record import DERIVED
from cdt_fast.config.run import Repeat
from cdt_fast.envs.tasks import Task, function_name
from cdt_fast.errors import InputError
from cdt_fast.runs.checkpoint import recorded_setup
from cdt_fast.training import resuming


def record_extras(
    config: TrainConfig, recipe: Mapping[str, Any], task: Task | None
) -> dict[str, Any]:
    """What `config/record.py` needs to read the file back, beside the settings."""
    inherited = config.record.get("derived", {}) if isinstance(config, Repeat) else {}
    was_open = [x for x in DERIVED if getattr(config, x) in (None, inherited.get(x))]
    extras = {
        "init": config.init and os.fspath(config.init),
        "builtin_steps": config.dataset_steps,  # among several sources, the total does not tell
        "directory": str(Path.cwd()),
        "derived": {name: recipe[name] for name in was_open},
    }
    make = task and task.make
    return extras | ({"env": None, "env_function": function_name(make)} if make else {})


def usable_setup(config: TrainConfig) -> dict[str, Any]:
    """The earlier run's, unless a flag or this machine rules it out."""
    if not isinstance(config, Repeat):
        return {}
    setup = recorded_setup(config.record)
    try:
        resuming.run_runtime(config, setup)
    except InputError:
        return {}
    return setup if (setup["threads"] or 0) <= LIMITS["threads"][1] else {}


def record_of_split(config: TrainConfig, fingerprint: str, holdout: float) -> Mapping[str, Any]:
    """The earlier run's record, if it held out the same share of the same data."""
    record = config.record if isinstance(config, Repeat) else {}
    is_same = (record.get("fingerprint"), record.get("holdout")) == (fingerprint, holdout)
    return record if is_same else {}


def notes(config: TrainConfig, setup: Mapping[str, Any], recipe: Mapping[str, Any]) -> list[str]:
    if not isinstance(config, Repeat):
        return []
    record, causes = config.record, []
    if record["fingerprint"] != recipe["fingerprint"]:
        causes.append("had other data: the fingerprint differs")
    if record.get("init_fingerprint") != recipe["init_fingerprint"]:
        causes.append("began with other weights")
    if record.get("env") != recipe["env"] and not record.get("env_function"):
        causes.append(f"had the task {record.get('env')}")
    if record.get("resumed_with"):
        causes.append(f"was resumed with {record['resumed_with']}")
    versions = {name: importlib.metadata.version(name) for name in ("cdt-fast", "torch")}
    earlier = recorded_setup(record) | record.get("versions", {})
    if changed := resuming.departures({**setup, **versions}, earlier):
        causes.append(f"computed with {changed}")
    return [f"the run in --config {cause}, so the weights may differ" for cause in causes]
