"""Which runs a sweep is made of."""

import dataclasses
import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from cdt_fast.config import TrainConfig, Variant, flag
from cdt_fast.errors import InputError

MAX_RUNS = 10_000
PAPER_ENVS = ("halfcheetah", "hopper", "walker2d")
PAPER_QUALITIES = ("medium-expert", "medium", "medium-replay")
PAPER_VARIANTS: tuple[Variant, ...] = ("cdt", "dt-cr", "dt-r", "dt")
PAPER_THRESHOLDS = (0.4, 0.38)
STUDY_SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Grid:
    """What varies between runs. An axis left out has the one value of train's flag."""

    study: Literal["paper"] | None = None
    """paper is Table 1: 3 tasks, 3 datasets, 5 columns and 3 seeds. An axis given replaces its."""
    data: Literal["builtin", "d4rl"] | None = None
    """The study's data; builtin by default."""
    envs: tuple[str, ...] = ()
    """Tasks."""
    datasets: tuple[str, ...] = ()
    """Datasets. {env} in one stands for each task's name."""
    variants: tuple[Variant, ...] = ()
    """Methods."""
    thresholds: tuple[float, ...] = ()
    """Values of e_a, for cdt alone."""
    seeds: tuple[int, ...] = ()
    """Seeds."""


@dataclass(frozen=True)
class Run:
    env: str | None
    dataset: str
    variant: Variant
    threshold: float | None
    seed: int

    @property
    def name(self) -> str:
        """Its folder. A hash keeps apart the names that would otherwise share one."""
        threshold = None if self.threshold is None else f"ea{self.threshold!r}"
        parts = _slug(self.env), _slug(self.dataset), self.variant, threshold, f"seed{self.seed}"
        return "-".join(filter(None, parts))

    def config(self, shared: TrainConfig) -> TrainConfig:
        return dataclasses.replace(
            shared,
            env=self.env,
            dataset=self.dataset,
            variant=self.variant,
            action_error_threshold=self.threshold,
            seed=self.seed,
        )


def _slug(text: str | None) -> str | None:
    if text is None or re.fullmatch(r"(builtin:|d4rl:)?[A-Za-z0-9][A-Za-z0-9-]{0,40}", text):
        return text and text.replace(":", "_")
    stem = re.sub(r"[^A-Za-z0-9]+", "_", PurePath(text).stem)[:40].strip("_")
    return f"{stem}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def list_runs(grid: Grid, shared: TrainConfig) -> list[Run]:
    """Seed by seed, so that a sweep cut short has every cell of its table."""
    from cdt_fast.envs.tasks import find_task

    default, paper = TrainConfig(), grid.study == "paper"
    if grid.data and (not paper or grid.datasets):
        raise InputError("--data chooses the data of --study paper. Otherwise use --datasets.")

    def axis(name: str, single: str, of_study: tuple) -> tuple:
        values, value = getattr(grid, name), getattr(shared, single)
        if value == getattr(default, single):
            return values or (of_study if paper else (value,))
        if values:
            raise InputError(f"give {flag(name)} or {flag(single)}, not both.")
        return (value,)

    pattern = "d4rl:{{env}}-{}-v2" if grid.data == "d4rl" else "builtin:{}"
    axes = (
        axis("seeds", "seed", STUDY_SEEDS),
        axis("datasets", "dataset", tuple(map(pattern.format, PAPER_QUALITIES))),
        [env and find_task(env).name for env in axis("envs", "env", PAPER_ENVS)],
        axis("variants", "variant", PAPER_VARIANTS),
    )
    thresholds = axis("thresholds", "action_error_threshold", PAPER_THRESHOLDS)
    if math.prod(map(len, axes)) * len(thresholds) > MAX_RUNS:
        raise InputError(f"this grid has more than the limit of {MAX_RUNS:,} combinations.")

    runs = []
    for seed, dataset, env, variant in itertools.product(*axes):
        if env is None and "{env}" in str(dataset):
            raise InputError(f"{dataset}: {{env}} stands for a task, so it needs --envs.")
        source = str(dataset).replace("{env}", env or "")
        for threshold in thresholds if variant == "cdt" else (None,):
            checked = Run(env, source, variant, threshold, seed).config(shared)
            runs.append(Run(env, source, variant, checked.action_error_threshold, checked.seed))
    return list(dict.fromkeys(runs))
