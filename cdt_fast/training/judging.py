"""The verdict on a stored policy, from logs that are read as its run read its own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast.acting import policy_file
from cdt_fast.acting.matching import matched
from cdt_fast.acting.policy import Policy
from cdt_fast.config import Layout, Source, record
from cdt_fast.config.merge import merge
from cdt_fast.data.sources import load_dataset, takes_flags
from cdt_fast.errors import InputError
from cdt_fast.evaluation.verdict import verdict
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs.folder import BEST, read_record


def judge(
    run: str | os.PathLike[str] | Policy,
    dataset: Source,
    target_return: float | None = None,
    **layout: Any,
) -> dict[str, Any]:
    """As `cdt-fast evaluate RUN --dataset LOGS --json`. `layout` overrides the run's flags."""
    if isinstance(run, Policy):
        return judge_on(run, None, dataset, layout, target_return)
    return judge_on(Policy.load(Path(run)), Path(run), dataset, layout, target_return)


def judge_on(
    policy: Policy,
    run: Path | None,
    dataset: Source,
    given: Mapping[str, Any],
    target_return: float | None,
    env: str | None = None,
    reporter: Reporter = SILENT,
) -> dict[str, Any]:
    """`run` is where the policy came from, and `env` is a built-in set's task."""
    config = {} if run is None else _record(run.expanduser())
    layout = merge(given, config.get("layout", {}) if takes_flags(dataset) else {})
    log = load_dataset(dataset, env or policy.env, None, reporter, **layout)
    reporter.line(f"{log.source}: {len(log.rewards):,} steps")
    for remark in log.how_it_was_read():
        reporter.line(remark)
    log = matched(policy.contents, log)
    facts = verdict(policy, log, target_return=target_return)
    seen = log.fingerprint == config["fingerprint"] if "fingerprint" in config else None
    if seen:
        facts["verdict_reason"] += " These are the very data that the run trained on."
    return facts | {"dataset": log.origin["dataset"], "trained_on_these_data": seen}


def _record(run: Path) -> dict[str, Any]:
    """Empty for a policy file that has left its run."""
    folder = run.parent if run.name in (policy_file.NAME, BEST) else run
    config = read_record(folder)
    try:
        Layout(**config.get("layout", {}))
    except (TypeError, InputError) as error:
        raise InputError(f"{folder / record.NAME}: its layout is damaged ({error}).") from error
    return config
