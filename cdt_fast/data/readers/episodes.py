"""Weighs all the evidence about a source's episodes: which rows each has, and in what order.

An array over `pairs` has an entry for each row but the last, about it and the row after it.
"""

from collections.abc import Sequence

import numpy as np

from cdt_fast.config import NONE, Layout
from cdt_fast.data.arrangement import Arrangement, ranges
from cdt_fast.data.readers.end_flags import stated_causes
from cdt_fast.data.readers.order import Rows, changes, flags_of
from cdt_fast.data.readers.row_metadata import Role, RowMetadata
from cdt_fast.data.readers.text_values import IMPUTE
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError

ONE_STEP = "If these really are episodes of one step, add --one-step-episodes."
NEWEST_FIRST = "If the newest row comes first, turn the rows round."


def no_ends(where: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"{where}: there is no column and no array named terminals or timeouts, done or episode, "
        f"so nothing says where episodes end. The file has: {listing(names)}. "
        "Use --end-flags, --episode-column or --episode-steps; or, for one long log, --time-column."
    )


class Episodes:
    """Each kind of evidence ends episodes. Where one kind contradicts another, the user decides."""

    def __init__(self, meta: RowMetadata, layout: Layout) -> None:
        self.meta, self.layout = meta, layout
        self.rows = rows = Rows(meta, layout)
        flags_named = {*layout.end_flags, *layout.start_flags} - {NONE}
        ids_named = layout.episode_column not in (None, NONE)
        self.is_settled = bool(flags_named or ids_named)
        ids_count = ids_named or not flags_named or rows.resumes.any()

        # Over pairs: the ends by each kind of evidence.
        self.flags = {name: self._on_closing_rows(x) for name, x in flags_of(rows.columns).items()}
        self.flagged = rows.nowhere.copy()
        for marks in self.flags.values():
            self.flagged |= marks[:-1]
        self.by_id = changes(rows.episode) if ids_count else rows.nowhere
        self.by_part = changes(rows.part) if meta.parts_are == "episodes" else rows.nowhere
        self.by_count = rows.restarts & (rows.resumes.any() or not self.is_settled)
        self.by_worker = changes(rows.worker)
        self.has_ids = ids_count and "episode" in meta.names

        self._merge_held_flags()
        self.ends = self.flagged | self.by_id | self.by_part | self.by_count | self.by_worker
        self._settle_seams()
        self._check_order()
        if not self.is_settled:
            self._check_agreement()
        if not layout.one_step_episodes and layout.episode_steps != 1:
            self._check_one_step_episodes()

    def evidence(self) -> list[str]:
        """The names of what ended any episode."""
        names = self.meta.names
        found = [name for name, marks in self.flags.items() if marks.any()]
        kinds = ("episode", self.by_id), ("step", self.by_count), ("worker", self.by_worker)
        found += [name for role, name in names.items() if dict(kinds).get(role, np.False_).any()]
        if self.meta.parts_are == "files" and (self.ends & changes(self.rows.part)).any():
            found.append("the files")
        return found

    def arrangement(self) -> Arrangement:
        rows = self.rows
        is_finished = self.has_ids or self.meta.parts_are != "one file"
        is_finished = is_finished or any(marks[-1] for marks in self.flags.values())
        bounds = np.flatnonzero(np.concatenate([[True], self.ends, [True]]))
        starts, stops = bounds[:-1], bounds[1:] - rows.closing[bounds[1:] - 1]
        if self.layout.missing == "refuse":
            self._check_closing_rows(starts, stops)
        stops = np.maximum(stops, starts + 1)  # any other row with no action is a bad one
        last = bounds[1:] - 1
        causes = stated_causes(rows.columns, self.meta, [last, stops - 1], self._log_stops(last))

        order, lengths, closing = None, stops - starts, np.where(stops == last, last, -1)
        if rows.source is not None or rows.closing.any():
            turn = rows.turn(starts)
            is_finished = is_finished or turn[-1] != len(turn) - 1
            starts, lengths, causes, closing = (x[turn] for x in (starts, lengths, causes, closing))
            order = ranges(starts, lengths)
            if rows.source is not None:
                order, closing = rows.source[order], np.where(closing < 0, -1, rows.source[closing])
            order = None if len(order) == rows.count and (np.diff(order) == 1).all() else order
        return Arrangement(order, np.cumsum(lengths), causes, lengths, bool(is_finished), closing)

    def _log_stops(self, last: np.ndarray) -> np.ndarray:
        """Which of these rows are a worker's or a file's last, unless episodes come as a list."""
        meta = self.meta
        is_listed = meta.parts_are == "episodes" or meta.lists_every_end is not None
        if is_listed or len(meta.part_starts) == len(last) > 1:
            return np.zeros(len(last), bool)
        return np.append(self.by_worker | changes(self.rows.part), True)[last]

    def _on_closing_rows(self, marks: np.ndarray) -> np.ndarray:
        """The flag of an episode's last step moves to the closing observation that follows it."""
        if not self.rows.closing.any():
            return marks
        moves = np.append(marks[:-1] & self.rows.closing[1:] & self.rows.together, False)
        return marks & ~moves | np.roll(moves, 1)

    def _merge_held_flags(self) -> None:
        """A flag that stays up to the end of each episode, as LeRobot's can, marks one end."""
        firm = self.by_id | self.by_part | self.by_count
        inside = np.flatnonzero(self.flagged & ~firm)
        is_own = firm.any() or self.meta.parts_are == "episodes"
        if len(inside) and is_own and not self.is_settled:
            is_last_up = any(marks[-1] for marks in self.flags.values())
            if np.append(self.flagged, is_last_up)[inside + 1].all():
                self.flagged &= firm

    def _settle_seams(self) -> None:
        """Whether an episode goes on after other rows came between, and in the next file."""
        rows, layout = self.rows, self.layout
        crossings = changes(rows.part) & ~self.by_worker
        if layout.between_files == "end":
            self.ends |= crossings
        elif layout.between_files is None:
            self._settle_files(crossings)
            self._check_order_of_files()

        unproven = rows.resumes & ~self.ends & ~rows.continues
        if "episode" in self.meta.names and not rows.has_counter:
            # Rows may be in turn or in no order at all. Times, or a flag on each last row, tell.
            is_flagged = self.flagged.any() and not (self.flagged & rows.resumes).any()
            time = rows.clocks.get("time")
            is_timed = time is not None and 2 * np.sum(unproven & changes(time)) > unproven.sum()
            is_proven = rows.is_woven and (is_flagged or is_timed)
        else:
            is_proven = rows.is_woven
        if unproven.any() and not is_proven:
            role: Role = "episode" if "episode" in self.meta.names else "worker"
            raise rows.fault(
                unproven,
                self.meta.names[role],
                f"this {role} began earlier, and others came between. If its rows belong "
                "together, give a column that counts them with --step-column; if a number is used "
                "again, give each episode its own. Parallel runs are told apart by "
                f"--worker-column, and --{role}-column none ignores this column.",
            )

    def _settle_files(self, crossings: np.ndarray) -> None:
        rows = self.rows
        counts_episodes = rows.restarts.any()
        is_divided = counts_episodes or (self.flagged & ~crossings & ~self.by_worker).any()
        self.ends |= crossings & changes(rows.episode)
        undecided = crossings & ~self.ends & ~(rows.continues & is_divided)
        if not undecided.any():
            return
        if "episode" in self.meta.names and changes(rows.episode).any():
            firsts = rows.first_labels
            begin_alike, jumps = (firsts == firsts[0]).all(), np.sum(crossings & rows.resumes)
            if jumps and not rows.is_woven and (begin_alike or jumps >= len(firsts)):
                self.ends |= undecided  # each file numbers its own episodes
                return
            if rows.is_woven or not begin_alike or rows.continues[undecided].all():
                return
        elif not is_divided or (rows.rises[undecided].all() and not counts_episodes):
            self.ends |= undecided  # a file an episode, or steps are missing between files
            return
        raise rows.fault(
            undecided,
            None,
            "the file before this one stops in the middle of an episode. If the episode goes on "
            "here, add --between-files join; if it was cut short, --between-files end.",
        )

    def _check_order_of_files(self) -> None:
        """A file must not take up the count where another, which is not before it, left off."""
        rows = self.rows
        if self.meta.parts_are != "files" or not rows.restarts.any() or self.by_id.any():
            return
        step = rows.clocks["step"]
        edges = np.flatnonzero(np.append(self.ends & changes(rows.part) | self.by_worker, True))
        firsts = np.append(0, edges[:-1] + 1)
        is_flagged = np.any([np.zeros(len(edges)), *(x[edges] for x in self.flags.values())], 0)
        awaited = {(rows.worker[i], step[i] + rows.stride) for i in edges[~is_flagged]}
        strays = [i for i in firsts if (rows.worker[i], step[i]) in awaited]
        if len(self.meta.part_starts) > 1 and strays:
            raise rows.fault_at(
                strays[0],
                self.meta.names["step"],
                "it takes up the count of an episode that stops in another file, so the files may "
                "be out of order. Name them so that they sort in order, or give each episode a "
                "number in a column. If their order is right, add --between-files join or end.",
            )

    def _check_order(self) -> None:
        rows, inside = self.rows, ~self.ends
        advice = (
            "If rows of parallel runs alternate, name the column that tells them apart with "
            "--worker-column. If this column does not tell the order, add --step-column none."
        )
        if rows.has_counter and (back := inside & ~rows.rises & ~rows.restarts).any():
            is_tie = rows.clocks["step"][1:] == rows.clocks["step"][:-1]
            if (back := back & ~is_tie if self.layout.step_column else back).any():
                cause = "the count repeats or falls within an episode. Remove repeated rows."
                raise rows.fault(back, self.meta.names["step"], f"{cause} {advice}")
        if (time := rows.clocks.get("time")) is not None:
            # A clock may be put back now and then, but not between files or on many rows.
            back = inside & (time[1:] < time[:-1])
            if back.sum() > max(inside.sum() / 10, 1) or (back & changes(rows.part)).any():
                name = self.meta.names.get("time") or self.meta.names["step"]
                cause = (
                    f"time runs backwards. To put the rows in order, add --step-column {name!r}."
                )
                raise rows.fault(back, name, f"{cause} {advice}")

    def _check_agreement(self) -> None:
        rows, names = self.rows, self.meta.names
        if (listed := self.meta.lists_every_end) is not None:
            others = self.ends & ~self.flags[listed][:-1]
            self._conflict(others, f"{listed} has no end there", f"--end-flags {listed}")
        if self.meta.parts_are == "episodes":
            inside = (self.flagged | self.by_count) & ~self.by_part & ~self.by_id & ~self.by_worker
            settles = "--end-flags none --step-column none"
            self._conflict(inside, "the episode's arrays go on", settles)
        if not rows.restarts.any():
            return
        if self.by_id.any():
            inside = self.by_count & ~self.by_id & ~self.flagged & ~self.by_worker & rows.adjacent
            name = names["episode"]
            self._conflict(inside, f"{name} stays the same", f"--episode-column {name}")
        # A count over a whole session runs through many ends, and one of an episode through none.
        through = self.flagged & rows.continues & ~self.by_id & ~self.by_worker
        restarts = rows.restarts & (rows.adjacent | self.by_id) & ~self.by_worker
        if through.sum() <= 2 * restarts.sum() + 1:
            self._conflict(through, f"{names['step']} counts on", "--end-flags none")

    def _conflict(self, pairs: np.ndarray, other: str, settles: str) -> None:
        if not pairs.any():
            return
        pair, names = int(pairs.argmax()), self.meta.names
        if name := next((name for name, marks in self.flags.items() if marks[pair]), None):
            option = "--start-flags" if ("start", name) in self.rows.columns else "--end-flags"
            mine = f"{option} {' '.join(x for x, marks in self.flags.items() if marks.any())}"
        elif self.by_id[pair]:
            name, mine = names["episode"], f"--episode-column {names['episode']}"
        else:
            name = names["step" if self.by_count[pair] else "worker"]
            mine = "--episode-column none"
        raise self.rows.fault(
            pairs,
            None,
            f"by {name}, an episode begins here, but {other}. If it does begin, add {mine}; if "
            f"not, {settles}.",
        )

    def _check_one_step_episodes(self) -> None:
        """They are what misread evidence leaves, so they must be confirmed, or fit the others."""
        rows, names = self.rows, self.meta.names
        ends = np.concatenate([[True], self.ends, [True]])
        single = ends[:-1] & ends[1:] & ~rows.closing
        if rows.count < 3 or not single.any():
            return
        flags = [name for name, marks in self.flags.items() if marks.any()]
        if self.by_id.mean() > 0.9 >= np.mean(self.flagged | self.by_count | self.by_part):
            raise rows.fault(
                self.by_id,
                names["episode"],
                "it changes on every row, so it does not tell episodes apart. Name the column that "
                f"does with --episode-column, or the flags with --end-flags. {ONE_STEP}",
            )
        firm = np.concatenate([[True], self.by_id | self.by_part | self.by_count, [True]])
        doubtful = single & ~(firm[:-1] & firm[1:])
        if not (flags and doubtful.any()) or all(self.flags[name].all() for name in flags):
            return
        lengths = np.diff(np.flatnonzero(ends))
        ones, short = np.sum(lengths == 1), np.sum((lengths == 2) | (lengths == 3))
        name = max(flags, key=lambda x: np.sum(self.flags[x] & doubtful))
        is_unfinished = not any(marks[-1] for marks in self.flags.values())
        if self.by_id.any() or self.by_count.any():
            is_wrong = ones > 4 * short
            option = f"--episode-column {names['episode']}" if self.has_ids else "--end-flags none"
            advice = f"{NEWEST_FIRST} Else, to go by the other evidence alone, add {option}."
        elif single[0] and ones == 1 and not short and is_unfinished and len(lengths) > 2:
            is_wrong = True
            advice = f"{NEWEST_FIRST} If the flag marks first rows, add --start-flags {name}."
        else:
            is_wrong = ones >= max(3, len(lengths) / 10) and ones > 4 * short
            advice = (
                "If rows of parallel runs alternate, name their column with --worker-column. If it "
                "stays up after a goal or for padding, name the true ends with --end-flags, "
                "--episode-column or --episode-steps; --end-flags none ignores all flags."
            )
        if is_wrong:
            cause = f"this flag leaves {ones:,} of {len(lengths):,} episodes with one step."
            raise rows.fault_at(int(doubtful.argmax()), name, f"{cause} {advice} {ONE_STEP}")

    def _check_closing_rows(self, starts: np.ndarray, stops: np.ndarray) -> None:
        if self.rows.closing.any():
            stray = self.rows.closing.copy()
            stray[stops[(stops < self.rows.count) & (stops > starts)]] = False
            stray[starts] = self.rows.closing[starts]
            if stray.any():
                raise self.rows.fault_at(
                    int(stray.argmax()),
                    self.meta.names["closing"],
                    "the value is missing, and only an episode's last row may lack its action. A "
                    "row holds the action taken on its observation. Fix or remove that episode. "
                    + IMPUTE,
                )
