"""What kind each reading and action is, and how each kind passes to and from the networks.

| kind | a network gets | it is scored by | a policy gives |
|---|---|---|---|
| amount | the number, scaled | squared error | any number in its range |
| levels | the same | the same | the nearest level |
| choice | a one-hot of its options | cross-entropy | the likeliest option |

A network's vector has the amounts and levels in the user's order, and then each choice's one-hot.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cdt_fast.data.levels import Levels
from cdt_fast.envs.fields import Fields, column_names

Array = Any  # NumPy's, or a tensor under the ONNX export: this keeps to what both spell alike
FORMS = ("box", "discrete", "multi_discrete")


class Choice(NamedTuple):
    """One of several options with no order. It spans several columns if they go together."""

    columns: tuple[int, ...]
    options: tuple[tuple[float, ...], ...]  # each has a value for every column


@dataclass(frozen=True)
class Space:
    """The observation or the action, as the user has it: `width` numbers."""

    width: int
    fields: Fields = ()
    levels: Levels = ()  # for each column, or empty where none were looked for
    choices: tuple[Choice, ...] = ()
    words: tuple[tuple[str, ...], ...] = ()  # for each column, by their numbers; or empty
    form: str = "box"  # of a task's action space

    @cached_property
    def amounts(self) -> np.ndarray:
        """The columns that are in no choice."""
        return np.delete(np.arange(self.width), [i for x in self.choices for i in x.columns])

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(choice.options) for choice in self.choices)

    @property
    def options(self) -> list[tuple[tuple[int, ...], tuple[float, ...]]]:
        """Each option's columns and their values, in the order of a network's vector."""
        return [(x.columns, option) for x in self.choices for option in x.options]

    @property
    def dim(self) -> int:
        """The length of a network's vector."""
        return len(self.amounts) + sum(self.sizes)

    def names(self, role: str) -> list[str]:
        return column_names(self.fields, self.width, role)

    def by_dim(self, by_column: np.ndarray, for_options: float) -> np.ndarray:
        """A figure for each column, as one for each number of a network's vector."""
        rest = np.full(sum(self.sizes), for_options, by_column.dtype)
        return np.concatenate([by_column[self.amounts], rest])

    @cached_property
    def matches(self) -> tuple[np.ndarray, np.ndarray]:
        """[options, most columns] twice: an option is on where those columns have those values."""
        pairs = self.options
        return _padded([x for x, _ in pairs], np.int64), _padded([x for _, x in pairs], np.float32)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """[..., width] -> [..., dim], unscaled. A value that is no option turns none on."""
        return np.ascontiguousarray(self._codec.encode(np, rows))

    def error(self, proposed: np.ndarray, logged: np.ndarray) -> np.ndarray:
        """[..., dim] twice -> [...]: what training minimises, given options' probabilities."""
        count = len(self.amounts)
        surprise = -logged[..., count:] * np.log(np.maximum(proposed[..., count:], 1e-30))
        return np.square(proposed - logged)[..., :count].sum(-1) + surprise.sum(-1)

    @cached_property
    def _codec(self) -> "Codec":
        return Codec.of(np, self)


class Spec(NamedTuple):
    observation: Space
    action: Space

    def facts(self) -> dict[str, Any]:
        """As a file's header holds them."""
        names = [field.name for field in dataclasses.fields(Space)]
        return {f"{role}_{x}": getattr(y, x) for role, y in self._asdict().items() for x in names}

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "Spec":
        """Raises ValueError or TypeError for a spec that kernels or tables could not trust."""
        return cls(*(_space(facts, role) for role in cls._fields))


class Codec(NamedTuple):
    """A space's tables in the library `xp`, to encode and decode [..., width] with."""

    levels: tuple[Array, ...] | None
    choices: "_ChoiceTables | None"

    @classmethod
    def of(cls, xp: Any, space: Space) -> "Codec":
        levels = choices = None
        if any(space.levels and space.levels[i] for i in space.amounts):
            # At least two each, so that there is a border between neighbours.
            table = _padded([(*x, x[-1]) if x else (0, 0) for x in space.levels], np.float32)
            borders = table[:, :-1] / 2 + table[:, 1:] / 2
            wanted = [bool(x) and i in space.amounts for i, x in enumerate(space.levels)]
            arrays = wanted, borders, table.ravel(), np.arange(len(table)) * table.shape[1]
            levels = tuple(map(xp.asarray, arrays))
        if space.choices:
            choices = _ChoiceTables(*map(xp.asarray, _choice_tables(space)))
        return cls(levels, choices)

    def encode(self, xp: Any, rows: Array) -> Array:
        if (t := self.choices) is None:
            return rows
        is_on = (rows[..., t.columns] != t.values).sum(-1) == 0
        return xp.concatenate([rows, xp.asarray(is_on, dtype=rows.dtype)], -1)[..., t.encoded]

    def decode(self, xp: Any, rows: Array) -> Array:
        """[N, dim] -> [N, width], from unscaled amounts and options' probabilities. NaN stays."""
        if (t := self.choices) is not None:
            picked = t.table[t.firsts + rows[..., t.places].argmax(-1)[..., t.owners]]
            picked = picked + (rows - rows).sum(-1)[:, None]
            rows = xp.concatenate([rows, picked], -1)[..., t.decoded]
        if self.levels is not None:
            wanted, borders, values, firsts = self.levels
            nearest = values[firsts + (rows[..., None] > borders).sum(-1)]
            rows = xp.where(wanted & (rows == rows), nearest, rows)
        return rows

    def unknown(self, xp: Any, rows: Array, otherwise: Array) -> Array:
        """[..., width] bool: for a choice's columns, whether they are none of its options."""
        if (t := self.choices) is None:
            return otherwise
        is_none = self.encode(xp, rows)[..., t.places].sum(-1) == 0
        return xp.concatenate([otherwise, is_none], -1)[..., t.sources]


class _ChoiceTables(NamedTuple):
    """For G choices of at most M options, over C columns in all."""

    columns: Array  # these two are `Space.matches`
    values: Array
    encoded: Array  # [dim], among the user's columns and then the options
    places: Array  # [G, M]: each choice's options in a network's vector
    owners: Array  # [C]: each column's choice
    table: Array  # [C * M]: each column's value in each option
    firsts: Array  # [C], in `table`
    decoded: Array  # [width], among a network's vector and then those C
    sources: Array  # [width], among the user's columns and then the choices


def _choice_tables(space: Space) -> _ChoiceTables:
    amounts, choices, width = space.amounts, space.choices, space.width
    bounds = itertools.pairwise(itertools.accumulate(space.sizes, initial=len(amounts)))
    columns = [i for choice in choices for i in choice.columns]
    owners = np.repeat(np.arange(len(choices)), [len(choice.columns) for choice in choices])
    table = _padded([x for choice in choices for x in zip(*choice.options, strict=True)], "f4")
    order = np.argsort([*amounts, *columns])
    return _ChoiceTables(
        *space.matches,
        np.append(amounts, width + np.arange(sum(space.sizes))),
        _padded([range(*x) for x in bounds], np.int64),
        owners,
        table.ravel(),
        np.arange(len(columns)) * table.shape[1],
        np.append(np.arange(len(amounts)), space.dim + np.arange(len(columns)))[order],
        np.append(amounts, width + owners)[order],
    )


def _padded(rows: list[Any], dtype: Any) -> np.ndarray:
    """A short row repeats its last item."""
    most = max(map(len, rows), default=0)
    padded = [[*row, *[row[-1]] * (most - len(row))] for row in rows]
    return np.array(padded, dtype).reshape(len(rows), most)


def _space(facts: Mapping[str, Any], role: str) -> Space:
    def numbers(rows: Any) -> tuple[tuple[float, ...], ...]:
        return tuple(tuple(map(float, row)) for row in rows)

    def fact(name: str) -> Any:
        return facts.get(f"{role}_{name}", ())

    space = Space(
        int(facts[f"{role}_width"]),
        tuple((str(name), int(width)) for name, width in fact("fields")),
        numbers(fact("levels")),
        tuple(Choice(tuple(map(int, x)), numbers(options)) for x, options in fact("choices")),
        tuple(tuple(map(str, words)) for words in fact("words")),
        fact("form") or "box",
    )
    columns = [i for choice in space.choices for i in choice.columns]
    options = space.options
    values = [*itertools.chain(*space.levels, *(option for _, option in options))]
    soundness = {
        "width": 0 < space.width <= 2**16,
        "fields": not space.fields or sum(width for _, width in space.fields) == space.width,
        "levels": len(space.levels) in (0, space.width) and np.isfinite(values).all()
        and all(list(x) == sorted(x) for x in space.levels),
        "choices": len(set(columns)) == len(columns) and all(0 <= i < space.width for i in columns)
        and all(space.sizes) and all(0 < len(x) == len(option) for x, option in options),
        "words": len(space.words) in (0, space.width),
        "form": space.form in FORMS,
    }  # fmt: skip
    for name, is_sound in soundness.items():
        if not is_sound:
            raise ValueError(f"{role}_{name} does not fit the {role}")
    return space
