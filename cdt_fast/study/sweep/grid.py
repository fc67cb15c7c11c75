"""Which runs a sweep is made of."""

import dataclasses
import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

from cdt_fast.config import VARIANT_NAME, TrainConfig, flag, within_limits
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import takes_target
from cdt_fast.method.variants import PAPER_VARIANTS, VariantName, find_variant

MAX_RUNS = 10_000
PAPER_ENVS = ("halfcheetah", "hopper", "walker2d")
PAPER_QUALITIES = ("medium-expert", "medium", "medium-replay")
STUDIES: dict[str | None, dict[str, tuple[Any, ...]]] = {
    None: {},
    "paper": {
        "envs": PAPER_ENVS,
        "datasets": tuple(f"builtin:{quality}" for quality in PAPER_QUALITIES),
        "variants": PAPER_VARIANTS,
        "thresholds": (0.4, 0.38),
        "seeds": (0, 1, 2),
    },
    # No dt: with the true reward, a dt-cr or dt-r policy is the dt policy of its seed.
    "reward-model": {
        "datasets": ("builtin:dosing",),
        "variants": ("cdt", "dt-cr", "dt-r"),
        "seeds": (0, 1, 2),
        "target_returns": (15.0, 20.0, 25.0, 30.0),
    },
}


@dataclass(frozen=True)
class Grid:
    """What varies between runs. An axis left out has the one value of train's flag."""

    study: Literal["paper", "reward-model"] | None = None
    """A whole grid: the paper's Table 1, or a test of the reward model. Other flags change it."""
    data: Literal["builtin", "d4rl"] | None = None
    """The study's data; builtin by default."""
    envs: tuple[str, ...] = ()
    """Tasks."""
    datasets: tuple[str, ...] = ()
    """Datasets. {env} in one stands for each task's name."""
    variants: tuple[VariantName, ...] = ()
    """Methods."""
    thresholds: tuple[float, ...] = ()
    """Values of e_a, for cdt alone."""
    seeds: tuple[int, ...] = ()
    """Seeds."""
    target_returns: tuple[float, ...] = ()
    """Also ask each trained policy for these returns, with every reward source."""

    def targets(self) -> tuple[float, ...]:
        asked = self.target_returns or STUDIES[self.study].get("target_returns", ())
        return tuple(within_limits("target_return", x, whole=False) for x in asked)


@dataclass(frozen=True)
class SharedFlags(TrainConfig):
    """Train's flags, for every run."""

    # No defaults, or `--seed 0` beside a study could not be told from no flag.
    dataset: str | None = None
    """The one dataset. By default the grid's, or else train's."""
    variant: VariantName | None = None
    """The one method. By default the grid's, or else train's."""
    seed: int | None = None  # type: ignore[assignment]
    """The one seed. By default the grid's, or else train's."""


@dataclass(frozen=True)
class Run:
    env: str | None
    dataset: str
    variant: str
    threshold: float | None
    seed: int

    def __post_init__(self) -> None:
        if not re.fullmatch(VARIANT_NAME, self.variant):
            raise InputError(f"{self.variant!r} is not a variant's name.")
        TrainConfig(
            env=self.env,
            dataset=self.dataset,
            action_error_threshold=self.threshold,
            seed=self.seed,
        )

    @property
    def name(self) -> str:
        """Its folder. A hash keeps apart the names that would otherwise share one."""
        threshold = None if self.threshold is None else f"ea{self.threshold!r}"
        parts = _slug(self.env), _slug(self.dataset), self.variant, threshold, f"seed{self.seed}"
        return "-".join(filter(None, parts))

    @property
    def is_builtin(self) -> bool:
        return self.dataset.startswith("builtin:")

    def config(self, shared: TrainConfig) -> TrainConfig:
        networks = find_variant(self.variant).networks
        return dataclasses.replace(
            shared,
            env=self.env,
            dataset=self.dataset,
            dataset_steps=shared.dataset_steps if self.is_builtin else None,
            variant=self.variant,
            action_error_threshold=self.threshold,
            seed=self.seed,
            target_return=shared.target_return if takes_target(networks) else None,
        )


def _slug(text: str | None) -> str | None:
    if text is None or re.fullmatch(r"(builtin:|d4rl:)?[A-Za-z0-9][A-Za-z0-9-]{0,40}", text):
        return text and text.replace(":", "_")
    stem = re.sub(r"[^A-Za-z0-9]+", "_", PurePath(text).stem)[:40].strip("_")
    return f"{stem}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _checked_env(env: str) -> str:
    """One spelling for each of the paper's tasks."""
    from cdt_fast.envs.tasks import task_from_flag

    name = task_from_flag(env).name
    return name if name in PAPER_ENVS else env


def list_runs(grid: Grid, shared: TrainConfig) -> list[Run]:
    """Seed by seed, so that a sweep cut short has every cell of its table."""
    unset, study = type(shared)(), dict(STUDIES[grid.study])
    if grid.data and (grid.study != "paper" or grid.datasets or shared.dataset != unset.dataset):
        raise InputError("--data chooses the data of --study paper. Otherwise use --datasets.")
    if grid.data == "d4rl":
        study["datasets"] = tuple(f"d4rl:{{env}}-{quality}-v2" for quality in PAPER_QUALITIES)

    def axis(name: str, single: str) -> tuple[Any, ...]:
        values, value = getattr(grid, name), getattr(shared, single)
        if value == getattr(unset, single):
            return values or study.get(name, (getattr(TrainConfig(), single),))
        if values:
            raise InputError(f"give {flag(name)} or {flag(single)}, not both.")
        return (value,)

    axes = (
        axis("seeds", "seed"),
        axis("datasets", "dataset"),
        [env and _checked_env(env) for env in axis("envs", "env")],
        axis("variants", "variant"),
    )
    thresholds = axis("thresholds", "action_error_threshold")
    if math.prod(map(len, axes)) * len(thresholds) > MAX_RUNS:
        raise InputError(f"this grid has more than the limit of {MAX_RUNS:,} combinations.")

    runs = []
    for seed, dataset, env, variant in itertools.product(*axes):
        if env is None and "{env}" in str(dataset):
            raise InputError(f"{dataset}: {{env}} stands for a task, so it needs --envs.")
        source = str(dataset).replace("{env}", env or "")
        for threshold in thresholds if find_variant(variant).constrained else (None,):
            runs.append(Run(env, source, variant, threshold, seed))
    return list(dict.fromkeys(runs))
