"""What a source's flags say about how each episode ended."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cdt_fast.data.readers.columns import FLAGS
from cdt_fast.data.readers.names import plain
from cdt_fast.data.readers.row_metadata import RowMetadata
from cdt_fast.data.termination import Cause

TERMINAL = re.compile(r"(?!episode_).*termin.*")  # d3rlpy's episode_terminals marks any end
TIMEOUT = re.compile(r".*(time_?out|truncat).*")


def stated_causes(
    columns: Mapping[Any, np.ndarray],
    meta: RowMetadata,
    last_rows: Sequence[np.ndarray],
    is_open: np.ndarray,
) -> np.ndarray:
    """Each episode's flag is on one of its `last_rows`. At `is_open` ones the log just stops."""
    kinds: dict[str, np.ndarray] = {}
    for (role, name), marks in columns.items():
        if role not in ("end", "outcome") or name == meta.lists_every_end:
            continue
        text, is_up = plain(name), np.any([marks[rows] for rows in last_rows], 0)
        kind = "terminal" if text in FLAGS and TERMINAL.fullmatch(text) else "done"
        kind = "timeout" if TIMEOUT.fullmatch(text) else kind
        kinds[kind] = kinds.get(kind, False) | is_up
    never = np.zeros(len(is_open), bool)
    terminal, timeout, done = (kinds.get(x, never) for x in ("terminal", "timeout", "done"))

    truncated = np.where(is_open & ~timeout & ~done, Cause.CUT, Cause.TIMEOUT)
    if "terminal" in kinds:
        if timeout.sum() > 1 and terminal[timeout].all():  # it is Gym's `done` by another name
            terminal = terminal & ~timeout
        is_alone = len(kinds) == 1 and (terminal | is_open).all()
        return np.where(terminal, Cause.LONE_TERMINAL if is_alone else Cause.TERMINATED, truncated)
    if done.any():
        said = Cause.TERMINATED if "timeout" in kinds else Cause.DONE
        return np.where(done & ~timeout, said, truncated)
    return np.where(timeout | is_open, truncated, Cause.UNTOLD)
