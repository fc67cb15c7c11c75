"""How a dataset is to be read."""

import dataclasses
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from cdt_fast.config.limits import checked, flag
from cdt_fast.errors import InputError

NONE = "none"  # in place of a column's name: ignore those with a usual name
FUNCTION = "<function "  # how a reward function is written down
# Each gives the same thing in another way.
RIVALS = (("reward_column", "cost_column", "reward_formula"), ("time_column", "step_column"))

if typing.TYPE_CHECKING:
    Formula = str | Callable[..., Any]  # from Python, also a function of the columns
else:
    Formula = str


@dataclass(frozen=True)
class Layout:
    """How to read a dataset whose names are not the usual ones."""

    observation_columns: tuple[str, ...] = ()
    """Columns, arrays or dictionary keys, in order. * and ? are wildcards."""
    action_columns: tuple[str, ...] = ()
    """The same for actions."""
    reward_column: str | None = None
    """The reward for each row's action."""
    episode_column: str | None = None
    """A column whose value changes where an episode begins."""
    end_flags: tuple[str, ...] = ()
    """The flags that end an episode. By default all that have a usual name."""
    episode_steps: int | None = None
    """Cuts longer episodes, or a log with no ends, into pieces of this many steps."""
    decimal_comma: bool = False
    """Numbers in the CSV look like 1,5."""
    continuous_actions: bool = False
    """Any value between the logged actions will do, even where the log has only a few levels."""
    encoding: str | None = None
    """A CSV's encoding, such as cp1252 or utf-16. By default UTF-8."""
    start_flags: tuple[str, ...] = ()
    """The flags that mark an episode's first row."""
    step_column: str | None = None
    """A count or a time that puts an episode's rows in order. none ignores the usual ones."""
    worker_column: str | None = None
    """Tells apart parallel runs whose rows alternate. none ignores the usual ones."""
    between_files: Literal["join", "end"] | None = None
    """Whether an unfinished episode goes on in a folder's next file, if nothing there says."""
    one_step_episodes: bool = False
    """Many episodes of one step are real, and not a misread flag."""
    keep_extremes: bool = False
    """Lone values far from the rest are real, and movements lost to float32 do not matter."""
    true_ends: Literal["all", "early", "none"] | None = None
    """Which ends are falls or goals, not cuts. early: those of episodes short of the longest."""
    time_column: str | None = None
    """Timestamps. They put the rows in order, and an episode ends at each gap."""
    cost_column: str | None = None
    """What to minimise: the reward is minus this column."""
    reward_formula: Formula | None = None
    """The reward as arithmetic on columns, such as '-(temp - 60)**2 - 0.1 * valve'."""
    missing: Literal["refuse", "hold", "drop"] = "refuse"
    """What a blank or bad reading gets: an error, the last good value, or its row left out."""
    max_gap: float | None = None
    """The most seconds between rows of one episode. By default 1.5 times the usual."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """How to read a date like 01/02/2024, if the log does not settle it."""
    sheet: str | None = None
    """A workbook's sheet. * and ? are wildcards. By default the one that has the columns."""
    categorical_columns: tuple[str, ...] = ()
    """Observations or actions whose values have no order, such as ids. Words need no flag."""
    ends_are: Literal["goals", "failures"] | None = None
    """In a log of costs, whether to seek or to shun a termination, if its cost does not tell."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not (field.name == "reward_formula" and callable(value)):
                object.__setattr__(self, field.name, checked(field.name, field.type, value))
        self._check_together()
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {self.encoding} is not known. Usual ones are utf-8, cp1252 and utf-16."
            ) from None

    def _check_together(self) -> None:
        for name in ("time_column", "cost_column", "reward_formula", "sheet"):
            if isinstance(value := getattr(self, name), str) and not value.strip():
                raise InputError(f"{flag(name)} is empty.")
        for names in RIVALS:
            given = [flag(name) for name in names if getattr(self, name) not in (None, NONE)]
            if len(given) > 1:
                raise InputError(f"{' and '.join(given)} do the same job. Give only one.")
        for name in ("max_gap", "date_order"):
            if getattr(self, name) is not None and self.time_column in (None, NONE):
                raise InputError(f"{flag(name)} needs --time-column.")

    def stated(self) -> dict[str, Any]:
        """The flags that differ from their defaults, as JSON can hold them."""
        defaults = Layout().layout()
        flags = {name: x for name, x in self.layout().items() if x != defaults[name]}
        if callable(function := self.reward_formula):
            name = getattr(function, "__name__", type(function).__name__)
            flags["reward_formula"] = f"{FUNCTION}{name}>"
        return flags

    def layout(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Layout)}
