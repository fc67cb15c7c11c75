"""A run's metrics as a TensorBoard event file."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class Board:
    """A new file, which voids the earlier ones: a resumed run must not show a step twice.

    They stay, since an open TensorBoard never leaves a file that has been deleted.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.cdt_fast"

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        # Not SummaryWriter: its thread would meet a full disk with a traceback of its own.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                version = Event(wall_time=time.time(), file_version="brain.Event:2")
                start = Event(wall_time=time.time(), session_log=SessionLog(status="START"))
                for event in (version, start, start):  # a reader skips the first start that it sees
                    writer.write(event.SerializeToString())
            for row in rows:
                event = Event(wall_time=time.time(), step=row["step"])
                for name, value in row.items():
                    if name != "step" and value is not None:
                        event.summary.value.add(tag=name, simple_value=value)
                writer.write(event.SerializeToString())
