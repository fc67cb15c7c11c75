"""Runs a grid into one folder, and carries on where an earlier attempt stopped."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cdt_fast.config import TrainConfig, flag
from cdt_fast.config.merge import LAYOUT, plain
from cdt_fast.data.store import Dataset
from cdt_fast.errors import InputError
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import checkpoint, folder
from cdt_fast.study.sweep import manifest
from cdt_fast.study.sweep.executor import Ended, Executor, Job, Stalled
from cdt_fast.study.sweep.job import Order
from cdt_fast.study.sweep.manifest import Manifest, varied_names
from cdt_fast.study.sweep.point import Run
from cdt_fast.study.sweep.result import RESULT, finished_result
from cdt_fast.study.sweep.run_settings import OF_THE_DATA, in_order, resolved, values_text
from cdt_fast.training.init import Init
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
    shared = dataclasses.replace(shared, preset=shared.preset_on(executor.on_gpu))
    # These decide a CPU's default precision, which must not differ unseen between their values.
    decides = varied_names(runs) & {"backend", "preset", "matmul"}
    if decides and shared.precision == "auto" and not executor.on_gpu:
        shared = dataclasses.replace(shared, precision="fp32")
    if not (out / manifest.NAME).exists():
        folder.check_unused(out, "Choose another --out; this is not a sweep's folder.")
        _check_reading(runs, shared)
    with _held(out), Interrupts() as interrupts, interrupts.at_once():
        plan = Manifest.load(out)
        runs = plan.admit(out, runs, shared, target_returns)
        preset = "" if "preset" in plan.varied else f" | preset {shared.preset}"
        reporter.line(f"{len(runs)} runs | {executor.description}{preset}")

        inits = _load_inits(runs, shared)
        for path, init in inits.items():
            plan.check_unchanged(out, f"--init {path}", f"--init {path}", init.fingerprint)
        loaded = _load_datasets(runs, shared, reporter)
        jobs, failures = {}, {}
        for run in runs:
            data = loaded[run.data_key]
            if isinstance(data, Dataset):
                plan.check_unchanged(out, run["dataset"], run.data_key, data.fingerprint)
            if finished_result(out / run.name):
                continue
            if isinstance(data, Dataset):
                order = Order(run.config(shared), out / run.name, target_returns)
                jobs[run] = Job(order, data, inits.get(plain(order.config.init)))
            else:
                failures[run.name] = data
        if len(failures) == len(runs):
            raise InputError(next(iter(failures.values())))
        cells = {in_order(dict(x.values, seed=0)): x for x in jobs if x.varied or inits}
        for run in cells.values():
            with run.blamed():
                executor.check(jobs[run])
        plan.save(out)

        if finished := len(runs) - len(jobs) - len(failures):
            reporter.line(f"skipping {finished} finished run(s)")
        for job in jobs.values():
            _set_aside_if_damaged(job.order.out, reporter)
        return failures | _execute(list(jobs.values()), executor, reporter)


def _check_reading(runs: list[Run], shared: TrainConfig) -> None:
    for name in OF_THE_DATA:
        if name in shared.given() and not any(x.takes(name) for x in runs):
            purpose = "says how to read a file" if name in LAYOUT else "sizes built-in data"
            raise InputError(f"{flag(name)} {purpose}, and this sweep has none.")


@contextlib.contextmanager
def _held(out: Path) -> Iterator[None]:
    """A sweep that is refused leaves no new folder behind."""
    is_new = not out.exists()
    with folder.locked(out):
        try:
            yield
        finally:
            if is_new and not (out / manifest.NAME).exists():
                with contextlib.suppress(OSError):
                    (out / folder.LOCK).unlink()
                    out.rmdir()


def _set_aside_if_damaged(path: Path, reporter: Reporter) -> None:
    """A run that cannot go on from its own files begins again."""
    if not path.is_dir():
        return
    try:
        folder.check_resumable(path)
        folder.read_record(path)
        if (path / folder.CHECKPOINT).exists():
            checkpoint.read_checkpoint(path)
        if (path / RESULT).exists() and (path / "metrics.jsonl").exists():
            folder.read_metrics(path)
    except InputError:
        aside = path.rename(tempfile.mkdtemp(prefix=f"{path.name}.damaged-", dir=path.parent))
        reporter.line(f"{path.name} is damaged, and begins again. Its files are in {aside}")


def _load_inits(runs: list[Run], shared: TrainConfig) -> dict[str, Init]:
    """The policies that runs start from, each of which must fit its runs' sizes and variants."""
    inits: dict[str, Init] = {}
    for run in runs:
        if path := plain(dict(run.varied).get("init", shared.init)):
            with run.blamed():
                inits[path] = inits.get(path) or Init.load(Path(path).expanduser())
                inits[path].settings(run.config(shared))
    return inits


def _load_datasets(
    runs: list[Run], shared: TrainConfig, reporter: Reporter
) -> dict[str, Dataset | str]:
    """Before any run, so that no worker idles on another's recording. A failure is its message."""
    loaded: dict[str, Dataset | str] = {}
    for key, run in {run.data_key: run for run in runs}.items():
        reading = tuple(pair for pair in run.varied if pair[0] in OF_THE_DATA)
        try:
            with run.blamed(among=OF_THE_DATA):
                loaded[key] = data = load_data(run.config(shared), reporter)
            reporter.line(", ".join(filter(None, (f"data {data.source}", values_text(reading)))))
        except (InputError, OSError) as error:
            if reading:  # a wrong value must not become part of the sweep
                raise
            loaded[key] = str(error)
            reporter.line(f"cannot load {run['dataset']}: {error}")
    return loaded


def _execute(jobs: list[Job], executor: Executor, reporter: Reporter) -> dict[str, str]:
    steps = {job.order.out.name: resolved(job.order.config)["steps"] for job in jobs}
    under_way: dict[str, int] = {}
    done, total = 0, sum(steps.values())
    failures, ended = {}, 0
    events = executor.run(jobs)
    with contextlib.closing(events):
        for event in events:
            if isinstance(event, Stalled):
                reporter.line(event.cause)
                continue
            name = event.job.order.out.name
            if isinstance(event, Ended):
                ended, done = ended + 1, done + steps[name]
                under_way.pop(name, None)
                if event.error is not None:
                    failures[name] = event.error
                outcome = "done" if event.error is None else f"failed: {event.error}"
                reporter.line(f"[{ended}/{len(jobs)}] {name} {outcome}")
            else:
                under_way[name] = min(event.steps, steps[name] - 1)  # evaluations are to come
            reporter.progress("sweep", done + sum(under_way.values()), total)
    return failures
