"""A sweep's runs on this machine.

On CPUs each run has a process, so that a crash takes down one run alone. A GPU's runs share one,
since processes would only take turns on it.
"""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import sys
import types
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from cdt_fast import _C
from cdt_fast.config import CHOICES, PRESETS, TrainConfig, resolve_settings
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Variant
from cdt_fast.reporter import SILENT
from cdt_fast.study.sweep import worker
from cdt_fast.study.sweep.executor import Ended, Event, Job, Stepped
from cdt_fast.study.sweep.job import with_data
from cdt_fast.study.sweep.point import Run
from cdt_fast.training.plan import Plan

# What each run would import on its way.
PRELOADED = (
    *("envpool", "matplotlib.figure", "matplotlib.backends.backend_agg"),
    *("tensorboard.summary.writer.record_writer", "tensorboard.compat.proto.event_pb2"),
)
RUNS_ON_A_GPU = 4  # most launches of a paper-size step have programs for half of a large one
MOST_IN_A_PROCESS = 12  # each takes two of a GPU's 32 streams


@contextlib.contextmanager
def _script_hidden() -> Iterator[None]:
    """A new process would run the caller's script again, and so begin the sweep again."""
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _pickled(message: Any, config: TrainConfig) -> bytes:
    """A script's own functions and variants go as their code, since the worker lacks the script."""
    if not any(callable(x) or isinstance(x, Variant) for x in vars(config).values()):
        return pickle.dumps(message)
    import cloudpickle  # one of Gymnasium's requirements, which a bare GPU server lacks

    return cloudpickle.dumps(message)


class _Worker:
    def __init__(self, context: Any, device: str, *arguments: Any) -> None:
        self.device = device
        self.jobs: dict[int, Job] = {}
        self.takes_more = True
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(theirs, device, *arguments))
        with _script_hidden():
            self.process.start()
        theirs.close()

    def begin(self, number: int, job: Job) -> None:
        self.jobs[number] = job
        config = dataclasses.replace(job.order.config, device=self.device)
        message = number, job.order._replace(config=config), worker.by_name(job.data)
        with contextlib.suppress(ConnectionError):  # `news` will say that it died
            self.pipe.send_bytes(_pickled(message, config))

    def news(self) -> list[Stepped | Ended]:
        try:
            number, message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            cause = f"its process died with status {self.process.exitcode}."
            lost, self.jobs, self.takes_more = self.jobs, {}, False
            return [Ended(job, cause) for job in lost.values()]
        if isinstance(message, int):
            return [Stepped(self.jobs[number], message)]
        # After some errors, nothing in the process can use the GPU again.
        self.takes_more &= message is None
        return [Ended(self.jobs.pop(number), message)]


class LocalExecutor:
    def __init__(
        self,
        shared: TrainConfig,
        workers: int | None,
        threads: int | None,
        simd: str | None = None,
        runs: Sequence[Run] = (),
    ) -> None:
        """`simd` is the level of the sweep's earlier runs. The largest of `runs` must fit."""
        runtime = choose_runtime(*(getattr(shared, name) for name in CHOICES))
        if simd and (
            simd not in _C.SIMD_LEVELS or os.getenv("CDT_FAST_SIMD", "") not in ("", simd)
        ):
            raise InputError(
                f"this sweep's runs use {simd}, not {runtime.simd}. Carry on where the processor "
                "has that and CDT_FAST_SIMD is not set, or choose another --out."
            )
        self._variables = {"CDT_FAST_SIMD": simd} if simd else {}
        self.on_gpu, cores = runtime.device.type == "cuda", torch.get_num_threads()
        if not self.on_gpu:
            devices = ["cpu"] * max(cores // (threads or 1), 1)
        elif ":" in shared.device:
            devices = [shared.device]
        else:
            devices = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
        self.in_a_process = MOST_IN_A_PROCESS if runtime.graphed else 1
        configs = (run.config(shared) for run in runs) if runs else [shared]
        each = RUNS_ON_A_GPU if runtime.graphed and all(map(_leaves_room, configs)) else 1
        self._slots = [devices[i % len(devices)] for i in range(workers or each * len(devices))]
        # On a GPU they step the simulators, and decide no weight.
        self._threads = threads or (max(cores // len(self._slots), 1) if self.on_gpu else 1)
        self.description = (
            f"{len(self._slots)} at a time on {', '.join(dict.fromkeys(self._slots))}, "
            f"{self._threads} thread(s) each, backend {runtime.backend}"
        )

    def check(self, job: Job) -> None:
        config = with_data(job.order.config, job.data)
        Plan(dataclasses.replace(config, device=self._slots[0]), SILENT, {})

    def run(self, jobs: list[Job]) -> Generator[Event, None, None]:
        # The server imports once and forks each worker, which then starts in milliseconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([worker.__name__, *PRELOADED])
        waiting, free = collections.deque(enumerate(jobs)), list(self._slots)
        workers: list[_Worker] = []
        try:
            while waiting or workers:
                while waiting and free:
                    self._with_room(workers, free.pop(0), context).begin(*waiting.popleft())
                for idle in [one for one in workers if not one.jobs]:
                    workers.remove(idle)
                    _dismiss([idle])
                ready = wait([one.pipe for one in workers]) if workers else []
                for one in [one for one in workers if one.pipe in ready]:
                    for event in one.news():
                        free += [one.device] if isinstance(event, Ended) else []
                        yield event
        finally:
            _dismiss(workers)

    def _with_room(self, workers: list[_Worker], device: str, context: Any) -> _Worker:
        for one in workers:
            if one.device == device and one.takes_more and len(one.jobs) < self.in_a_process:
                return one
        workers.append(_Worker(context, device, self._threads, dict(os.environ) | self._variables))
        workers[-1].takes_more = self.in_a_process > 1
        return workers[-1]


def _dismiss(workers: list[_Worker]) -> None:
    """Each saves a checkpoint of its runs first."""
    for one in workers:
        one.pipe.close()
    for one in workers:
        one.process.join()


def _leaves_room(shared: TrainConfig) -> bool:
    """A run that is several times the paper's fills a GPU by itself, and perhaps its memory."""
    own = resolve_settings(shared, shared.preset_on(gpu=True))
    work = [x.batch_size * x.context * x.width * x.layers for x in (own, PRESETS["paper"])]
    return work[0] < RUNS_ON_A_GPU * work[1]
