"""Ctrl-C and SIGTERM wait for a moment at which the run's state is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """Raised for either signal. `status` is what a shell reports for a process that it ended."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


class Interrupts:
    """While entered, a signal raises `Interrupted` only in `check`, or inside `at_once`.

    Other threads may share the main thread's, and hear of a signal in `check`.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._at_once = False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                callers = signal.signal(number, self._receive)
                self._undo.callback(signal.signal, number, callers or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _receive(self, number: int, _: object) -> None:
        self._received = number
        if self._at_once:
            self._at_once = False  # a second signal must not break the clean-up
            self.check()

    def check(self) -> None:
        if self._received is not None:
            raise Interrupted(self._received)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that changes no state."""
        if threading.current_thread() is not threading.main_thread():
            self.check()
            yield
            return
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False
