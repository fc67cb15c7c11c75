"""sweep.json: the settings, data and runs that a sweep's folder stands for."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdt_fast.config import Layout, TrainConfig, flag
from cdt_fast.errors import InputError
from cdt_fast.runs.folder import RunFolder, read_json
from cdt_fast.study.sweep.point import Run
from cdt_fast.study.sweep.run_settings import (
    COMPARED,
    SETTINGS,
    in_order,
    plain,
    recorded,
    resolved,
    value_text,
)
from cdt_fast.study.sweep.vary import check_count

NAME, VERSION = "sweep.json", 2
RESULT = "result.json"  # the last file that a sweep's run writes, so it marks a finished one
AXES_IN_FILE = ("env", "dataset", "variant", "threshold", "seed")


def other_setting(folder: Path, name: str, theirs: object, ours: object, advice: str) -> InputError:
    return InputError(
        f"{folder} holds a sweep with {flag(name)} {theirs}, not {ours}. "
        f"{advice}, or choose another --out."
    )


@dataclass
class Manifest:
    settings: dict[str, Any]  # the first run's
    runs: list[Run] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)  # of data and of policies
    departures: dict[str, dict[str, Any]] = field(default_factory=dict)  # from those, by folder

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        content, unknown = read_json(folder / NAME, VERSION), set()
        try:
            plan = cls(dict(content["settings"]), [], dict(content["fingerprints"]))
            for entry in content["runs"]:  # in version 1 it has the axes alone
                axes, varied = {x: entry[x] for x in AXES_IN_FILE}, entry.get("varied", {})
                unknown |= varied.keys() - set(SETTINGS)
                run = Run(**axes, varied=in_order(varied), folder=entry.get("folder", ""))
                plan.runs.append(run)
                plan.departures[run.name] = dict(entry.get("settings", {}))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{folder / NAME}: this file is damaged ({error!r}).") from error
        if unknown:
            raise InputError(
                f"{folder / NAME}: this sweep varies {min(unknown)!r}, which is no setting of this "
                "release. Upgrade cdt_fast."
            )
        return plan

    def save(self, folder: Path) -> None:
        runs = [
            {name: getattr(run, name) for name in AXES_IN_FILE}
            | {"varied": dict(run.varied), "folder": run.name}
            | {"settings": self.departures.get(run.name, {})}
            for run in self.runs
        ]
        content = {"settings": self.settings, "runs": runs, "fingerprints": self.fingerprints}
        RunFolder(folder).write_json(NAME, {"format_version": VERSION, **content})

    @property
    def varied(self) -> set[str]:
        return varied_names(self.runs)

    def settings_of(self, run: Run) -> dict[str, Any]:
        own = self.settings | self.departures.get(run.name, {})
        return {name: plain(value) for name, value in own.items()}

    def admit(
        self, folder: Path, runs: list[Run], shared: TrainConfig, targets: tuple[float, ...]
    ) -> list[Run]:
        """Adds the runs, and returns them as this folder knows them.

        Whatever either side varies becomes an axis of both. All else must be the same.
        """
        # No file holds a script's own variant, which says what settings its runs take.
        code = {x.variant: {k: y for k, y in x.objects.items() if k == "variant"} for x in runs}
        self.runs = [dataclasses.replace(x, objects=code.get(x.variant, {})) for x in self.runs]
        names = self.varied | varied_names(runs)
        self._widen(folder, names - self.varied, shared)
        self._check_settings(folder, shared, targets)
        known, admitted = {run: run.name for run in self.runs}, []
        for run in runs:
            values = _resolved(run, shared)
            run = run.varying({name: values[name] for name in names})
            if run not in known:
                own = _compared(values, targets)
                self.settings = self.settings or own
                departures = {k: x for k, x in own.items() if plain(self.settings.get(k, ...)) != x}
                self.departures[run.name] = departures
                self.runs.append(run)
            admitted.append(dataclasses.replace(run, folder=known.get(run, run.name)))
        check_count(len(self.runs))
        self._check_layouts(folder, admitted, shared)
        return admitted

    def _used(self, folder: Path) -> dict[str, dict[str, Any]]:
        """For each `data_key`, the settings of a run that has begun."""
        used = {}
        for run in self.runs:
            with contextlib.suppress(InputError, FileNotFoundError, NotADirectoryError):
                if run.data_key not in used:
                    used[run.data_key] = recorded(read_json(folder / run.name / "config.json"))
        return used

    def _check_layouts(self, folder: Path, runs: list[Run], shared: TrainConfig) -> None:
        """Each dataset may have its own. Some flags change a run and not the data's fingerprint."""
        used = self._used(folder)
        for key, run in {run.data_key: run for run in runs if run.data_key in used}.items():
            for name, value in (Layout().layout() | run.config(shared).stated()).items():
                if used[key][name] != value:
                    raise _differs(folder, name, used[key][name], value)

    def _widen(self, folder: Path, names: set[str], shared: TrainConfig) -> None:
        """The runs so far keep their folders, and stand at the values that they had."""
        if not names:
            return
        defaults, used = resolved(TrainConfig(preset=shared.preset)), self._used(folder)
        before = dict(self.fingerprints)
        for run in self.runs:
            self.fingerprints.pop(run.data_key, None)
        for number, run in enumerate(self.runs):
            own, others = defaults | self.settings_of(run), used.get(run.data_key, defaults)
            values = {name: (own if name in COMPARED else others)[name] for name in names}
            self.runs[number] = wider = dataclasses.replace(run, folder=run.name).varying(values)
            if run.data_key in before:
                self.fingerprints[wider.data_key] = before[run.data_key]

    def _check_settings(
        self, folder: Path, shared: TrainConfig, targets: tuple[float, ...]
    ) -> None:
        """This command's shared settings must give each earlier run those that it has."""
        defaults = _compared(resolved(TrainConfig(preset=shared.preset)), ())
        for run in self.runs:
            theirs = defaults | self.settings_of(run)  # its release may have had fewer
            for name, value in _compared(_resolved(run, shared), targets).items():
                if theirs[name] != value and run.takes(name):
                    raise _differs(folder, name, theirs[name], value)

    def check_unchanged(self, folder: Path, what: str, key: str, fingerprint: str) -> None:
        if self.fingerprints.setdefault(key, fingerprint) != fingerprint:
            raise InputError(
                f"{what} has changed since the sweep in {folder} began. "
                "Restore it, or choose another --out."
            )


def varied_names(runs: list[Run]) -> set[str]:
    return {name for run in runs for name, _ in run.varied}


def _differs(folder: Path, name: str, theirs: object, ours: object) -> InputError:
    advice = "Repeat its settings" + ", add this one to --vary" * (name in SETTINGS)
    return other_setting(folder, name, value_text(theirs), value_text(ours), advice)


def _resolved(run: Run, shared: TrainConfig) -> dict[str, Any]:
    with run.blamed():
        return resolved(run.config(shared))


def _compared(values: dict[str, Any], targets: tuple[float, ...]) -> dict[str, Any]:
    return {name: values[name] for name in COMPARED} | {"target_returns": targets or None}
