"""What can be judged only once all of a source's rows are in."""

from collections.abc import Iterator, Mapping

import numpy as np

from cdt_fast.data.arrangement import Arrangement
from cdt_fast.data.levels import MOST_LEVELS
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.episodes import Episodes, no_ends
from cdt_fast.data.readers.formula import Formula
from cdt_fast.data.readers.imputation import Signal, impute
from cdt_fast.data.readers.outliers import find_outliers
from cdt_fast.data.readers.steps import column_name, discrete_actions
from cdt_fast.data.readers.timeline import Timeline
from cdt_fast.data.termination import decided
from cdt_fast.data.writer import MAX_MAGNITUDE, Statistics
from cdt_fast.errors import InputError

MOST_CHOICES = 32


def _are_choices(actions: np.ndarray, statistics: Statistics) -> bool:
    """One column that numbers too many things to be speeds, and too few to be a percentage."""
    low, high = statistics["actions"]["min"], statistics["actions"]["max"]
    if len(low) > 1 or low[0] not in (0, 1) or high[0] > MOST_CHOICES:
        return False
    values = np.unique(actions[:: len(actions) // 100_000 + 1])
    return len(values) > MOST_LEVELS and not (values % 1).any()


class SourceReview:
    def __init__(self, source: str, reading: Reading) -> None:
        self._source, self._reading = source, reading
        self._order: np.ndarray | None = None

    def arrange(self, arrays: Mapping[str, np.ndarray]) -> Arrangement:
        reading, layout, terms = self._reading, self._reading.layout, self._reading.meta.terms()
        if "instant" in reading.meta.names:
            plan = Timeline(reading, [*arrays.values(), *terms.values()]).arrangement()
        else:
            plan = self._by_evidence()
        if layout.missing != "refuse":
            plan = impute(self._source, plan, self._signals(arrays, terms), reading)
        if reading.formula is not None:
            plan = plan._replace(order=plan.rows)
            arrays["rewards"][plan.rows] = self._rewards(reading.formula, terms, plan.rows)
        if layout.episode_steps:
            plan = plan.in_pieces(layout.episode_steps)
            reading.facts["ends_from"].append("--episode-steps")
        self._order, meta = plan.order, reading.meta
        reading.facts["has_cuts"] = bool(
            layout.episode_steps or layout.time_column or layout.missing == "drop"
        )
        rewards = arrays["rewards"] if plan.order is None else arrays["rewards"][plan.order]
        causes, reading.facts["true_ends_from"] = decided(
            plan.causes, plan.ends, plan.spans, rewards, layout.true_ends
        )
        last, known = np.broadcast_arrays(plan.rows_of(plan.ends - 1), plan.next_rows)
        finals = meta.successors.after(last, known, arrays["observations"], meta.part_starts)
        return plan._replace(causes=causes, final_observations=finals)

    def _by_evidence(self) -> Arrangement:
        reading, meta = self._reading, self._reading.meta
        episodes = Episodes(meta, reading.layout)
        evidence = episodes.evidence()
        is_told = evidence or {"end", "start", "episode"} & meta.names.keys()
        if not (is_told or reading.layout.episode_steps) and meta.parts_are == "one file":
            raise no_ends(self._source, [*meta.names.values(), *reading.facts["unused_columns"]])
        plan = episodes.arrangement()
        reading.facts["ends_from"] = evidence
        reading.facts["ordered_by"] = [] if plan.order is None else episodes.rows.ordered_by
        reading.facts["closing_rows"] = meta.rows - int(plan.ends[-1])
        return plan

    def _signals(
        self, arrays: Mapping[str, np.ndarray], terms: Mapping[str, np.ndarray]
    ) -> Iterator[Signal]:
        names, formula = iter(self._reading.value_names), self._reading.formula
        for role, array in arrays.items():
            if role != "rewards" or formula is None:
                yield from (Signal(next(names), role, x) for x in array.reshape(len(array), -1).T)
        for key, name in formula.columns.items() if formula else ():
            for i, column in enumerate(terms[key].T):
                yield Signal(column_name(name, i, terms[key].shape[1]), "observations", column)

    def _rewards(
        self, formula: Formula, terms: Mapping[str, np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        rewards = formula.rewards({key: x[rows] for key, x in terms.items()})
        if (bad := ~(np.abs(rewards) <= MAX_MAGNITUDE)).any():
            raise self._reading.meta.fault(
                int(rows[bad.argmax()]),
                None,
                f"--reward-formula gives {rewards[bad.argmax()]:g} here. A reward must be finite "
                f"and within ±{MAX_MAGNITUDE:g}; look for a division by zero or a large power.",
            )
        return rewards

    def check(
        self, arrays: Mapping[str, np.ndarray], statistics: Statistics, starts: np.ndarray
    ) -> None:
        reading, before = self._reading, 0
        if not reading.layout.continuous_actions and _are_choices(arrays["actions"], statistics):
            raise discrete_actions(self._source, f"more than {MOST_LEVELS} small whole numbers")
        if reading.layout.keep_extremes:
            return
        for name, array in arrays.items():
            for wild in find_outliers(name, array, statistics[name], starts):
                others = f" It is the first of {wild.how_many:,} such." if wild.how_many > 1 else ""
                raise reading.meta.fault(
                    wild.row if self._order is None else int(self._order[wild.row]),
                    reading.value_names[before + wild.column],
                    f"{wild.value:.7g} is far from the other values, which lie from {wild.low:.4g} "
                    f"to {wild.high:.4g}, and would set the scale for all of them.{others} Fix or "
                    "remove that episode. If the value is real, add --keep-extremes.",
                )
            before += array[0].size
        if loss := reading.rounding.first_loss():
            column, level, moves = loss
            base = round(level, -int(np.floor(np.log10(moves))))
            raise InputError(
                f"{self._source}, {reading.value_names[column]}: it moves by about {moves:.2g} "
                f"around {base:.15g}, which is too little for float32. Subtract {base:.15g} from "
                "it, in the data and when acting; or, if the movement means nothing, round it away "
                "or add --keep-extremes."
            )
