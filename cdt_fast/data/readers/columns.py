"""Which of a source's named columns or arrays holds what."""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

from cdt_fast.config import Layout, flag
from cdt_fast.errors import InputError
from cdt_fast.fields import listing

# The usual names, in order of preference.
OBSERVATIONS = ("observations", "observation", "obs", "states", "state", "s", "o")
ACTIONS = ("actions", "action", "acts", "act", "a", "u")
REWARDS = ("rewards", "reward", "rews", "rew", "r", "next_reward")
D4RL_FLAGS = ("terminals", "timeouts", "episode_terminals")  # the last is d3rlpy's
FLAGS = (
    *D4RL_FLAGS,
    *("terminal", "terminated", "termination", "terminations", "done", "dones", "next_done"),
    *("timeout", "time_out", "truncated", "truncation", "truncations", "is_last", "is_terminal"),
)
EPISODES = (
    *("episode", "episodes", "episode_id", "episode_ids", "episode_index", "episode_idx"),
    *("episode_number", "ep", "ep_id", "trajectory", "trajectory_id", "traj", "traj_id"),
)


class Columns(NamedTuple):
    observations: list[str]
    actions: list[str]
    reward: str
    flags: list[str]
    episode: str | None

    @property
    def used(self) -> list[str]:
        episode = [] if self.episode is None else [self.episode]
        return [*self.observations, *self.actions, self.reward, *self.flags, *episode]


def plain(name: str) -> str:
    """`Obs 0`, `obs[0]` and `OBS_0` are one name."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def short(name: str) -> str:
    """A dictionary's key, without the `observations/` that holds it."""
    root, _, key = name.partition("/")
    return key if key and plain(root) in (*OBSERVATIONS, *ACTIONS) else name


def choose_columns(
    where: str, names: Sequence[str], layout: Layout, table: bool, is_one_episode: bool = False
) -> Columns:
    """In a `table`, a vector is spread over columns; otherwise it is one array or a dictionary."""
    finder = _Finder(where, names, table)
    observations = finder.vector(layout.observation_columns, "observation_columns", OBSERVATIONS)
    actions = finder.vector(layout.action_columns, "action_columns", ACTIONS)
    reward = finder.single(layout.reward_column, "reward_column", REWARDS)
    if reward is None:
        raise finder.missing("rewards", "reward_column")

    flags = finder.named(layout.end_flags, "end_flags")
    episode = finder.single(layout.episode_column, "episode_column", ())
    if not (flags or episode or layout.episode_steps or (is_one_episode and not table)):
        flags = (not table and finder.usual(D4RL_FLAGS)) or finder.usual(FLAGS)
        if table or not flags:
            episode = finder.single(None, "episode_column", EPISODES)
        if not (flags or episode or is_one_episode):
            raise InputError(
                f"{where}: no {finder.kind} named terminals or timeouts, done or episode, so "
                f"nothing says where episodes end. The file has: {listing(names)}. "
                "Use --end-flags, --episode-column or --episode-steps."
            )

    columns, seen = Columns(observations, actions, reward, flags, episode), set()
    for name in columns.used:
        if name in seen or finder.repeated(name):
            cause = "is there twice" if finder.repeated(name) else "was chosen twice"
            raise InputError(f"{where}: the {finder.kind} {name} {cause}.")
        seen.add(name)
    return columns


class _Finder:
    def __init__(self, where: str, names: Sequence[str], table: bool) -> None:
        self.where, self.names, self.table = where, list(names), table
        self.kind = "column" if table else "array"
        self.plain = {name: plain(name) for name in names}

    def repeated(self, name: str) -> bool:
        return len(self.plain) < len(self.names) and self.names.count(name) > 1

    def missing(self, name: str, option: str) -> InputError:
        return InputError(
            f"{self.where}: no {self.kind} named {name}. The file has: {listing(self.names)}. "
            f"Name the right one with {flag(option)}."
        )

    def ambiguous(self, candidates: list[str], option: str) -> InputError:
        return InputError(
            f"{self.where}: it is not clear which of {listing(candidates)} belong together or are "
            f"meant. Choose with {flag(option)}."
        )

    def usual(self, aliases: Sequence[str]) -> list[str]:
        return [name for alias in aliases for name, text in self.plain.items() if text == alias]

    def named(self, patterns: Sequence[str], option: str) -> list[str]:
        chosen = []
        for pattern in patterns:
            if found := self._matches(pattern):
                chosen += found
            elif "," in pattern:
                chosen += self.named([part.strip() for part in pattern.split(",")], option)
            else:
                raise self.missing(pattern, option)
        return chosen

    def _matches(self, pattern: str) -> list[str]:
        def spelled(name: str) -> bool:
            return plain(pattern) in (self.plain[name], plain(short(name)))

        def fits(name: str) -> bool:
            return any(fnmatch.fnmatchcase(x.lower(), pattern.lower()) for x in (name, short(name)))

        if pattern in self.plain:
            return [pattern]
        if "*" in pattern or "?" in pattern:
            return _in_order(list(filter(fits, self.plain)))
        inside = [name for name in self.plain if name.startswith(f"{pattern}/")]
        found = inside or list(filter(spelled, self.plain))
        if not inside and len(found) > 1:
            raise InputError(f"{self.where}: {pattern} could be any of {listing(found)}.")
        return found

    def single(self, pattern: str | None, option: str, aliases: Sequence[str]) -> str | None:
        found = self.usual(aliases) if pattern is None else self.named([pattern], option)
        if pattern is None and any(len(self.plain[name]) > 1 for name in found):
            found = [name for name in found if len(self.plain[name]) > 1]  # R may be a resistance
        if len(found) > 1 and (self.table or pattern is not None):
            raise self.ambiguous(found, option)
        return found[0] if found else None

    def vector(self, patterns: Sequence[str], option: str, aliases: Sequence[str]) -> list[str]:
        if patterns:
            return self.named(patterns, option)
        families = {alias: found for alias in aliases if (found := self._family(alias))}
        if any(len(alias) > 1 for alias in families):
            families = {alias: found for alias, found in families.items() if len(alias) > 1}
        if not families:
            raise self.missing(f"{aliases[1]}_0 or the like" if self.table else aliases[0], option)
        first = next(iter(families.values()))
        if self.table:
            # `action_0, action_1, action_logprob` or `obs_0, state_0`: a guess could be wrong.
            numbered = {
                bool(re.fullmatch(r"[a-z]+_?\d+", self.plain[name]))
                if self.plain[name] not in aliases
                else None
                for name in first
            }
            if len(families) > 1 or len(numbered) > 1:
                raise self.ambiguous([x for found in families.values() for x in found], option)
        return _in_order(first)

    def _family(self, alias: str) -> list[str]:
        if not self.table:
            return [name for name in self.plain if plain(name.partition("/")[0]) == alias]
        member = re.compile(rf"{alias}(_?\d+{'|_.+' if len(alias) > 1 else ''})?")
        return [
            name
            for name, text in self.plain.items()
            if member.fullmatch(text) and "next" not in text.split("_")
        ]


def _in_order(names: list[str]) -> list[str]:
    """obs_0 to obs_10 go by their numbers; any other names stay as the source has them."""
    parts = [re.fullmatch(r"(.*?)(\d{1,9})", plain(name)) for name in names]
    numbers = {name: int(part[2]) for name, part in zip(names, parts, strict=True) if part}
    if len(numbers) == len(names) and len({part[1] for part in parts if part}) == 1:
        return sorted(names, key=numbers.__getitem__)
    return names
