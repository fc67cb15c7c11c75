"""Runs a grid into one folder, and carries on where an earlier attempt stopped."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

from cdt_fast.config import TrainConfig, resolve_settings
from cdt_fast.data.store import Dataset
from cdt_fast.errors import InputError
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import checkpoint, folder
from cdt_fast.study.sweep import manifest
from cdt_fast.study.sweep.executor import Ended, Executor, Job, Stalled
from cdt_fast.study.sweep.grid import Run
from cdt_fast.study.sweep.job import Order
from cdt_fast.study.sweep.manifest import NOT_COMPARED, RESULT, Manifest
from cdt_fast.study.sweep.result import finished_result
from cdt_fast.training.interrupts import Interrupts
from cdt_fast.training.plan import load_data


def sweep(
    runs: list[Run],
    shared: TrainConfig,
    out: Path,
    executor: Executor,
    reporter: Reporter = SILENT,
    target_returns: tuple[float, ...] = (),
) -> dict[str, str]:
    """Returns why each run that failed did so, by its name."""
    if shared.preset == "auto":
        shared = dataclasses.replace(shared, preset="paper" if executor.on_gpu else "quick")
    settings = resolve_settings(shared, shared.preset)
    compared = {name: x for name, x in vars(settings).items() if name not in NOT_COMPARED}
    compared |= {
        name: getattr(shared, name) for name in ("target_return", "dataset_steps", "holdout")
    }
    compared["target_returns"] = list(target_returns) or None

    if not (out / manifest.NAME).exists():
        folder.check_unused(out, "Choose another --out; this is not a sweep's folder.")
        if shared.dataset_steps and not any(run.is_builtin for run in runs):
            raise InputError("--dataset-steps sizes built-in data, and this sweep has none.")
    with folder.locked(out), Interrupts() as interrupts, interrupts.at_once():
        plan = Manifest.load(out) if (out / manifest.NAME).exists() else Manifest(compared)
        plan.check_settings(out, compared)
        reporter.line(f"{len(runs)} runs | {executor.description} | preset {shared.preset}")

        loaded = _load_datasets(runs, shared, reporter)
        jobs, failures = [], {}
        for run in runs:
            data = loaded[run.env, run.dataset]
            if isinstance(data, Dataset):
                plan.check_data(out, run, data.fingerprint)
            if finished_result(out / run.name):
                continue
            if isinstance(data, Dataset):
                jobs.append(Job(Order(run.config(shared), out / run.name, target_returns), data))
            else:
                failures[run.name] = data
        if len(failures) == len(runs):
            raise InputError(next(iter(failures.values())))
        plan.runs = list(dict.fromkeys([*plan.runs, *runs]))
        plan.save(out)

        if finished := len(runs) - len(jobs) - len(failures):
            reporter.line(f"skipping {finished} finished run(s)")
        for job in jobs:
            _set_aside_if_damaged(job.order.out, reporter)
        return failures | _execute(jobs, settings.steps, executor, reporter)


def _set_aside_if_damaged(path: Path, reporter: Reporter) -> None:
    """A run that cannot go on from its own files begins again."""
    if not path.is_dir():
        return
    try:
        folder.check_resumable(path)
        if (config := path / "config.json").exists():
            folder.read_json(config)
        if (path / folder.CHECKPOINT).exists():
            checkpoint.read_checkpoint(path)
        if (path / RESULT).exists() and (metrics := path / "metrics.jsonl").exists():
            folder.parse_metrics(metrics, metrics.read_bytes().splitlines())
    except InputError:
        aside = path.rename(tempfile.mkdtemp(prefix=f"{path.name}.damaged-", dir=path.parent))
        reporter.line(f"{path.name} is damaged, and begins again. Its files are in {aside}")


def _load_datasets(
    runs: list[Run], shared: TrainConfig, reporter: Reporter
) -> dict[tuple[str | None, str], Dataset | str]:
    """Before any run, so that no worker idles on another's recording. A failure is its message."""
    loaded: dict[tuple[str | None, str], Dataset | str] = {}
    for key, run in {(run.env, run.dataset): run for run in runs}.items():
        try:
            loaded[key] = data = load_data(run.config(shared), reporter)
            reporter.line(f"data {data.source}")
        except (InputError, OSError) as error:
            loaded[key] = str(error)
            reporter.line(f"cannot load {run.dataset}: {error}")
    return loaded


def _execute(jobs: list[Job], steps: int, executor: Executor, reporter: Reporter) -> dict[str, str]:
    under_way: dict[str, int] = {}
    failures, ended = {}, 0
    events = executor.run(jobs)
    with contextlib.closing(events):
        for event in events:
            if isinstance(event, Stalled):
                reporter.line(event.cause)
                continue
            name = event.job.order.out.name
            if isinstance(event, Ended):
                ended += 1
                under_way.pop(name, None)
                if event.error is not None:
                    failures[name] = event.error
                outcome = "done" if event.error is None else f"failed: {event.error}"
                reporter.line(f"[{ended}/{len(jobs)}] {name} {outcome}")
            else:
                under_way[name] = min(event.steps, steps - 1)  # its evaluations are still to come
            reporter.progress("sweep", ended * steps + sum(under_way.values()), len(jobs) * steps)
    return failures
