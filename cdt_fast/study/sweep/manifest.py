"""sweep.json: the settings, data and runs that a sweep's folder stands for."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdt_fast.config import flag
from cdt_fast.errors import InputError
from cdt_fast.runs.folder import RunFolder, read_json
from cdt_fast.study.sweep.grid import Run

NAME = "sweep.json"
RESULT = "result.json"  # the last file that a sweep's run writes, so it marks a finished one
# Settings that differ between runs, or leave every result alone.
NOT_COMPARED = ("variant", "seed", "action_error_threshold", "log_every", "checkpoint_every")


def other_setting(folder: Path, name: str, theirs: object, ours: object, advice: str) -> InputError:
    return InputError(
        f"{folder} holds a sweep with {flag(name)} {theirs}, not {ours}. "
        f"{advice}, or choose another --out."
    )


@dataclass
class Manifest:
    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        content = read_json(folder / NAME)
        try:
            runs = [Run(**run) for run in content["runs"]]
            return cls(dict(content["settings"]), runs, dict(content["fingerprints"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / NAME}: this file is damaged ({error!r}).") from error

    def save(self, folder: Path) -> None:
        RunFolder(folder).write_json(NAME, dataclasses.asdict(self))

    def check_settings(self, folder: Path, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if self.settings.get(name) != value:
                theirs, ours = (json.dumps(x) for x in (self.settings.get(name), value))
                raise other_setting(folder, name, theirs, ours, "Repeat its settings")

    def check_data(self, folder: Path, run: Run, fingerprint: str) -> None:
        key = f"{run.env or ''} {run.dataset}"
        if self.fingerprints.setdefault(key, fingerprint) != fingerprint:
            raise InputError(
                f"{run.dataset} has changed since the sweep in {folder} began. "
                "Restore it, or choose another --out."
            )
