"""The process that does a local sweep's runs: each in a thread, on a stream of its own."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdt_fast.data.store import Dataset
from cdt_fast.engine import graph
from cdt_fast.reporter import Reporter
from cdt_fast.study.sweep.job import Order, run_job
from cdt_fast.training.interrupts import Interrupted, Interrupts


def by_name(data: Dataset) -> dict[str, Any]:
    """The dataset's fields, with a path for each map: a store never changes, as its source may."""
    fields = dict(vars(data))
    for name, x in fields.items():
        if isinstance(x, np.memmap):  # a store that is not kept, as a function's, has no files
            fields[name] = path if (path := Path(x.filename or "")).is_file() else np.asarray(x)
    return fields


def _mapped(fields: dict[str, Any]) -> Dataset:
    return Dataset(**{k: np.load(x, "r") if isinstance(x, Path) else x for k, x in fields.items()})


class _Progress(Reporter):
    def __init__(self, send: Callable[[int], None]) -> None:
        self._send, self._next = send, 0.0

    def progress(self, phase: str, done: int, total: int, unit: str = "steps") -> None:
        if phase == "training" and time.monotonic() > self._next:
            self._next = time.monotonic() + 0.5
            self._send(done)


def serve(pipe: Connection, device: str, threads: int, variables: dict[str, str]) -> None:
    """Begins each run that it is sent, until a signal comes or the sweep closes its end.

    It answers with the run's number, and the steps done or what `run_job` returned.
    """
    os.environ.clear()  # the server keeps those of the moment at which it started
    os.environ.update(variables)
    sending, interrupts, runs = threading.Lock(), Interrupts(), []

    def run(number: int, order: Order, data: dict[str, Any]) -> None:
        def send(message: int | str | None) -> None:
            with sending, contextlib.suppress(ConnectionError):
                pipe.send((number, message))

        try:
            with graph.own_stream(torch.device(device)):
                failure = run_job(order, threads, _mapped(data), _Progress(send), interrupts)
        except Interrupted:
            return
        except FileNotFoundError as error:
            failure = f"{error.filename} has left the cache. Repeat the command."
        except Exception as error:  # the GPU's, as the stream opens or closes
            failure = f"{type(error).__name__}: {error}"
        send(failure)

    with interrupts:
        try:
            with interrupts.at_once():
                while True:
                    runs.append(threading.Thread(target=run, args=pipe.recv()))
                    runs[-1].start()
        except (EOFError, ConnectionError, Interrupted):
            signal.raise_signal(signal.SIGTERM)  # runs that are under way save a checkpoint
        for thread in filter(threading.Thread.is_alive, runs):
            thread.join()
    raise SystemExit(130)
