"""What can be judged only once all of a source's rows are in."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from cdt_fast.data.arrangement import Arrangement
from cdt_fast.data.categories import ROLES
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.episodes import Episodes, no_ends
from cdt_fast.data.readers.formula import Formula
from cdt_fast.data.readers.imputation import Signal, impute
from cdt_fast.data.readers.outliers import find_outliers
from cdt_fast.data.readers.steps import column_name
from cdt_fast.data.readers.text_values import DECLARE
from cdt_fast.data.readers.timeline import Timeline
from cdt_fast.data.termination import decided
from cdt_fast.data.writer import MAX_MAGNITUDE, Statistics
from cdt_fast.errors import InputError


class SourceReview:
    def __init__(self, source: str, reading: Reading) -> None:
        self._source, self._reading = source, reading
        self._order: np.ndarray | None = None

    def arrange(self, arrays: Mapping[str, np.ndarray]) -> Arrangement:
        reading, layout, terms = self._reading, self._reading.layout, self._reading.meta.terms()
        self._check_words()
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
        reading.facts["ends_are"] = layout.ends_are
        causes, reading.facts["true_ends_from"] = decided(
            plan.causes, plan.ends, plan.spans, rewards, layout.true_ends, layout.ends_are
        )
        last, known = np.broadcast_arrays(plan.rows_of(plan.ends - 1), plan.next_rows)
        finals = meta.successors.after(last, known, arrays["observations"], meta.part_starts)
        for role, after in zip(ROLES, (finals, None), strict=True):
            if reading.categorical.places(role):
                found = reading.categorical.sort(role, arrays[f"{role}s"], plan.rows, after)
                reading.facts[f"{role}_categories"] = found
        order = plan.rows if reading.categorical.words else plan.order
        return plan._replace(order=order, causes=causes, final_observations=finals)

    def _check_words(self) -> None:
        reading, known = self._reading, self._reading.categorical
        known.confirm()
        if key := known.free_text(reading.meta.rows):
            role = next(x for x in ROLES if key in known.keys[x])
            name = reading.value_names[list(itertools.chain(*known.keys.values())).index(key)]
            raise InputError(
                f"{self._source}, {name}: nearly every row has a new word, as free text or times "
                f"have. Leave it out of --{role}-columns. {DECLARE}"
            )

    def _categorical(self) -> set[int]:
        """Their places in `value_names`."""
        known = self._reading.categorical
        before = len(known.keys["observation"])
        return {*known.places("observation"), *(before + i for i in known.places("action"))}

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
        names, formula = enumerate(self._reading.value_names), self._reading.formula
        categorical = self._categorical()
        for role, array in arrays.items():
            if role != "rewards" or formula is None:
                for x, (i, name) in zip(array.reshape(len(array), -1).T, names, strict=False):
                    yield Signal(name, role, x, i in categorical)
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
        reading, before, exempt = self._reading, 0, self._categorical()
        if reading.layout.keep_extremes:
            return
        for name, array in arrays.items():
            for wild in find_outliers(name, array, statistics[name], starts):
                if before + wild.column in exempt:
                    continue
                others = f" It is the first of {wild.how_many:,} such." if wild.how_many > 1 else ""
                raise reading.meta.fault(
                    wild.row if self._order is None else int(self._order[wild.row]),
                    reading.value_names[before + wild.column],
                    f"{wild.value:.7g} is far from the other values, which lie from {wild.low:.4g} "
                    f"to {wild.high:.4g}, and would set the scale for all of them.{others} Fix or "
                    "remove that episode. If the value is real, add --keep-extremes.",
                )
            before += array[0].size
        if loss := reading.rounding.first_loss(exempt):
            column, level, moves = loss
            base = round(level, -int(np.floor(np.log10(moves))))
            raise InputError(
                f"{self._source}, {reading.value_names[column]}: it moves by about {moves:.2g} "
                f"around {base:.15g}, which is too little for float32. Subtract {base:.15g} from "
                "it, in the data and when acting; or, if the movement means nothing, round it away "
                "or add --keep-extremes."
            )
