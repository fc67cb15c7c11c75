"""Which runs a sweep is made of."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cdt_fast.config import DEFAULT_DATASET, Settings, TrainConfig, flag, within_limits
from cdt_fast.config.merge import listed, plain
from cdt_fast.errors import InputError
from cdt_fast.method.variants import PAPER_VARIANTS, VARIANTS, VariantName, find_variant
from cdt_fast.study.sweep.point import Run
from cdt_fast.study.sweep.run_settings import AXES, OF_THE_DATA, in_order, sources_text
from cdt_fast.study.sweep.vary import Axes, check_count, several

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


def list_runs(grid: Grid, shared: TrainConfig, vary: Axes | None = None) -> list[Run]:
    """Seed by seed, so that a sweep cut short has every cell of its table."""
    axes = _axes(grid, shared, vary or {})
    check_count(math.prod(map(len, axes.values())))
    tasks, methods = _by_name(axes["env"], _env_name), _by_name(axes["variant"], _variant_name)
    axes |= {"env": tuple(tasks), "variant": tuple(methods)}
    datasets = axes["dataset"] = tuple(map(_sources, axes["dataset"]))
    has_other_data = not all(map(_has_own_task, datasets))
    default_variant = functools.cache(_default_variant)

    runs = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        env, sources = _subject(point["env"], point["dataset"], has_other_data)
        method = methods[point["variant"]] or default_variant(point.get("init", shared.init))
        variant = find_variant(method)
        objects: dict[str, Any] = {"dataset": sources} if len(sources) > 1 else {}
        objects |= {"env": tasks[env]} if callable(tasks.get(env)) else {}
        objects |= {} if variant is VARIANTS.get(variant.name) else {"variant": variant}
        point |= {"env": env, "dataset": sources_text(sources), "variant": variant.name}
        place = {name: point[name] if variant.takes(name) else None for name in AXES}
        runs.append(Run(in_order(place), objects=objects).varying(point))
    for name in vary or ():
        if not any(run.takes(name) for run in runs):
            kind = "datasets" if name in OF_THE_DATA else "variants"
            raise InputError(f"--vary {name}: none of this sweep's {kind} takes that setting.")
    return list(dict.fromkeys(runs))


def _axes(grid: Grid, shared: TrainConfig, vary: Axes) -> Axes:
    """The values of each axis. Those of the grid override the shared one, and that the study's."""
    study = {"datasets": (DEFAULT_DATASET,), "seeds": (Settings.seed,)} | STUDIES[grid.study]
    # The first changes most slowly.
    axes = dict.fromkeys(("seed", "dataset", "env", "variant", "action_error_threshold"), ()) | vary
    if grid.data == "d4rl":
        study["datasets"] = tuple(f"d4rl:{{env}}-{quality}-v2" for quality in PAPER_QUALITIES)
    for name, plural in AXES.items():
        if name in vary and getattr(grid, plural):
            raise InputError(f"give --vary {name} or {flag(plural)}, not both.")
        single = getattr(shared, name)
        given = axes[name] or getattr(grid, plural) or (() if single is None else (single,))
        if grid.data and name == "dataset" and (given or grid.study != "paper"):
            raise InputError("--data chooses the data of --study paper. Otherwise use --datasets.")
        axes[name] = given or study.get(plural, (None,))
    return axes


def _by_name(values: Iterable[Any], name_of: Callable[[Any], str]) -> dict[Any, Any]:
    """A script's own tasks and variants are known to the folder by their names alone."""
    named: dict[Any, Any] = {}
    for value in values:
        first = named.setdefault(name := value and name_of(value), value)
        if first is not value and not (isinstance(first, str) and isinstance(value, str)):
            raise InputError(
                f"two of this sweep's tasks or variants have the name {name}. Rename one."
            )
    return named


def _env_name(env: Any) -> str:
    """One spelling for each of the paper's tasks."""
    from cdt_fast.envs.tasks import function_name, task_from_flag

    name = task_from_flag(TrainConfig(env=env).env or "").name
    return function_name(env) if callable(env) else name if name in PAPER_ENVS else env


def _variant_name(variant: Any) -> str:
    return find_variant(variant).name


def _default_variant(init: str | Path | None) -> str:
    from cdt_fast.training.init import Init

    if init is None:
        return Settings.variant
    return Init.load(Path(init).expanduser()).settings(TrainConfig()).variant or ""


def _sources(dataset: Any) -> tuple[str, ...]:
    sources = listed(dataset)
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        raise InputError("a sweep's datasets are paths or names. Save the arrays to a file.")
    return plain(sources)


def _subject(
    env: str | None, sources: tuple[str, ...], has_other_data: bool
) -> tuple[str | None, tuple[str, ...]]:
    """Beside other data, a built-in set with a task of its own is not crossed with the paper's."""
    if env is None and any("{env}" in source for source in sources):
        raise InputError(f"{sources_text(sources)}: {{env}} stands for a task, so it needs --envs.")
    if env in PAPER_ENVS and has_other_data and _has_own_task(sources):
        env = None
    return env, tuple(source.replace("{env}", env or "") for source in sources)


def _has_own_task(sources: tuple[str, ...]) -> bool:
    parts = (source.partition(":") for source in sources)
    return all(scheme == "builtin" and name not in PAPER_QUALITIES for scheme, _, name in parts)
