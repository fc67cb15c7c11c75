"""Which runs a sweep is made of."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

from cdt_fast.config import VARIANT_NAME, Settings, TrainConfig, flag, within_limits
from cdt_fast.errors import InputError
from cdt_fast.method.variants import PAPER_VARIANTS, VARIANTS, VariantName, find_variant
from cdt_fast.study.sweep.settings import (
    AXES,
    FIELDS,
    OF_THE_DATA,
    Values,
    applies,
    in_order,
    value_text,
    values_text,
)
from cdt_fast.study.sweep.vary import Axes, check_count, several

LONGEST_SETTINGS = 100  # in a folder's name, which may have 255 bytes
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
    """Values of e_a, for the variants that have it."""
    seeds: tuple[int, ...] = ()
    """Seeds."""
    target_returns: tuple[float, ...] = ()
    """Also ask each trained policy for these returns, with every reward source."""

    def __post_init__(self) -> None:
        if self.study not in STUDIES or self.data not in (None, "builtin", "d4rl"):
            raise InputError("--study must be paper or reward-model, and --data builtin or d4rl.")
        for name in (*AXES.values(), "target_returns"):
            object.__setattr__(self, name, several(flag(name), getattr(self, name)))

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
    varied: Values = ()  # of the sweep's varied settings, those that apply to it
    folder: str = field(default="", compare=False)  # it stays when the sweep gains an axis
    objects: Mapping[str, Any] = field(default_factory=dict, compare=False)  # a script's own

    def __post_init__(self) -> None:
        if not re.fullmatch(VARIANT_NAME, self.variant):
            raise InputError(f"{self.variant!r} is not a variant's name.")
        if not re.fullmatch(r"(\w[\w.=+-]*)?", self.folder):
            raise InputError(f"{self.folder!r} is not the name of a run's folder.")
        checked = TrainConfig(
            env=self.env,
            dataset=self.dataset,
            action_error_threshold=self.threshold,
            seed=self.seed,
        )
        object.__setattr__(self, "seed", checked.seed)
        object.__setattr__(self, "threshold", checked.action_error_threshold)

    @property
    def name(self) -> str:
        """Its folder. A hash keeps apart the names that would otherwise share one."""
        if self.folder:
            return self.folder
        threshold = None if self.threshold is None else f"ea{self.threshold!r}"
        varied = "-".join(f"{name}={_value_slug(value)}" for name, value in self.varied)
        if len(varied) > LONGEST_SETTINGS:
            varied = f"{varied[: LONGEST_SETTINGS - 9]}_{_digest(varied)}"
        parts = _slug(self.env), _slug(self.dataset), self.variant, threshold, varied
        return "-".join([*filter(None, parts), f"seed{self.seed}"])

    @property
    def data_key(self) -> str:
        """Runs with the same one train on the same data."""
        reading = [f"{name}={value!r}" for name, value in self.varied if name in OF_THE_DATA]
        return " ".join([self.env or "", self.dataset, *reading])

    def takes(self, name: str) -> bool:
        return applies(name, self.objects.get("variant", VARIANTS.get(self.variant)), self.dataset)

    def varying(self, values: Mapping[str, Any]) -> "Run":
        """With these as further varied settings."""
        taken = {name: value for name, value in values.items() if self.takes(name)}
        return dataclasses.replace(self, varied=in_order(taken | dict(self.varied)))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """An error in here says which combination it is about."""
        try:
            yield
        except InputError as error:
            if not self.varied:
                raise
            raise InputError(f"with {values_text(self.varied)}: {error}") from error

    def config(self, shared: TrainConfig) -> TrainConfig:
        values = self.env, self.dataset, self.variant, self.threshold, self.seed
        own: dict[str, Any] = dict((*zip(AXES, values, strict=True), *self.varied), **self.objects)
        own |= {x: FIELDS[x].default for x in (*OF_THE_DATA, "target_return") if not self.takes(x)}
        return dataclasses.replace(shared, **own)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _slug(text: str | None) -> str | None:
    if text is None or re.fullmatch(r"(builtin:|d4rl:)?[A-Za-z0-9][A-Za-z0-9-]{0,40}", text):
        return text and text.replace(":", "_")
    stem = re.sub(r"[^A-Za-z0-9]+", "_", PurePath(text).stem)[:40].strip("_")
    return f"{stem}_{_digest(text)}"


def _value_slug(value: Any) -> str:
    """Text is kept only in lower case, since some file systems know no other."""
    text = value_text(value)
    if not isinstance(value, str | tuple) or re.fullmatch(r"[a-z0-9_]{1,30}", text):
        return text
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[-20:].strip('_')}_{_digest(repr(value))}"


def _checked_env(env: str) -> str:
    """One spelling for each of the paper's tasks."""
    from cdt_fast.envs.tasks import task_from_flag

    name = task_from_flag(env).name
    return name if name in PAPER_ENVS else env


def _names_its_task(dataset: str) -> bool:
    scheme, _, name = dataset.partition(":")
    return scheme == "builtin" and name not in PAPER_QUALITIES


def _axes(grid: Grid, shared: TrainConfig, vary: Axes) -> Axes:
    """The values of each field that is an axis, from the one place that gives them."""
    unset, study = type(shared)(), dict(STUDIES[grid.study])
    if grid.data == "d4rl":
        study["datasets"] = tuple(f"d4rl:{{env}}-{quality}-v2" for quality in PAPER_QUALITIES)
    axes = {}
    for name in dict.fromkeys((*AXES, *vary)):
        plural, single = AXES.get(name, ""), getattr(shared, name)
        places = {
            f"--vary {name}": vary.get(name),
            flag(plural): getattr(grid, plural, ()),
            flag(name): () if single == getattr(unset, name) else (single,),
        }
        given = {place: tuple(values) for place, values in places.items() if values}
        if len(given) > 1:
            raise InputError(f"give {' or '.join(list(given)[:2])}, not both.")
        if grid.data and name == "dataset" and (given or grid.study != "paper"):
            raise InputError("--data chooses the data of --study paper. Otherwise use --datasets.")
        default = Settings.variant if name == "variant" else FIELDS[name].default
        axes[name] = next(iter(given.values()), study.get(plural, (default,)))
    return axes


def list_runs(grid: Grid, shared: TrainConfig, vary: Axes | None = None) -> list[Run]:
    """Seed by seed, so that a sweep cut short has every cell of its table."""
    axes = _axes(grid, shared, vary or {})
    check_count(math.prod(map(len, axes.values())))
    envs, datasets, variants, thresholds, seeds = map(axes.pop, AXES)
    if not all(isinstance(dataset, str | os.PathLike) for dataset in datasets):
        raise InputError("a sweep's datasets are paths or names. Save the arrays to a file.")
    datasets = tuple(map(os.fspath, datasets))
    variants = tuple(map(find_variant, variants))
    envs = tuple(env and _checked_env(env) for env in envs)
    # Beside data that needs the tasks, a set with a task of its own is not crossed with them.
    apart = set(filter(_names_its_task, datasets))
    apart = apart if len(apart) < len(set(datasets)) else set()

    runs = []
    for seed, dataset, env, variant, threshold, *values in itertools.product(
        seeds, datasets, envs, variants, thresholds, *axes.values()
    ):
        if env is None and "{env}" in dataset:
            raise InputError(f"{dataset}: {{env}} stands for a task, so it needs --envs.")
        run = Run(
            None if dataset in apart and env in PAPER_ENVS else env,
            dataset.replace("{env}", env or ""),
            variant.name,
            threshold if variant.constrained else None,
            seed,
            objects={} if variant is VARIANTS.get(variant.name) else {"variant": variant},
        )
        runs.append(run.varying(dict(zip(axes, values, strict=True))))
    for name in vary or ():
        if not any(run.takes(name) for run in runs):
            kind = "datasets" if name in OF_THE_DATA else "variants"
            raise InputError(f"--vary {name}: none of this sweep's {kind} takes that setting.")
    return list(dict.fromkeys(runs))
