"""Which of a source's rows become steps, in what order, and where their episodes end."""

from typing import NamedTuple

import numpy as np

from cdt_fast.data.termination import Cause


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each `range(start, start + length)` in turn."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


class Arrangement(NamedTuple):
    order: np.ndarray | None  # the rows to keep; None for all, as they came
    ends: np.ndarray  # the step after each episode
    causes: np.ndarray  # of each end
    spans: np.ndarray  # each one's length in the source, before any cut; 0 if another piece follows
    is_finished: bool = True  # whether anything but the log's own end ended the last
    next_rows: np.ndarray | int = -1  # the row with the observation after each episode, or -1
    final_observations: np.ndarray | None = None

    @property
    def starts(self) -> np.ndarray:
        return np.append(0, self.ends)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.ends[-1]) if self.order is None else self.order

    def rows_of(self, steps: np.ndarray) -> np.ndarray:
        return steps if self.order is None else self.order.take(steps, mode="clip")

    def without(self, dropped: np.ndarray) -> "Arrangement":
        """No episode runs across a dropped step, as its neighbours do not follow one another."""
        last = np.setdiff1d(np.append(self.ends - 1, dropped[dropped > 0] - 1), dropped)
        ends = last + 1 - np.searchsorted(dropped, last)
        return self._parted(last)._replace(order=np.delete(self.rows, dropped), ends=ends)

    def in_pieces(self, steps: int) -> "Arrangement":
        pieces = np.diff(self.starts) // steps
        cuts = np.repeat(self.starts[:-1], pieces) + steps * ranges(np.ones_like(pieces), pieces)
        is_finished = self.is_finished or self.ends[-1] in cuts[-1:]
        return self._parted(np.union1d(self.ends, cuts) - 1)._replace(is_finished=is_finished)

    def _parted(self, last: np.ndarray) -> "Arrangement":
        whole = np.searchsorted(self.ends, last, "right")
        is_own, next_rows = self.ends[whole] == last + 1, np.resize(self.next_rows, len(self.ends))
        return self._replace(
            ends=last + 1,
            causes=np.where(is_own, self.causes[whole], Cause.CUT),
            next_rows=np.where(is_own, next_rows[whole], self.rows_of(last + 1)),
            spans=np.where(np.diff(whole, append=-1) != 0, self.spans[whole], 0),
        )
