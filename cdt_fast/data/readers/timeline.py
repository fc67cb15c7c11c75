"""The episodes of a log that has a time column: its rows in order of time, parted at gaps.

An array over `pairs` has an entry for each row but the last, about it and the row after it.
"""

from collections.abc import Sequence

import numpy as np

from cdt_fast.data.arrangement import Arrangement, ranges
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.end_flags import stated_causes
from cdt_fast.data.readers.episodes import ONE_STEP
from cdt_fast.data.readers.order import changes, flags_of
from cdt_fast.data.termination import Cause

GAP = 1.5  # periods: nearer to two than to one
HOUR, DAY = 3_600, 86_400
EXCEL_EPOCH, EXCEL_DAYS = 25_569, (30_000, 70_000)  # 1970; from 1982 to 2091
PARALLEL = "If rows of several units alternate, name their column with --worker-column."


class Timeline:
    def __init__(self, reading: Reading, values: Sequence[np.ndarray]) -> None:
        """`values` have all the numbers of each row, in the source's order."""
        self.meta, self.layout, self.facts = reading.meta, reading.layout, reading.facts
        self.columns, self.name = self.meta.columns(), self.meta.names["instant"]
        self.kind, self.group = self.facts.get("times"), self._groups()
        self.time = self._chosen_reading()
        self.rows = self._sorted(self.time)
        self._leave_out("untimed_rows", np.zeros(0, int), self.meta.rows - len(self.rows))
        self._drop_copies(values)
        self._undo_clock_changes()
        self._settle_ties()
        if not len(self.rows):
            raise self.meta.fault(0, self.name, "no row has a time of its own, so none is left.")

    def arrangement(self) -> Arrangement:
        rows, (gaps, period) = self.rows, self._gaps(self.rows, self.time)
        marks = {name: x[:-1] for name, x in flags_of(self.columns, rows).items()}
        apart = changes(self.group[rows])
        flagged = np.any([np.zeros(len(gaps), bool), *marks.values()], 0)
        self._check_gaps(gaps := gaps & ~flagged, period)
        self._check_flags(marks)
        ends = np.flatnonzero(np.append(gaps | apart | flagged, True)) + 1
        starts, last = np.append(0, ends[:-1]), rows[ends - 1]
        lengths, at_gap = ends - starts, np.append(gaps, False)[ends - 1]

        is_open = at_gap.copy()
        is_open[self.time[last].argmax()] |= self.meta.parts_are != "episodes"
        is_open |= ("episode", "") not in self.columns and self.meta.parts_are != "episodes"
        causes = stated_causes(self.columns, self.meta, [last], is_open)
        # What follows a gap is short for that reason, and shows no fall.
        causes[np.roll(at_gap, 1) & (causes <= Cause.DONE)] = Cause.CUT

        turn = np.lexsort((rows[starts], self.time[rows[starts]]))
        order = rows[ranges(starts[turn], lengths[turn])]
        is_moved = (np.diff(order) < 0).any()
        labels = [
            self.meta.names[role]
            for role in ("episode", "worker")
            if (role, "") in self.columns and changes(self.columns[role, ""]).any()
        ]
        self.facts["ordered_by"] = [self.name] if is_moved else []
        self.facts["ends_from"] = [name for name, x in marks.items() if x.any()] + labels
        self.facts["time_step"], self.facts["time_gaps"] = period, int(gaps.sum())
        return Arrangement(
            order if is_moved or len(order) < self.meta.rows else None,
            np.cumsum(lengths[turn]),
            causes[turn],
            lengths[turn],
        )

    def _groups(self) -> np.ndarray:
        """A number for each run that has a clock of its own."""
        meta = self.meta
        keys = [x for (role, _), x in self.columns.items() if role in ("worker", "episode")]
        if meta.parts_are == "episodes":
            keys.append(np.searchsorted(meta.part_starts, np.arange(meta.rows), "right"))
        group = np.zeros(meta.rows, np.int64)
        for key in keys:
            labels, numbers = np.unique(key, return_inverse=True)
            group = group * len(labels) + numbers
        return group

    def _sorted(self, time: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        rows = np.flatnonzero(np.isfinite(time)) if rows is None else rows
        return rows[np.lexsort((time[rows], self.group[rows]))]

    def _steps(self, rows: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Over pairs: the time between them, or NaN if they are of different runs."""
        return np.where(changes(self.group[rows]), np.nan, np.diff(time[rows]))

    def _gaps(self, rows: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, float]:
        """Over pairs; and the usual time between rows."""
        steps = self._steps(rows, time)
        if not (steps > 0).any():
            return steps > 0, 0.0
        short, period = np.quantile(steps[steps > 0], [0.05, 0.5], method="lower")
        # Jitter shortens as many steps as it lengthens, and a gap shortens none.
        longest = self.layout.max_gap or max(GAP * period, period + 2 * (period - short))
        return steps > longest, float(period)

    def _chosen_reading(self) -> np.ndarray:
        """The times under the order of day, month and year that the whole log bears out."""
        found = {name: x for (role, name), x in self.columns.items() if role == "instant"}
        if self.layout.date_order:
            found = {self.layout.date_order: found[self.layout.date_order]}
        known = {name: np.isfinite(x) for name, x in found.items()}
        # Nearly any date with a short year could have it first, so that proves nothing.
        most = max(x.sum() for name, x in known.items() if name != "ymd" or len(known) == 1)
        most = most or known.get("ymd", np.zeros(0)).sum()
        if not most:
            raise self.meta.fault(0, self.name, "no row of this column has a time.")
        options: dict[str, np.ndarray] = {}
        for name, time in found.items():
            is_new = not any(np.array_equal(time, x, equal_nan=True) for x in options.values())
            if is_new and known[name].sum() >= most:
                options[name] = time
        name = next(iter(options)) if len(options) == 1 else self._smoothest(options)
        if (others := np.any(list(known.values()), 0) & ~known[name]).any():
            raise self.meta.fault(
                int(others.argmax()),
                self.name,
                f"other dates are in the order {name}, and this one cannot be. A spreadsheet may "
                "have swapped days and months; export the log again.",
            )
        if self.kind == "dates" and not all(
            np.array_equal(found[name], x, equal_nan=True) for x in found.values()
        ):
            self.facts["date_order"] = name
        time = np.array(found[name])
        return self._with_days(time) if self.kind == "times of day" else time

    def _with_days(self, time: np.ndarray) -> np.ndarray:
        """Only the order of the rows tells the day."""
        rows = self._sorted(0 * time)
        time[rows] = np.unwrap(time[rows], period=DAY)
        steps = self._steps(rows, time)
        if (against := min(steps < 0, steps > 0, key=np.sum)).any():
            raise self.meta.fault(
                rows[against.argmax() + 1],
                self.name,
                "this time of day is out of order, and nothing tells its date. Name the date's "
                "column too, as in --time-column Date,Time.",
            )
        return time

    def _smoothest(self, options: dict[str, np.ndarray]) -> str:
        """Read the wrong way round, a log leaps a month at each midnight."""
        orders = {name: self._sorted(time) for name, time in options.items()}
        gaps = {name: self._gaps(orders[name], time)[0] for name, time in options.items()}
        best, *others = sorted(options, key=lambda name: gaps[name].sum())
        for name in others:
            is_alike = all(np.array_equal(x[name], x[best]) for x in (orders, gaps))
            if gaps[name].sum() == gaps[best].sum() and not is_alike and name != "ymd":
                raise self.meta.fault(
                    int(np.argmax(np.abs(options[name] - options[best]) > 0)),
                    self.name,
                    "this date, like all the others, may have its day or its month first. Add "
                    "--date-order dmy or --date-order mdy.",
                )
        return best

    def _leave_out(self, fact: str, places: np.ndarray, more: int = 0) -> None:
        self.rows = np.delete(self.rows, places)
        self.facts[fact] = self.facts.get(fact, 0) + len(places) + more

    def _ties(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of rows whose time another has, and which of them are not its first."""
        same = self._steps(self.rows, self.time) == 0
        places = np.flatnonzero(np.append(same, False) | np.append(False, same))
        return places, np.append(False, same)[places]

    def _drop_copies(self, values: Sequence[np.ndarray]) -> None:
        """Exports that overlap have some rows twice."""
        places, is_later = self._ties()
        if len(places):
            rows = self.rows[places]
            table = np.column_stack([np.cumsum(~is_later), *(x[rows] for x in values)])
            table = np.ascontiguousarray(np.nan_to_num(table + 0.0, nan=np.inf))
            firsts = np.unique(table.view(f"V{table[0].nbytes}"), return_index=True)[1]
            self._leave_out("repeated_rows", np.delete(places, firsts))

    def _undo_clock_changes(self) -> None:
        """When summer time ends, local time has one hour twice. The rows' order tells which."""
        is_excel = EXCEL_DAYS[0] < np.nanmin(self.time) <= np.nanmax(self.time) < EXCEL_DAYS[1]
        if self.kind != "dates" and not (self.kind == "numbers" and is_excel):
            return
        unit, zero = (1, 0) if self.kind == "dates" else (DAY, EXCEL_EPOCH)
        rows, period = self.rows, self._gaps(self.rows, self.time)[1] * unit
        if not 0 < period < 1.1 * HOUR:
            return
        clock, group = np.round((self.time[rows] - zero) * unit, 3), self.group[rows]
        in_file = np.diff(self.time[np.sort(rows)])
        direction = 1 if np.sum(in_file > 0) >= np.sum(in_file < 0) else -1
        unsorted = []
        for place in _doubled_hours(clock, group, period):
            hour, is_own = clock[place] // HOUR * HOUR, group == group[place]
            near = np.flatnonzero(is_own & (abs(clock - hour - HOUR / 2) < (HOUR + period) / 2))
            near = near[np.argsort(direction * rows[near])]
            back = np.flatnonzero(np.diff(clock[near]) <= 0)
            if len(back) == 1:
                later = is_own & (clock > hour)
                later[near] = np.arange(len(near)) > back[0]
                self.time[rows[later]] += HOUR / unit
                self.facts["clock_changes"] = self.facts.get("clock_changes", 0) + 1
            else:
                unsorted.append(near[clock[near] < hour + HOUR])
        if unsorted:
            self._leave_out("rows_of_doubled_hours", np.concatenate(unsorted))
        if "clock_changes" in self.facts:
            self.rows = self._sorted(self.time, self.rows)

    def _settle_ties(self) -> None:
        places, is_later = self._ties()
        if not len(places):
            return
        first, second = self.rows[places[:2]]
        cause = f"{self.meta.place(first)} has the same time, and other values."
        if is_later.sum() > max(len(self.rows) / 20, 2):
            raise self.meta.fault(
                second,
                self.name,
                f"{cause} {is_later.sum():,} rows repeat a time. {PARALLEL} If the times lack "
                "their seconds, or begin again in each episode, use --step-column or "
                "--episode-column. A date and a time of day go together as --time-column A,B.",
            )
        if self.layout.missing == "refuse":
            advice = "Remove one; or --missing hold keeps the first, and --missing drop neither."
            raise self.meta.fault(second, self.name, f"{cause} {advice}")
        is_held = self.layout.missing == "hold"
        self._leave_out("clashing_rows", places[is_later] if is_held else places)

    def _check_gaps(self, gaps: np.ndarray, period: float) -> None:
        if self.layout.max_gap is None and gaps.sum() > max(len(gaps) / 10, 5):
            unit = "" if self.kind == "numbers" else " s"
            raise self.meta.fault(
                self.rows[gaps.argmax() + 1],
                self.name,
                f"rows are mostly {period:.4g}{unit} apart, but this and {gaps.sum() - 1:,} others "
                "come much later. Export the log at an even rate, or give the longest time that "
                f"is no gap with --max-gap. {PARALLEL}",
            )

    def _check_flags(self, marks: dict[str, np.ndarray]) -> None:
        for name, is_up in marks.items():
            stays = is_up[1:] & is_up[:-1]
            if stays.sum() > max(is_up.sum() / 2, 2) and not self.layout.one_step_episodes:
                cause = (
                    f"this flag stays up. If it ends no episode, add --end-flags none. {ONE_STEP}"
                )
                raise self.meta.fault(self.rows[stays.argmax() + 1], name, cause)


def _doubled_hours(clock: np.ndarray, group: np.ndarray, period: float) -> np.ndarray:
    """The first row of each lone hour that has too many, on a night when clocks may go back."""
    hours = clock // HOUR
    firsts = np.flatnonzero(np.append(True, changes(hours) | changes(group)))
    lasts = np.append(firsts[1:], len(clock)) - 1
    is_doubled = lasts - firsts >= 1.25 * (clock[lasts] - clock[firsts]) / period + 0.6
    around = np.pad(is_doubled, 2)
    is_doubled &= ~(around[:-4] | around[4:])
    month = hours[firsts].astype(int).astype("M8[h]").astype("M8[M]").astype(int) % 12 + 1
    since_saturday_night = (hours[firsts] - 71) % 168  # hour 0 was on a Thursday
    return firsts[is_doubled & (since_saturday_night < 5) & np.isin(month, (3, 4, 9, 10, 11))]
