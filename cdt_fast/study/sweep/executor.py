"""What a sweep asks of the machines that do its runs."""

from collections.abc import Generator
from typing import NamedTuple, Protocol

from cdt_fast.data.store import Dataset
from cdt_fast.study.sweep.job import Order
from cdt_fast.training.init import Init


class Job(NamedTuple):
    order: Order
    data: Dataset
    init: Init | None = None  # as read from the order's --init


class Stepped(NamedTuple):
    job: Job
    steps: int


class Ended(NamedTuple):
    job: Job
    error: str | None


class Stalled(NamedTuple):
    cause: str


Event = Stepped | Ended | Stalled


class Executor(Protocol):
    on_gpu: bool
    description: str

    def check(self, job: Job) -> None:
        """Raises the InputError that the job would end with, if that can be known beforehand."""

    def run(self, jobs: list[Job]) -> Generator[Event, None, None]:
        """One `Ended` for each job, once its folder is filled. Closing it stops the jobs."""
