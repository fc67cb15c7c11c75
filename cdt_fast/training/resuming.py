"""What a resumed run takes over from its checkpoint, so that it goes on as it began."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from cdt_fast import _C
from cdt_fast.config import CHOICES, TrainConfig, flag
from cdt_fast.engine.runtime import Runtime, choose_runtime, cpu_runtime
from cdt_fast.errors import InputError

# Their defaults differ between releases or machines, or would change with an extension.
KEPT = ("holdout", "alpha_min", "target_return", "preset", "steps", "warmup_steps", "critic_steps")


def arithmetic(runtime: Runtime) -> dict[str, Any]:
    """All that decides the weights' last bits, beside the machine."""
    on_cpu = runtime.device.type == "cpu"
    facts = {name: getattr(runtime, name) for name in (*CHOICES, "simd")}
    return facts | {
        "device": runtime.device.type,
        "threads": torch.get_num_threads() if on_cpu else None,
    }


def kept_settings(config: TrainConfig, saved: Mapping[str, Any]) -> TrainConfig:
    unset = [name for name in KEPT if getattr(config, name) in (None, "auto") and name in saved]
    config = dataclasses.replace(config, **{name: saved[name] for name in unset})
    if saved.get("decay") != "cosine":
        return config
    # The rate is 0 at the run's old end, so steps beyond that need a new start.
    restarts = *config.restarts, *saved["restarts"], saved["steps"]
    return dataclasses.replace(config, restarts=restarts)


def moves(config: TrainConfig, saved: Mapping[str, Any]) -> bool:
    """Whether the user asks for another back end or kind of device than the run's."""
    return not {"backend", "device"}.isdisjoint(_changes(config, saved))


def run_runtime(config: TrainConfig, saved: Mapping[str, Any]) -> Runtime:
    """The recorded one, if there is one and the run does not move."""
    asked = [getattr(config, name) for name in (*CHOICES, "preset")]
    if "backend" not in saved or moves(config, saved):
        return choose_runtime(*asked)
    changes = _changes(config, saved)
    device = saved["device"] if config.device == "auto" else config.device
    matmul = saved["matmul"] if saved["precision"] == "fp32" else None
    try:
        fine = matmul or "auto", saved.get("kernels") or "auto"
        runtime = choose_runtime(device, saved["backend"], saved["precision"], *fine)
    except InputError as error:
        if changes:  # this machine cannot do as the run did, and the user has said what to do
            return choose_runtime(*asked)
        raise InputError(
            f"{config.out}: this machine cannot compute as the run did: {error} "
            "To go on in another way, give that flag another value."
        ) from error
    for name in changes:
        raise InputError(
            f"{config.out}: this run has {flag(name)} {saved[name]}, not {getattr(config, name)}. "
            "Resume with the flags that started it."
        )
    if (simd := saved["simd"]) != runtime.simd and simd in _C.SIMD_LEVELS:
        return cpu_runtime(runtime.precision, saved["matmul"], simd)
    return runtime


def departures(now: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    """What was `saved` and is otherwise `now`."""
    return ", ".join(f"{x} {saved[x]}" for x in now if saved.get(x) not in (None, now[x]))


def notes(setup: Mapping[str, Any], steps: int, saved: Mapping[str, Any]) -> list[str]:
    """Where the run does not go on as it began."""
    said = []
    if changed := departures(setup, saved):
        said.append(f"the run began with {changed}, so it will not equal an unbroken one exactly")
    if steps > saved.get("steps", steps):
        rate = "; the rate warms up and decays again" if saved["decay"] == "cosine" else ""
        said.append(f"extending the run from {saved['steps']:,} to {steps:,} steps{rate}")
    return said


def _changes(config: TrainConfig, saved: Mapping[str, Any]) -> list[str]:
    asked = {name: str(getattr(config, name)).partition(":")[0] for name in CHOICES}
    return [name for name, x in asked.items() if x not in ("auto", saved.get(name, x))]
