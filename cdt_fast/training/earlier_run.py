"""What a resumed or repeated run takes over from the earlier one, and says where it departs."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast import _C
from cdt_fast.config import Settings, TrainConfig, record
from cdt_fast.config.merge import (
    CHOICES,
    LAYOUT,
    arithmetic_in,
    differences,
    merge,
    refuse_differences,
)
from cdt_fast.engine import host
from cdt_fast.engine.runtime import Runtime, choose_runtime, cpu_runtime
from cdt_fast.errors import InputError
from cdt_fast.method.variants import find_variant
from cdt_fast.runs.checkpoint import ADVICE

Saved = Mapping[str, Any]  # a checkpoint's recipe and set-up, or a config.json


def resumed_config(config: TrainConfig, saved: Saved) -> TrainConfig:
    """What the flags leave open is as it was. The checkpoint refuses one that differs."""
    given, kept = config.given(), ["preset", "holdout", "target_return", "dataset_steps"]
    if config.preset in ("auto", saved.get("preset")):  # another stands for all of its values
        kept += vars(Settings())
    if re.fullmatch(r"[\w./-]+", saved["env"] or ""):  # a task's id, which imports nothing
        kept.append("env")
    values = {name: saved[name] for name in kept if name in saved}
    path = Path(config.out or "").expanduser() / record.NAME
    if config.dataset is None and path.is_file():
        recorded = vars(TrainConfig.from_file(path, **given))
        values |= {name: recorded[name] for name in ("dataset", "dataset_steps", *LAYOUT)}
    variant = find_variant(config.variant or saved["variant"])
    idle = {name: x for name, x in values.items() if not variant.takes(name) and x is not None}
    values = merge(given, values) | idle  # a flag that cannot change the run is no difference
    if values.get("decay") == saved["decay"] == "cosine":
        # The rate is 0 at the run's old end, so steps beyond that need a new start.
        values["restarts"] = *config.restarts, *saved["restarts"], saved["steps"]
    return dataclasses.replace(config, **values)


def kept_runtime(config: TrainConfig, earlier: Saved, resumes: bool) -> tuple[Runtime, int | None]:
    """The earlier run's with its threads, by which sums are split; or else what the flags choose.

    A resumed run departs from it only if it is moved, or if this machine cannot do as it did.
    """
    asked, theirs = arithmetic_in(vars(config)), dict.fromkeys(CHOICES) | arithmetic_in(earlier)
    changed = differences(asked, theirs)
    if theirs["backend"] and changed.keys().isdisjoint(("backend", "device")):
        try:
            with host.own_modes(theirs.get("threads")):
                runtime = _runtime_of(theirs, config.device)
        except InputError as error:
            if resumes and not changed:
                raise InputError(
                    f"{config.out}: this machine cannot compute as the run did: {error} "
                    "To go on in another way, give that flag another value."
                ) from error
        else:
            if not changed:
                return runtime, theirs.get("threads")
            if resumes:
                refuse_differences(asked, theirs, f"{config.out}: this run has", ADVICE)
    return choose_runtime(*(getattr(config, name) for name in (*CHOICES, "preset"))), None


def _runtime_of(theirs: Saved, device: str) -> Runtime:
    runtime = choose_runtime(
        theirs["device"] if device == "auto" else device,
        theirs["backend"],
        theirs["precision"] or "auto",
        (theirs["precision"] == "fp32" and theirs["matmul"]) or "auto",
        theirs["kernels"] or "auto",
    )
    if runtime.matmul and (simd := theirs.get("simd")) != runtime.simd and simd in _C.SIMD_LEVELS:
        return cpu_runtime(runtime.precision, runtime.matmul, simd)
    return runtime


def resume_notes(now: Saved, saved: Saved) -> list[str]:
    """Where the run does not go on as it began."""
    said = []
    if changed := _departures(now, arithmetic_in(saved)):
        said.append(f"the run began with {changed}, so it will not equal an unbroken one exactly")
    if now["steps"] > saved["steps"]:
        rate = "; the rate warms up and decays again" if saved["decay"] == "cosine" else ""
        said.append(f"extending the run from {saved['steps']:,} to {now['steps']:,} steps{rate}")
    return said


def repeat_notes(now: Saved, first: Saved) -> list[str]:
    """Why the run may not end on the weights of the one in `--config`."""
    changed, causes = differences(now, first), []
    if "fingerprint" in changed:
        causes.append("had other data: the fingerprint differs")
    if "init_fingerprint" in changed:
        causes.append("began with other weights")
    if "env" in changed and not first.get("env_function"):
        causes.append(f"had the task {first['env']}")
    if first.get("resumed_with"):
        causes.append(f"was resumed with {first['resumed_with']}")
    if computed := _departures(now, arithmetic_in(first) | first.get("versions", {})):
        causes.append(f"computed with {computed}")
    return [f"the run in --config {cause}, so the weights may differ" for cause in causes]


def _departures(now: Saved, theirs: Saved) -> str:
    return ", ".join(f"{name} {value}" for name, value in differences(now, theirs).items())
