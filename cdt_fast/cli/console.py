"""Lines and progress bars."""

import sys
import threading
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn, TimeRemainingColumn

from cdt_fast.reporter import Reporter

SECONDS_BETWEEN_LOG_LINES = 15


class ConsoleReporter(Reporter):
    """Lines go to standard output; bars to standard error, or as plain lines if that is a file."""

    def __init__(self, stdout_is_json: bool = False) -> None:
        self._lines = sys.stderr if stdout_is_json else sys.stdout
        self._console = Console(stderr=True)
        self._bar: Progress | None = None
        self._turn = threading.Lock()  # an evaluation may report from its own thread
        self._next_update = self._next_log_line = 0.0

    def __enter__(self) -> "ConsoleReporter":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def line(self, text: str) -> None:
        # The bar steps aside, since the two streams usually share a terminal.
        with self._turn:
            bar = self._bar if self._console.is_terminal else None
            if bar is not None:
                bar.stop()
            print(text, file=self._lines, flush=True)
            if bar is not None:
                bar.start()

    def progress(self, phase: str, done: int, total: int, unit: str = "steps") -> None:
        now = time.monotonic()
        if done < total and now < self._next_update:  # this is called on every step
            return
        self._next_update = now + 0.1
        with self._turn:
            self._draw(phase, done, total, unit, now)

    def _draw(self, phase: str, done: int, total: int, unit: str, now: float) -> None:
        if self._bar is None or self._bar.tasks[0].description != phase:
            self._close_bar()
            self._bar = self._open_bar(phase, done, total)
            self._next_log_line = now + SECONDS_BETWEEN_LOG_LINES
        task = self._bar.tasks[0]
        self._bar.update(task.id, completed=done)
        self._bar.update(task.id, rate=_rate(task, unit), refresh=True)
        if done == total or (now >= self._next_log_line and not self._console.is_terminal):
            self._next_log_line = now + SECONDS_BETWEEN_LOG_LINES
            end = f"took {task.elapsed or 0:.0f} s"
            if done < total:
                end = f"{task.time_remaining or 0:.0f} s left"
            else:
                self._close_bar()
            text = f"{phase}: {done:,}/{total:,} {unit}, {_rate(task, unit)}, {end}"
            self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    def _open_bar(self, phase: str, done: int, total: int) -> Progress:
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.completed:,}/{task.total:,}  {task.fields[rate]}"),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            auto_refresh=False,  # a drawing thread would take the GIL from the step
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        bar.add_task(phase, total=total, completed=done, rate="")
        bar.start()
        return bar

    def _close_bar(self) -> None:
        if self._bar is not None and self._console.is_terminal:
            self._bar.stop()
        self._bar = None


def _rate(task: Task, unit: str) -> str:
    speed = task.speed
    return f"{speed:,.{0 if speed >= 100 else 1}f} {unit}/s" if speed else f"– {unit}/s"
