"""What a trainer tells those who follow its run."""

from collections.abc import Callable
from typing import Any

from cdt_fast.engine.engine import Snapshot


class Report(dict[str, Any]):
    """A line of metrics.jsonl."""

    state: Snapshot | None = None  # at its step, if a listener wanted that
    untaken: Snapshot | None = None  # the sums that its means were taken from


class Listener:
    """Does nothing. `on_step` and `on_log` may return True, to end the run where it is."""

    def on_start(self) -> None:
        """The run's folder is there, and any checkpoint is loaded."""

    def on_step(self, step: int) -> bool | None:
        """After each step. On a GPU it is only queued, and slow work here holds training up."""
        return None

    def wants_state(self, step: int) -> bool:
        """Asks for a line at this step, with a copy of the weights."""
        return False

    def on_log(self, row: Report) -> bool | None:
        """For each line of metrics.jsonl. On a GPU, from another thread while training goes on."""
        return None

    def on_interrupt(self) -> None:
        """A signal is about to stop the run."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """After the last step, with what summary.json holds."""


class OnLog(Listener):
    """What a plain function stands for."""

    def __init__(self, function: Callable[[Report], Any]) -> None:
        self._function = function

    def on_log(self, row: Report) -> bool | None:
        return self._function(row)
