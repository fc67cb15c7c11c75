"""A sweep's runs on this machine: a process for each, so that a crash takes down one run alone."""

import collections
import dataclasses
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Generator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cdt_fast import _C
from cdt_fast.config import TrainConfig
from cdt_fast.data.store import Dataset
from cdt_fast.errors import InputError
from cdt_fast.ops.runtime import choose_runtime
from cdt_fast.reporter import Reporter
from cdt_fast.study.executor import Ended, Event, Job, Stepped
from cdt_fast.study.job import Order, run_job

PRELOADED = ("envpool", "matplotlib.figure", "tensorboard.summary.writer.record_writer")


class _Worker(NamedTuple):
    job: Job
    device: str
    process: BaseProcess


class LocalExecutor:
    def __init__(
        self, shared: TrainConfig, workers: int | None, threads: int, simd: str | None = None
    ) -> None:
        """`simd` is the level of the sweep's earlier runs."""
        runtime = choose_runtime(shared.device, shared.backend, shared.precision, shared.matmul)
        if simd and (
            simd not in _C.SIMD_LEVELS or os.getenv("CDT_FAST_SIMD", "") not in ("", simd)
        ):
            raise InputError(
                f"this sweep's runs use {simd}, not {runtime.simd}. Carry on where the processor "
                "has that and CDT_FAST_SIMD is not set, or choose another --out."
            )
        self._variables = {"CDT_FAST_SIMD": simd} if simd else {}
        self.on_gpu, self._threads = runtime.device.type == "cuda", threads
        if not self.on_gpu:
            devices = ["cpu"] * max(torch.get_num_threads() // threads, 1)
        elif ":" in shared.device:
            devices = [shared.device]
        else:
            devices = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
        self._slots = [devices[i % len(devices)] for i in range(workers or len(devices))]
        self.description = (
            f"{len(self._slots)} at a time on {', '.join(dict.fromkeys(self._slots))}, "
            f"{threads} thread(s) each, backend {runtime.backend}"
        )

    def run(self, jobs: list[Job]) -> Generator[Event, None, None]:
        # The server imports once and forks each worker, which then starts in milliseconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, *PRELOADED])
        waiting, free = collections.deque(jobs), list(self._slots)
        running: dict[Any, _Worker] = {}
        try:
            while waiting or running:
                while waiting and free:
                    job, device = waiting.popleft(), free.pop(0)
                    ours, theirs = context.Pipe()
                    config = dataclasses.replace(job.order.config, device=device)
                    order = job.order._replace(config=config)
                    variables = dict(os.environ) | self._variables
                    arguments = theirs, order, _by_name(job.data), self._threads, variables
                    child = context.Process(target=_work, args=arguments)
                    child.start()
                    theirs.close()
                    running[ours] = _Worker(job, device, child)
                for pipe in wait(list(running)):
                    job, device, process = running[pipe]
                    message = _receive(pipe, process)
                    if isinstance(message, int):
                        yield Stepped(job, message)
                    else:
                        process.join()
                        free.append(running.pop(pipe).device)
                        yield Ended(job, message)
        finally:
            for worker in running.values():
                worker.process.terminate()  # it saves a checkpoint first
            for worker in running.values():
                worker.process.join()


def _by_name(data: Dataset) -> dict[str, Any]:
    """The dataset's fields, with a path for each map: a store never changes, as its source may."""
    return {
        k: Path(x.filename or "") if isinstance(x, np.memmap) else x for k, x in vars(data).items()
    }


def _mapped(fields: dict[str, Any]) -> Dataset:
    return Dataset(**{k: np.load(x, "r") if isinstance(x, Path) else x for k, x in fields.items()})


def _receive(pipe: Any, process: BaseProcess) -> int | str | None:
    """The steps done, or what `run_job` returned."""
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        return f"its process died with status {process.exitcode}."


class _PipeReporter(Reporter):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._next = pipe, 0.0

    def progress(self, phase: str, done: int, total: int, unit: str = "steps") -> None:
        if phase == "training" and time.monotonic() > self._next:
            self._next = time.monotonic() + 0.5
            self._pipe.send(done)


def _work(
    pipe: Connection, order: Order, data: dict[str, Any], threads: int, variables: dict[str, str]
) -> None:
    def stop_with_the_sweep() -> None:
        wait([pipe])  # nothing is ever sent this way, so it returns when the other end closes
        os.kill(os.getpid(), signal.SIGTERM)

    os.environ.clear()  # the server keeps those of the moment at which it started
    os.environ.update(variables)
    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    try:
        pipe.send(run_job(order, threads, _PipeReporter(pipe), _mapped(data)))
    except (KeyboardInterrupt, BrokenPipeError):
        raise SystemExit(130) from None
    except FileNotFoundError as error:
        pipe.send(f"{error.filename} has left the cache. Repeat the command.")
