"""Brings each worker's and each episode's rows together, and puts them in time order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cdt_fast.config import Layout
from cdt_fast.data.readers.row_metadata import RowMetadata
from cdt_fast.errors import InputError


def changes(values: np.ndarray) -> np.ndarray:
    """Over pairs of a row and the next."""
    if values.strides == (0,):  # a column that the source lacks takes no memory
        return np.broadcast_to(False, len(values) - 1)
    return values[1:] != values[:-1]


def flags_of(columns: Mapping[Any, np.ndarray], rows: Any = slice(None)) -> dict[str, np.ndarray]:
    """On which of these rows of the row metadata's columns each flag ends an episode."""
    return {
        name: marks[rows] if role == "end" else np.roll(marks[rows], -1)
        for (role, name), marks in columns.items()
        if role in ("end", "start")
    }


class Rows:
    """The row metadata's columns in that order. Rows that are in order already are not copied."""

    def __init__(self, meta: RowMetadata, layout: Layout) -> None:
        self.meta, self.count = meta, meta.rows
        self.columns: dict[tuple[str, str], np.ndarray] = dict(meta.columns().items())
        self.nowhere = np.zeros(self.count - 1, bool)
        self.source: np.ndarray | None = None  # each row's place in the source, once any moved
        self.ordered_by: list[str] = []
        self.is_woven = self._is_reversed = False
        self._is_named = layout.step_column is not None

        lengths = np.diff(meta.part_starts, append=self.count)
        if len(lengths) > 1:
            numbers = np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths)))
            self.columns["part", ""] = np.repeat(numbers, lengths)
        self.first_labels = self.episode[np.array(meta.part_starts)[lengths > 0]]
        if layout.worker_column is None:
            self._doubt_workers()
        self._gather("worker")
        self._gather("episode")
        self._doubt_counter()
        self.rises = self.continues = self.restarts = self.nowhere
        self.stride = 1.0
        if self.has_counter:
            self._sort_by_counter()
            self._read_counter()
        # Over pairs: other rows of the source came between two of one episode.
        self.resumes = self._column("resumed", bool)[1:] & self.together

    def _column(self, role: str, dtype: type = np.int8) -> np.ndarray:
        return self.columns.get((role, ""), np.broadcast_to(dtype(0), self.count))

    part = property(lambda self: self._column("part"))
    worker = property(lambda self: self._column("worker"))
    episode = property(lambda self: self._column("episode"))
    closing = property(lambda self: self._column("closing", bool))
    adjacent = property(lambda self: ~self.resumes & ~changes(self.part))
    has_counter = property(lambda self: "step" in self.clocks)

    @property
    def clocks(self) -> dict[str, np.ndarray]:
        return {role: x for (role, _), x in self.columns.items() if role in ("step", "time")}

    @property
    def together(self) -> np.ndarray:
        """Over pairs: nothing but flags, counts and files could part them."""
        apart = changes(self.worker) | changes(self.episode)
        return ~(apart | changes(self.part) if self.meta.parts_are == "episodes" else apart)

    def turn(self, starts: np.ndarray) -> np.ndarray:
        """The order of the episodes that begin there: as in the source, or else by number."""
        if self.source is None:
            return np.arange(len(starts))
        first, labels = self.source[starts], self.episode[starts]
        are_numbers = 0 <= labels.min() <= labels.max() < 2**31
        if self.ordered_by and are_numbers and len(np.unique(labels)) == len(labels):
            return np.argsort(labels)
        return np.argsort(-first if self._is_reversed else first)

    def fault_at(self, row: int, column: str | None, cause: str) -> InputError:
        return self.meta.fault(row if self.source is None else self.source[row], column, cause)

    def fault(self, pairs: np.ndarray, column: str | None, cause: str) -> InputError:
        """At the second row of the first pair."""
        return self.fault_at(int(pairs.argmax()) + 1, column, cause)

    def _permute(self, order: np.ndarray, by: str | None) -> None:
        self.columns = {key: values[order] for key, values in self.columns.items()}
        self.source = order if self.source is None else self.source[order]
        if by is not None and by not in self.ordered_by:
            self.ordered_by.append(by)

    def _doubt_workers(self) -> None:
        """A worker who takes over in mid-episode is a person, not a parallel run."""
        turns, step = changes(self.worker), self.clocks.get("step")
        if not 0 < turns.sum() < self.count / 4:
            return
        if step is not None:
            if (step[1:][turns] == step[:-1][turns] + 1).all():
                del self.columns["worker", ""]
        elif changes(self.episode).any():
            ended = [changes(self.episode), changes(self.part), self.closing[:-1]]
            inside = turns & ~np.any(ended + [x[:-1] for x in flags_of(self.columns).values()], 0)
            if inside.any():
                name = self.meta.names["worker"]
                raise self.fault(
                    inside,
                    name,
                    f"it changes within an episode. If it tells parallel runs apart, add "
                    f"--worker-column {name}; if not, --worker-column none.",
                )

    def _gather(self, role: str) -> None:
        """Sorts by worker, or by episode within that, if one comes back after another."""
        if (role, "") not in self.columns:
            return
        keys = [self._column(role), self.worker]
        keys += [self.part] if self.meta.parts_are == "episodes" else []
        is_head = np.append(True, np.any([changes(key) for key in keys], 0))
        heads = [key[is_head] for key in keys]
        by_key = np.lexsort(heads)
        returns = np.sum(~np.any([changes(head[by_key]) for head in heads], 0))
        if not returns:
            return
        is_woven = returns > self.count / 4
        self.is_woven = is_woven and (role == "episode" or ("episode", "") not in self.columns)
        if role == "episode" or not is_woven:
            self.columns["resumed", ""] = is_head
        name = self.meta.names["worker" if role == "worker" else "episode"]
        self._permute(np.lexsort(keys), name if is_woven else None)

    def _doubt_counter(self) -> None:
        """A column called `step` may be a time, a size, or the phase of a recipe."""
        if not self.has_counter or self._is_named:
            return
        step = self.clocks["step"]
        stays = np.diff(np.flatnonzero(np.concatenate([[True], changes(step), [True]])))
        is_phase = stays.mean() > max(np.ptp(step), 2) and np.mean(stays == np.median(stays)) < 0.8
        if is_phase or len(stays) == 1:
            del self.columns["step", ""]
        elif (step % 1 != 0).any():  # or it has gaps; it can still show that the order is wrong
            self.columns["time", ""] = self.columns.pop(("step", ""))

    def _sort_by_counter(self) -> None:
        """If no count comes twice in an episode. Otherwise, rows are at most turned round."""
        name, step, together = self.meta.names["step"], self.clocks["step"], self.together
        # With no episode column, files may be episodes, whatever their counts.
        inside = together if ("episode", "") in self.columns else together & ~changes(self.part)
        falls = inside & (step[1:] < step[:-1])
        is_falling = falls.sum() > np.sum(inside & (step[1:] > step[:-1]))
        counts_several = np.sum(step == step.min()) > self.count - together.sum()
        if not falls.any() or (counts_several and not is_falling):
            return
        group = np.append(0, np.cumsum(~together))
        order = np.lexsort((step, group))
        if (together & ~changes(step[order])).any():
            drops = (step[:-1] - step[1:])[falls]
            if not (is_falling and (self._is_named or np.mean(drops == np.median(drops)) > 0.5)):
                return
            order = np.lexsort((-np.arange(self.count), group))
        self._is_reversed = bool(is_falling)
        self._permute(order, name)

    def _read_counter(self) -> None:
        """Over pairs: where it goes up, goes up by its usual amount, and begins again."""
        step = self.clocks["step"]
        self.rises = step[1:] > step[:-1]
        self.restarts = ~self.rises & (step[1:] == step.min())
        if self._is_named:  # it may be a time, which has ties and may begin anywhere
            falls = step[1:] < step[:-1]
            self.restarts = falls if falls.sum() < self.count / 10 else self.restarts
        if self.rises.any():
            gains = np.diff(step)
            some = gains[self.rises.argmax() :][:9_999]
            self.stride = float(np.quantile(some[some > 0], 0.5, method="lower"))
            self.continues = gains == self.stride
