"""A reward computed from columns: by arithmetic in a text, or by the caller's function."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cdt_fast.config.layout import FUNCTION
from cdt_fast.data.readers.names import unitless
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError

MOST_CHARACTERS, TRIAL_ROWS = 2_000, 100
OPERATORS: dict[type, np.ufunc] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal},
}
NODES = ast.Name, ast.Constant, ast.UnaryOp, ast.BinOp, ast.Compare
SIGNS = str.maketrans({"^": "**", "²": "**2", "−": "-", "–": "-", "×": "*", "·": "*", "\n": " "})
QUOTED, WORD = r"`[^`]+`|'[^']+'|\"[^\"]+\"", r"[^\W\d²][^\W²]*"

Terms = Mapping[str, np.ndarray]


class Formula(NamedTuple):
    columns: dict[str, str]  # by the names under which `compute` asks for them
    compute: Callable[[Terms], Any]

    def rewards(self, terms: Terms) -> np.ndarray:
        """`terms` are [steps, width]."""
        steps = len(next(iter(terms.values())))
        with np.errstate(all="ignore"):
            result = self.compute({key: _squeezed(x) for key, x in terms.items()})
        rewards = np.asarray(result)
        if rewards.dtype.kind not in "fiub" or rewards.shape not in ((steps,), (steps, 1)):
            raise InputError(
                f"the reward function must return a number for each of the {steps:,} steps, not "
                f"{type(result).__name__} of shape {rewards.shape}."
            )
        return rewards.reshape(steps).astype(np.float64)


def _squeezed(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values


def from_text(text: str, names: Sequence[str], find: Callable[[str], str]) -> Formula:
    """`find` gives the column for a name as it was typed."""
    if text.startswith(FUNCTION):
        raise InputError(
            f"the reward came from a Python function, {text}, which no file can hold. Pass it "
            "again as reward_formula, or write it out for --reward-formula."
        )
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"--reward-formula may have {MOST_CHARACTERS:,} characters at most.")
    typed: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        name = match[0][1:-1] if re.fullmatch(QUOTED, match[0]) else match[0]
        return f" {typed.setdefault(name, f'c{len(typed)}')} "

    # Every word is replaced, so neither a keyword nor a name of Python's reaches the parser.
    spellings = "|".join([*map(re.escape, _long_names(text, names)), WORD])
    pattern = rf"{QUOTED}|(?<![\w.])(?:{spellings})(?![^\W²])"
    expression = re.sub(pattern, stand_in, text, flags=re.IGNORECASE).translate(SIGNS).strip()

    def compute(terms: Terms) -> Any:
        import simpleeval

        evaluator = simpleeval.SimpleEval(operators, functions={}, names=terms)
        evaluator.nodes = {kind: evaluator.nodes[kind] for kind in NODES}
        return evaluator.eval(text, ast.parse(expression, mode="eval").body)

    operators = {kind: _on_floats(x) for kind, x in OPERATORS.items()}
    try:
        with np.errstate(all="ignore"):
            is_sound = np.shape(compute(dict.fromkeys(typed.values(), np.ones(2)))) == (2,)
    except Exception:  # the parser's, the evaluator's or NumPy's: all mean the same here
        is_sound = False
    if not is_sound:
        raise InputError(
            f"--reward-formula {listing([text])} is not arithmetic on columns. It may have "
            "numbers, columns, brackets, + - * / ** and comparisons, and calls nothing: write "
            "abs(x) as (x**2)**0.5. A name may go in `backticks`. "
            f"The file has: {listing(names)}."
        )
    return Formula({key: find(name) for name, key in typed.items()}, compute)


def _long_names(text: str, names: Sequence[str]) -> list[str]:
    """Those with spaces, units or signs that stand in the text as they are, longest first."""
    known, lower = {x for name in names for x in (name, unitless(name))}, text.lower()
    found = [x for x in known if x.lower() in lower and re.search(r"[^\W\deE]", x)]
    # Beside columns a and b, a-b is a difference.
    parts = {x: re.split(r"\s*[-+*/]\s*", x) for x in found}
    found = [x for x in found if len(parts[x]) == 1 or not known.issuperset(parts[x])]
    return sorted((x for x in found if x[0].isalnum()), key=len, reverse=True)


def _on_floats(operator: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """So a huge power is infinite at once, and a comparison is 0 or 1."""
    return lambda *values: np.asarray(operator(*(np.asarray(x, float) for x in values)), float)


class _Asked(Mapping[str, np.ndarray]):
    """What a reward function is given."""

    def __init__(self, get: Callable[[str], np.ndarray], names: Sequence[str]) -> None:
        self._get, self._names = get, names

    def __getitem__(self, name: str) -> np.ndarray:
        return self._get(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def from_function(
    function: Callable[[Terms], Any],
    names: Sequence[str],
    find: Callable[[str], str],
    width: Callable[[str], int],
) -> Formula:
    """A trial on made-up rows shows which columns it reads, so that no others need be sound."""
    columns: dict[str, str] = {}

    def made_up(name: str) -> np.ndarray:
        columns[name] = find(str(name))
        return _squeezed(np.ones((TRIAL_ROWS, width(columns[name]))))

    def call(get: Callable[[str], np.ndarray]) -> Any:
        try:
            return function(_Asked(get, names))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the reward function failed ({type(error).__name__}: {error}). It is given whole "
                "columns, as in lambda log: -abs(log['temp'] - 60), and must always read the same."
            ) from error

    with np.errstate(all="ignore"):
        call(made_up)
    if not columns:
        raise InputError("the reward function reads no column.")
    return Formula(columns, lambda terms: call(terms.__getitem__))
