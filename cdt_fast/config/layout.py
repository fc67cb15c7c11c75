"""How a dataset is to be read."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from cdt_fast.config.limits import checked
from cdt_fast.errors import InputError

NONE = "none"  # in place of a column's name: ignore those with a usual name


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

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = checked(field.name, field.type, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {self.encoding} is not known. Usual ones are utf-8, cp1252 and utf-16."
            ) from None

    def layout(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Layout)}
