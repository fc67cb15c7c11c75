"""Work that the training loop hands over: evaluations, log lines and checkpoints."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from cdt_fast.engine import graph

MOST_SNAPSHOTS = 4  # copies of a run's state that may wait; then training does


class Backlog:
    """Does its work in order: at once, or with `overlap` in a thread and on a stream of its own.

    Nothing is done after work that failed. Leaving waits for all, and raises that failure.
    """

    def __init__(self, device: torch.device, overlap: bool) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "cdt_fast") if overlap else None
        self._snapshots: collections.deque[Future[None]] = collections.deque()
        self._failure: BaseException | None = None

    def __enter__(self) -> "Backlog":
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread is not None:
            self._thread.shutdown()
        self.check()

    def add(self, work: Callable[[], None], holds_snapshot: bool) -> None:
        if self._thread is None:
            return work()
        graph.wait_for(self._device)  # another stream is about to read what this one wrote
        future = self._thread.submit(self._attempt, work)
        if holds_snapshot:
            self._snapshots.append(future)
        if len(self._snapshots) >= MOST_SNAPSHOTS:
            self._snapshots.popleft().result()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _attempt(self, work: Callable[[], None]) -> None:
        if self._failure is None:
            try:
                with graph.own_stream(self._device):
                    work()
            except BaseException as error:
                self._failure = error
