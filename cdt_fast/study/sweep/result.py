"""What one finished run came to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdt_fast.errors import InputError
from cdt_fast.runs.folder import parse_metrics, read_json
from cdt_fast.study.sweep.manifest import RESULT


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
    metrics = path / "metrics.jsonl"
    curve = parse_metrics(metrics, metrics.read_bytes().splitlines())
    extras = read_json(path / RESULT) if (path / RESULT).is_file() else {}
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    return Result(read_json(path / "summary.json"), curve, extras, config)
