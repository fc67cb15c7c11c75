"""How a sweep's runs compute. It decides their weights' last bits, so later runs keep to it."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cdt_fast.config import TrainConfig
from cdt_fast.config.merge import arithmetic_in, refuse_differences
from cdt_fast.study.sweep.manifest import Manifest


class Arithmetic(NamedTuple):
    shared: TrainConfig
    threads: int | None  # None leaves it to the executor
    simd: str | None = None  # None leaves it to the processor


def keep_arithmetic(
    out: Path, shared: TrainConfig, threads: int | None, varied: Collection[str] = ()
) -> Arithmetic:
    """What the flags leave open comes from the runs in `out`. A flag that differs is refused."""
    plan = Manifest.load(out)
    kept = next((arithmetic_in(record) for _, record in plan.begun(out)), {})
    asked = arithmetic_in(vars(shared) | {"threads": threads})
    free, axes = {*varied, *plan.varied & asked.keys()}, {*varied, *plan.varied}
    if axes & {"backend", "precision"} or kept.get("precision") == "bf16":
        free |= {"matmul", "kernels"}  # not every back end and precision has this choice
    if "backend" in axes and kept.get("device") != "cpu":
        free.add("precision")
    kept = {name: x for name, x in kept.items() if name not in free}
    advice = "Leave out {flag}, or choose another --out."
    refuse_differences(asked, kept, f"{out} holds a sweep with", advice)
    threads, simd = kept.pop("threads", threads), kept.pop("simd", None)
    shared = dataclasses.replace(shared, **{name: kept[name] for name in kept.keys() - asked})
    return Arithmetic(shared, threads, simd)
