"""The runs in a folder, and the settings that tell them apart."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cdt_fast.config import CHOICES, SIZES, TrainConfig
from cdt_fast.config.merge import plain
from cdt_fast.errors import InputError
from cdt_fast.method.variants import VARIANTS
from cdt_fast.runs.folder import read_record
from cdt_fast.study.sweep import manifest
from cdt_fast.study.sweep.result import Result, finished_result, load_result
from cdt_fast.study.sweep.run_settings import (
    HYPERPARAMETERS,
    OF_THE_DATA,
    SETTINGS,
    WITHOUT_EFFECT,
    Values,
    applies,
    resolved,
    settings_in,
    sources_text,
)

THRESHOLD, EXTENSION = "action_error_threshold", ("steps", "restarts")
# The data has a say in these, so they count only where they differ on one dataset.
BY_DATASET = (*OF_THE_DATA, "target_return", "holdout", THRESHOLD)
# These move last bits at most, so they tell apart only the runs that nothing else does.
FINE = (*(x for x in CHOICES if x != "precision"), *WITHOUT_EFFECT)
# What a path held at the time, by its label and its key in config.json.
CONTENTS = {"data": "fingerprint", "init_weights": "init_fingerprint"}
REPEAT = "repeat"  # the label of a run that another before it equals in all, its seed included


class Entry(NamedTuple):
    name: str  # its folder's
    dataset: str
    env: str | None
    variant: str
    threshold: float | None
    seed: int
    settings: dict[str, Any]  # those that apply to it
    result: Result | None

    def values(self, names: Iterable[str]) -> Values:
        return tuple((name, self.settings[name]) for name in names if name in self.settings)

    def cell(self, names: Iterable[str]) -> tuple[Any, ...]:
        return self.dataset, self.env, self.variant, self.threshold, self.values(names)


def find_entries(folder: Path) -> tuple[list[Entry], list[str]]:
    """Runs that agree in the named settings and in their axes differ only in their seeds."""
    if (folder / manifest.NAME).is_file():
        return _planned(folder, manifest.Manifest.load(folder))
    entries = [_loose(path) for path in sorted(folder.glob("*/config.json"))]
    if not entries:
        cause = "there is no sweep in it, and no run below it"
        raise InputError(f"{folder}: {cause if folder.is_dir() else 'no such folder'}.")
    return entries, _differences(entries)


def _planned(folder: Path, plan: manifest.Manifest) -> tuple[list[Entry], list[str]]:
    entries, varied = [], plan.varied
    for run in plan.runs:
        settings = {name: x for name, x in run.settings.items() if run.takes(name)}
        settings |= dict(run.varied)
        result = finished_result(folder / run.name)
        if result and result.config:
            if settings.get("init"):  # its sizes are that policy's, and not the preset's
                settings |= {name: result.config.get(name) for name in SIZES}
            if result.config.get("steps") != settings.get("steps"):  # `train` has extended it
                settings |= {name: plain(result.config.get(name)) for name in EXTENSION}
                varied |= {name for name in EXTENSION if settings[name]}
                result = dataclasses.replace(result, extras={})  # those are of the shorter run
        axes = run["dataset"], run["env"], run["variant"], run[THRESHOLD], run["seed"]
        entries.append(Entry(run.name, *axes, settings, result))
    return entries, [name for name in SETTINGS if name in varied]


def _loose(path: Path) -> Entry:
    config, folder = read_record(path.parent), path.parent
    try:
        variant, dataset = VARIANTS.get(config["variant"]), sources_text(config["dataset"])
        env = config.get("env_function") or config["env"]
        values = settings_in(config) | {THRESHOLD: config[THRESHOLD]}
        values |= {label: config[x][:8] for label, x in CONTENTS.items() if config.get(x)}
        settings = {name: x for name, x in values.items() if applies(name, variant, dataset)}
        threshold = settings.pop(THRESHOLD, None) if variant else None
        axes = dataset, env, str(config["variant"]), threshold, config["seed"]
        hash((axes, *settings.values()))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: this file is damaged ({error!r}).") from error
    result = load_result(folder) if (folder / "summary.json").is_file() else None
    return Entry(folder.name, *axes, settings, result)


def _differences(entries: list[Entry]) -> list[str]:
    names = [x for x in (*SETTINGS, THRESHOLD) if x not in FINE and _differs(entries, x)]
    for name in [x for x in reversed(names) if x in HYPERPARAMETERS]:
        if all(_follows(entry, name, names) for entry in entries):
            names.remove(name)

    def count(names: list[str], by_seed: bool) -> int:
        return len({(entry.cell(names), by_seed and entry.seed) for entry in entries})

    for name in (*CONTENTS, *FINE):
        if count([*names, name], name in FINE) > count(names, name in FINE):
            names.append(name)
    seen = set()
    for entry in sorted(entries, key=lambda entry: entry.result is None):
        if (key := (entry.cell(names), entry.seed)) in seen:
            entry.settings[REPEAT] = entry.name
        seen.add(key)
    return names + [REPEAT] * (len(seen) < len(entries))


def _differs(entries: list[Entry], name: str) -> bool:
    values: dict[Any, set[Any]] = collections.defaultdict(set)
    for entry in entries:
        group = (entry.dataset, entry.env) if name in BY_DATASET else None
        values[group].update(entry.values([name]))
    return any(len(x) > 1 for x in values.values())


def _follows(entry: Entry, name: str, names: list[str]) -> bool:
    """Whether it is what the other labels make it, as the warm-up follows from the steps."""
    others = dict(entry.values(x for x in (*names, "preset") if x != name))
    given = {x: value for x, value in others.items() if x in (*HYPERPARAMETERS, "preset")}
    with contextlib.suppress(InputError):  # they are impossible without it
        return (
            name not in entry.settings
            or entry.settings[name] == resolved(TrainConfig(**given, variant=entry.variant))[name]
        )
    return False
