"""sweep.json: the settings, data and runs that a sweep's folder stands for."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdt_fast.config import Layout, TrainConfig
from cdt_fast.config.merge import differences, plain, refuse_differences
from cdt_fast.config.record import with_later_settings
from cdt_fast.errors import InputError
from cdt_fast.runs.folder import RunFolder, read_json, read_record
from cdt_fast.study.sweep.point import Run
from cdt_fast.study.sweep.run_settings import (
    AXES,
    COMPARED,
    SETTINGS,
    in_order,
    resolved,
    settings_in,
)
from cdt_fast.study.sweep.vary import check_count

NAME, VERSION = "sweep.json", 2
AXES_IN_FILE = dict(zip(("env", "dataset", "variant", "threshold", "seed"), AXES, strict=True))


@dataclass
class Manifest:
    runs: list[Run] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)  # of data and of policies

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Empty, if the folder has no sweep yet."""
        if not (path := folder / NAME).is_file():
            return cls()
        content = read_json(path, VERSION)
        defaults = _compared(resolved(TrainConfig(preset="paper")))
        try:
            runs = [_read_run(x, defaults, content["settings"]) for x in content["runs"]]
            unknown = {name for x in content["runs"] for name in x.get("varied", {})} - {*SETTINGS}
            plan = cls(runs, dict(content["fingerprints"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path}: this file is damaged ({error!r}).") from error
        if unknown:
            raise InputError(
                f"{path}: this sweep varies {min(unknown)!r}, which is no setting of this "
                "release. Upgrade cdt_fast."
            )
        return plan

    def save(self, folder: Path) -> None:
        first = self.runs[0].settings
        runs = [
            {key: run[name] for key, name in AXES_IN_FILE.items()}
            | {"varied": dict(run.varied), "folder": run.name}
            | {"settings": differences(first, run.settings)}
            for run in self.runs
        ]
        content = {"settings": first, "runs": runs, "fingerprints": self.fingerprints}
        RunFolder(folder).write_json(NAME, content, VERSION)

    @property
    def varied(self) -> set[str]:
        return varied_names(self.runs)

    def admit(
        self, folder: Path, runs: list[Run], shared: TrainConfig, targets: tuple[float, ...]
    ) -> list[Run]:
        """Adds the runs, and returns them as this folder knows them.

        Whatever either side varies becomes an axis of both. All else must be the same.
        """
        # No file holds a script's own variant, which says what settings its runs take.
        code = {x["variant"]: {k: y for k, y in x.objects.items() if k == "variant"} for x in runs}
        self.runs = [dataclasses.replace(x, objects=code.get(x["variant"], {})) for x in self.runs]
        names = self.varied | varied_names(runs)
        if shared.critic_steps is None and "critic_steps" not in names:
            self.runs, runs = (self._with_own_critic(x, shared) for x in (self.runs, runs))
        self._widen(folder, names - self.varied, shared)
        for run in self.runs:  # this command's shared settings must give it those that it has
            ours = _compared(_resolved(run, shared), targets)
            _check_same(folder, {x: ours[x] for x in ours if run.takes(x)}, run.settings)
        known, admitted = {run: run.name for run in self.runs}, []
        for run in runs:
            values = _resolved(run, shared)
            run = run.varying({name: values[name] for name in names})
            if run not in known:
                self.runs.append(dataclasses.replace(run, settings=_compared(values, targets)))
            admitted.append(dataclasses.replace(run, folder=known.get(run, run.name)))
        check_count(len(self.runs))
        # Each dataset may have its own layout. Some flags change a run and not the fingerprint.
        used = self._used(folder)
        for key, run in {run.data_key: run for run in admitted if run.data_key in used}.items():
            _check_same(folder, Layout().layout() | run.config(shared).stated(), used[key])
        return admitted

    def begun(self, folder: Path) -> Iterator[tuple[Run, dict[str, Any]]]:
        """The runs that have a sound config.json, each with it."""
        for run in self.runs:
            with contextlib.suppress(InputError):
                if record := read_record(folder / run.name):
                    yield run, record

    def _used(self, folder: Path) -> dict[str, dict[str, Any]]:
        """For each `data_key`, the settings of the first run that has begun."""
        records = {run.data_key: record for run, record in reversed([*self.begun(folder)])}
        return {key: settings_in(record) for key, record in records.items()}

    def _with_own_critic(self, runs: list[Run], shared: TrainConfig) -> list[Run]:
        """Left open, a critic's length is that in the sweep's runs, of the same steps if any."""
        lengths: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for run in (x for x in self.runs if x.takes("critic_steps")):
            lengths[run["variant"]][run.settings["steps"]] = run.settings["critic_steps"]

        def completed(run: Run) -> Run:
            own = lengths[run["variant"]]
            length = own.get(_resolved(run, shared)["steps"], max(own.values()))
            return dataclasses.replace(run, objects={**run.objects, "critic_steps": length})

        return [completed(run) if run["variant"] in lengths else run for run in runs]

    def _widen(self, folder: Path, names: set[str], shared: TrainConfig) -> None:
        """The runs so far keep their folders, and stand at the values that they had."""
        if not names:
            return
        defaults, used = resolved(TrainConfig(preset=shared.preset)), self._used(folder)
        before = dict(self.fingerprints)
        for run in self.runs:
            self.fingerprints.pop(run.data_key, None)
        for number, run in enumerate(self.runs):
            had = used.get(run.data_key, defaults)
            values = {name: (run.settings if name in COMPARED else had)[name] for name in names}
            self.runs[number] = wider = dataclasses.replace(run, folder=run.name).varying(values)
            if run.data_key in before:
                self.fingerprints[wider.data_key] = before[run.data_key]

    def check_unchanged(self, folder: Path, what: str, key: str, fingerprint: str) -> None:
        if self.fingerprints.setdefault(key, fingerprint) != fingerprint:
            raise InputError(
                f"{what} has changed since the sweep in {folder} began. "
                "Restore it, or choose another --out."
            )


def varied_names(runs: list[Run]) -> set[str]:
    return {name for run in runs for name, _ in run.varied}


def _read_run(entry: dict[str, Any], defaults: dict[str, Any], first: dict[str, Any]) -> Run:
    """In version 1 an entry has `AXES` alone. An absent setting was fixed, or at its default."""
    values = {name: entry[key] for key, name in AXES_IN_FILE.items()} | entry.get("varied", {})
    own = with_later_settings({"holdout": None} | first | entry.get("settings", {}))
    settings = defaults | {k: plain(x) for k, x in own.items() if k in defaults or k in SETTINGS}
    return Run(in_order(values), entry.get("folder", ""), settings=settings)


def _check_same(folder: Path, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    can_vary = differences(ours, theirs).keys() <= {*SETTINGS}
    advice = f"Repeat its settings{', add this one to --vary' * can_vary}, or choose another --out."
    refuse_differences(ours, theirs, f"{folder} holds a sweep with", advice)


def _resolved(run: Run, shared: TrainConfig) -> dict[str, Any]:
    with run.blamed():
        return resolved(run.config(shared))


def _compared(values: dict[str, Any], targets: tuple[float, ...] = ()) -> dict[str, Any]:
    return {name: values[name] for name in COMPARED} | {"target_returns": targets or None}
