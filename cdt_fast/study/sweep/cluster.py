"""A sweep's runs as Ray tasks. Data goes out and folders come back through Ray's object store."""

import contextlib
import dataclasses
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cdt_fast.acting.policy_file import PolicyFile, save_policy_file
from cdt_fast.config.record import INIT
from cdt_fast.data.store import Dataset
from cdt_fast.errors import InputError
from cdt_fast.files import write_atomically
from cdt_fast.runs.folder import CHECKPOINT
from cdt_fast.study.sweep.arithmetic import Arithmetic
from cdt_fast.study.sweep.executor import Ended, Event, Job, Stalled
from cdt_fast.study.sweep.job import Order, run_job
from cdt_fast.study.sweep.result import RESULT
from cdt_fast.training.interrupts import Interrupted

try:
    import ray
except ImportError as error:
    raise InputError("--ray needs Ray. In cdt_fast's folder: pip install -e '.[ray]'") from error

RETRIES = 3  # for a worker or a node that dies. A run's own error is not retried
Files = dict[str, bytes]


@contextlib.contextmanager
def connect(
    address: str, arithmetic: Arithmetic, gpus: float, wait_for_nodes: bool = False
) -> Iterator["RayExecutor"]:
    if arithmetic.shared.device not in ("auto", "cpu", "cuda"):
        raise InputError("with --ray, --device must be auto, cpu or cuda: Ray assigns the GPUs.")
    try:
        # Ray would retry a wrong address for many minutes, deaf to Ctrl-C.
        if match := re.fullmatch(r"(?:ray://)?\[?([^/\]]+)\]?:(\d+)", address):
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise InputError(
            f"--ray {address}: cannot connect to a cluster there ({error})."
        ) from error
    try:
        yield RayExecutor(arithmetic, gpus, wait_for_nodes)
    finally:
        ray.shutdown()


class RayExecutor:
    def __init__(self, arithmetic: Arithmetic, gpus: float, wait_for_nodes: bool) -> None:
        shared, threads, self._simd = arithmetic.shared, arithmetic.threads or 1, arithmetic.simd
        resources = ray.cluster_resources()
        prefers_gpu = shared.device == "auto" and shared.backend != "cpu"
        self.on_gpu = shared.device == "cuda" or (prefers_gpu and resources.get("GPU", 0) > 0)
        self._threads = threads
        self._gpus = gpus if self.on_gpu else 0
        self._task = ray.remote(num_cpus=threads, num_gpus=self._gpus, max_retries=RETRIES)(
            _run_remotely
        )
        self.description = (
            f"Ray, with {resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs; "
            f"{threads} thread(s) and {self._gpus:g} GPU a run"
        )
        # With no node of the right kind at all, the cluster is one that starts them on demand.
        if 0 < (most := self._most_cpus()) < threads and not wait_for_nodes:
            raise InputError(
                f"--threads {threads}: no node that could take a run has more than {most:g} "
                "CPU(s). Lower it, or add --wait-for-nodes if larger nodes will join."
            )

    def _most_cpus(self) -> float:
        nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
        return max((x.get("CPU", 0) for x in nodes if x.get("GPU", 0) >= self._gpus), default=0)

    def check(self, job: Job) -> None:
        """Only a node knows its processor and its memory."""

    def run(self, jobs: list[Job]) -> Generator[Event, None, None]:
        stored: dict[int, Any] = {}
        pending: dict[Any, Job] = {}
        try:
            for job in jobs:
                if id(job.data) not in stored:
                    stored[id(job.data)] = ray.put(_unmapped(job.data))
                if job.init and id(job.init) not in stored:
                    stored[id(job.init)] = ray.put(job.init.policy)
                config = dataclasses.replace(
                    job.order.config, device="cuda" if self.on_gpu else "cpu"
                )
                order = job.order._replace(config=config, out=Path(job.order.out.name))
                arguments = order, self._threads, stored[id(job.data)], _pack(job.order.out)
                init = job.init and stored[id(job.init)]
                pending[self._task.remote(*arguments, self._simd, init)] = job
            fits = True
            while pending:
                fitted, fits = fits, self._most_cpus() >= self._threads
                if fitted and not fits:
                    gpu = " and a GPU" if self.on_gpu else ""
                    yield Stalled(
                        f"no node has {self._threads} CPU(s){gpu}; waiting for one to join"
                    )
                # With a time limit, since signals are heard only between calls.
                for reference in ray.wait(list(pending), timeout=1)[0]:
                    job = pending.pop(reference)
                    yield Ended(job, _collect(reference, job.order.out))
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)


def _unmapped(data: Dataset) -> Dataset:
    """Ray shares plain arrays between a node's workers; it would pickle a copy of a np.memmap."""
    arrays = {name: np.asarray(x) for name, x in vars(data).items() if isinstance(x, np.memmap)}
    return dataclasses.replace(data, **arrays)  # type: ignore[arg-type]


def _collect(reference: Any, out: Path) -> str | None:
    try:
        failure, files = ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        return f"Ray gave up on it: {str(cause).strip().splitlines()[0]}"
    _unpack(files, out)
    return failure


def _run_remotely(
    order: Order,
    threads: int,
    data: Dataset,
    files: Files,
    simd: str | None = None,
    init: PolicyFile | None = None,
) -> tuple[str | None, Files]:
    if simd:
        os.environ["CDT_FAST_SIMD"] = simd
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _unpack(files, order.out)
        if init is not None:  # the user's path means nothing here
            save_policy_file(Path(INIT), init)
            order = order._replace(config=dataclasses.replace(order.config, init=INIT))
        try:
            return run_job(order, threads, data=data), _pack(order.out)
        except Interrupted:
            shutil.rmtree(scratch)
            os._exit(1)  # a node that is shutting down: Ray retries a death, not an interrupt


def _pack(folder: Path) -> Files:
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and path.suffix != ".partial")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _unpack(files: Files, folder: Path) -> None:
    """In an order that leaves a folder that can be resumed, wherever it is cut short."""
    # A checkpoint needs its lines of metrics. In a new folder, those alone would block a resume.
    target = (
        folder if (folder / CHECKPOINT).exists() else folder.with_name(f".{folder.name}.partial")
    )
    for name in sorted(files, key=lambda name: (name == RESULT, name == CHECKPOINT)):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target / name, files[name])
    if files and target != folder:
        shutil.rmtree(folder, ignore_errors=True)  # with no checkpoint, it holds no work
        target.rename(folder)
