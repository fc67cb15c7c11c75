"""What one finished run came to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdt_fast.errors import InputError
from cdt_fast.runs.folder import read_json, read_metrics, read_record

RESULT = "result.json"  # the last file that a sweep's run writes, so it marks a finished one
VERSION = 1


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    curve: list[dict[str, Any]]  # the lines of metrics.jsonl
    extras: dict[str, Any]  # result.json, which only a sweep's runs have
    config: dict[str, Any]

    @property
    def release(self) -> str | None:
        return self.config.get("versions", {}).get("cdt-fast")


def finished_result(path: Path) -> Result | None:
    """Of a sweep's run. With a file damaged it is unfinished, and the sweep does it again."""
    try:
        return load_result(path) if (path / RESULT).is_file() else None
    except (InputError, FileNotFoundError):
        return None


def load_result(path: Path) -> Result:
    extras = read_json(path / RESULT, VERSION) if (path / RESULT).is_file() else {}
    return Result(read_json(path / "summary.json"), read_metrics(path), extras, read_record(path))
