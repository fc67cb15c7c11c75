"""How a sweep's runs compute. It decides their weights' last bits, so later runs keep to it."""

import contextlib
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from cdt_fast.config import CHOICES, TrainConfig, flag
from cdt_fast.errors import InputError
from cdt_fast.runs import checkpoint
from cdt_fast.study.sweep import manifest


class Arithmetic(NamedTuple):
    shared: TrainConfig
    threads: int | None  # None leaves it to the executor
    simd: str | None = None  # None leaves it to the processor


def keep_arithmetic(
    out: Path, shared: TrainConfig, threads: int | None, varied: Collection[str] = ()
) -> Arithmetic:
    """What the flags leave open comes from the runs in `out`. A flag that differs is refused."""
    plan = manifest.Manifest.load(out) if (out / manifest.NAME).is_file() else None
    used = plan and _used(out, plan)
    if not (plan and used):
        return Arithmetic(shared, threads)
    free = {*varied, *(x for x in plan.varied if getattr(shared, x) != "auto")}
    if not {"backend", "precision", "preset", "matmul"}.isdisjoint({*varied, *plan.varied}):
        free |= {"precision", "matmul", "kernels"}  # these follow from one another
    kept = {x: used[x] for x in (*CHOICES, "threads") if used.get(x) and x not in free}
    given = {name: getattr(shared, name, threads) for name in kept}
    for name, value in given.items():
        if value not in ("auto", None) and str(value).partition(":")[0] != str(kept[name]):
            raise manifest.other_setting(out, name, kept[name], value, f"Leave out {flag(name)}")
    if used["precision"] == "bf16":  # it has one library, and takes no --matmul
        given.pop("matmul", None)
    shared = dataclasses.replace(shared, **{x: kept[x] for x in given if given[x] == "auto"})
    return Arithmetic(shared, kept.get("threads", threads), used["simd"])


def _used(out: Path, plan: manifest.Manifest) -> dict[str, Any] | None:
    """From the first run that says. Threads count on a CPU alone."""
    for run in plan.runs:
        with contextlib.suppress(InputError):  # a damaged one
            if setup := checkpoint.setup_from_config(out / run.name / "config.json"):
                return setup
    return None
