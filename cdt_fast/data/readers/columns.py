"""Which of a source's named columns or arrays holds what."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cdt_fast.config import NONE, Layout, flag
from cdt_fast.data.readers.formula import Formula, from_function, from_text
from cdt_fast.data.readers.names import as_typed, plain, unitless
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError


def _numbered(*things: str) -> tuple[str, ...]:
    endings = ("", "s", "_id", "_ids", "id", "_index", "_idx", "_number", "_num", "_no", "_nr")
    return tuple(thing + ending for thing in things for ending in endings)


# The usual names, in order of preference.
OBSERVATIONS = ("observations", "observation", "obs", "states", "state", "s", "o")
ACTIONS = ("actions", "action", "acts", "act", "a", "u")
REWARDS = ("rewards", "reward", "rews", "rew", "r", "next_reward")
FLAGS = (
    *("terminals", "timeouts", "episode_terminals", "terminal", "terminated", "terminateds"),
    *("termination", "terminations", "done", "dones", "timeout", "time_out", "time_outs"),
    *("truncated", "truncateds", "truncation", "truncations", "episode_end", "episode_ends"),
    *("is_last", "is_terminal", "is_done", "is_terminated", "is_truncated"),
    *("next_done", "next_terminated", "next_truncated"),
    *("timelimit_truncated", "infos_timelimit_truncated"),
)
STARTS = ("episode_starts", "episode_start", "is_first", "is_init", "new_episode")
EPISODES = (*_numbered("episode", "trajectory", "traj"), "ep", "ep_id", "ep_idx", "eps_id")
WORKERS = (
    *_numbered("env", "worker", "machine", "robot"),
    *("agent_id", "agent_index", "actor_id", "device_id", "unit_id", "vehicle_id"),
)
STEPS = (
    *("step", "step_id", "step_index", "step_idx", "step_number", "step_in_episode", "timestep"),
    *("timesteps", "time_step", "episode_step", "frame_index", "frame", "steps", "t"),
    "global_step",
)
TIMES = ("timestamp", "timestamps", "time", "time_s", "datetime", "date_time", "date")
# Arrays with an entry an episode: where it begins or ends, or its length.
OFFSETS = re.compile(
    r"(meta_)?((episode|ep|trajectory|traj|path)_)?"
    r"(index|indices|offsets|starts?|ends?|boundaries|lengths?|lens?)(_idxs?|_indices)?"
)
# Words that make `obs_…` a later observation, or `action_…` something other than an action.
SUCCESSOR = {"next", "tp1", "new", "prime", "after"}
BY_PRODUCT = re.compile(
    r"log_?(p|pi|probs?|probability|likelihood|std)|probs?|probability|logits?|dist_inputs"
    r"|entropy|is_pad"
)
DOUBTFUL = {
    *("mean", "mu", "std", "sigma", "var", "noise", "mask", "cost", "penalty", "norm", "value"),
    *("prev", "previous", "last", "tm1", "id", "index", "count", "time", "timestamp", "source"),
    *("logp", "logprob", "prob", "raw", "clipped", "unclipped"),
}


class Columns(NamedTuple):
    observations: list[str]
    actions: list[str]
    reward: str  # under a formula, its first column
    flags: list[str]
    starts: list[str]
    episode: list[str]  # this and the clocks have one name or none
    workers: list[str]
    step: list[str]
    time: list[str]
    outcomes: list[str]  # flags that end no episode here, but may tell how one ended
    offsets: list[str]  # arrays that may be such; only their content can tell
    chosen: list[str]  # the evidence that the user named, which must then be sound
    instant: list[str]  # the user's time column, or a date and a time of day
    formula: Formula | None = None
    categorical: tuple[tuple[str, int | None], ...] = ()  # as declared: a name, and a place or all

    def is_declared(self, key: tuple[str, int]) -> bool:
        return key in self.categorical or (key[0], None) in self.categorical

    def role(self, name: str) -> str | None:
        if name in self.observations:
            return "observation"
        return "action" if name in self.actions else None

    @property
    def terms(self) -> list[str]:
        """What the reward is made from."""
        return list(self.formula.columns.values()) if self.formula else [self.reward]

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys([*self.observations, *self.actions, *self.terms]))

    @property
    def labels(self) -> list[str]:
        return [*self.episode, *self.workers]

    @property
    def clocks(self) -> list[str]:
        return [*self.step, *self.time]

    @property
    def numbers(self) -> list[str]:
        return [*self.values, *self.flags, *self.starts]

    @property
    def used(self) -> list[str]:
        evidence = *self.labels, *self.clocks, *self.instant, *self.outcomes
        return list(dict.fromkeys([*self.numbers, *evidence]))

    def is_hint(self, name: str) -> bool:
        """Whether it is passed over if it is not what its name suggests."""
        is_firm = name in self.values or name in self.chosen
        return not is_firm and name in (*self.workers, *self.clocks, *self.outcomes)

    def without(self, names: Sequence[str]) -> "Columns":
        evidence = ("flags", "starts", "episode", "workers", "step", "time", "outcomes")
        kept = {role: [x for x in getattr(self, role) if x not in names] for role in evidence}
        return self._replace(**kept)  # type: ignore[arg-type]


def short(name: str) -> str:
    """A dictionary's key, without the `observations/` that holds it."""
    root, _, key = name.partition("/")
    return key if key and plain(root) in (*OBSERVATIONS, *ACTIONS) else name


@functools.lru_cache(8)
def successors(names: tuple[str, ...]) -> dict[str, str]:
    """`next_obs/speed` under `obs_speed`, and the like."""
    words = {name: plain(name).split("_") for name in names}
    later = {name: x for name, x in words.items() if SUCCESSOR.intersection(x)}
    return {"_".join(x for x in later[name] if x not in SUCCESSOR): name for name in later}


@functools.lru_cache(8)  # a source's episodes mostly have the same names
def _choose(names: tuple[str, ...], layout: Layout, table: bool) -> Columns:
    finder = _Finder(names, table)
    observations = finder.vector(layout.observation_columns, "observation_columns", OBSERVATIONS)
    actions = finder.vector(layout.action_columns, "action_columns", ACTIONS)
    reward = finder.reward(layout)
    values = [*observations, *actions, *reward]

    typed = {
        option: finder.evidence(getattr(layout, option), option)
        for option in ("end_flags", "start_flags", "episode_column", "worker_column", "step_column")
    }
    instant = finder.evidence(layout.time_column and (layout.time_column,), "time_column")
    if len(instant) > 2:
        raise finder.ambiguous(instant, "time_column")
    chosen = [name for found in (*typed.values(), instant) for name in found]

    def usual(option: str, aliases: Sequence[str], taken: Sequence[str] = values) -> list[str]:
        if getattr(layout, option):
            return typed[option]
        return [x for x in finder.usual(aliases) if x not in chosen and x not in taken]

    flags, starts, offsets = typed["end_flags"], typed["start_flags"], []
    if not (layout.end_flags or starts or typed["episode_column"]):
        flags, starts = usual("end_flags", FLAGS), usual("start_flags", STARTS)
        offsets = [x for x in names if OFFSETS.fullmatch(plain(x))]
    if misplaced := [x for x in typed["end_flags"] if plain(x) in STARTS]:
        raise InputError(f"{misplaced[0]} marks an episode's first row. Give it to --start-flags.")
    episode = usual("episode_column", EPISODES)
    if len(episode) > 1 and (flags or not table) and not typed["episode_column"]:
        episode = episode[:1]
    if len(episode) > 1:
        raise finder.ambiguous(episode, "episode_column")
    # A capital T is a temperature.
    step = [x for x in usual("step_column", STEPS, reward) if x != "T" or x in chosen][:1]
    time = [] if step or layout.step_column else usual("step_column", TIMES)[:1]
    step, time = ([], []) if instant else (step, time)
    workers = usual("worker_column", WORKERS)
    offsets = [] if table else offsets + [x for x in chosen if OFFSETS.fullmatch(plain(x))]

    taken = (*values, *flags, *chosen)
    outcomes = [x for x in finder.usual(FLAGS) if x not in taken and layout.end_flags != (NONE,)]

    evidence = flags, starts, episode, workers, step, time, outcomes, offsets
    columns = Columns(observations, actions, "".join(reward), *evidence, chosen, instant)
    declared = _declared(layout.categorical_columns, [*observations, *actions], table)
    columns = columns._replace(categorical=tuple(declared))
    # A cost, such as the power drawn, may be observed too.
    once = values[:-1] if layout.cost_column and values[-1] in values[:-1] else values
    seen = set()
    for name in (*once, *flags, *starts, *columns.labels, *{*step, *instant}.difference(values)):
        if name in seen or finder.repeated(name):
            cause = "is there twice" if finder.repeated(name) else "was chosen twice"
            raise InputError(f"the {finder.kind} {name} {cause}.")
        seen.add(name)
    return columns


def _declared(
    patterns: Sequence[str], names: list[str], table: bool
) -> Iterator[tuple[str, int | None]]:
    """Besides what other flags take: `actions[1]`, and `actions` for all that are so named."""
    finder = _Finder(names, table)

    def find(pattern: str) -> list[str]:
        roots = next((x for x in (OBSERVATIONS, ACTIONS) if plain(pattern) in x[:5]), ())
        usual = [x for x in names if re.split(r"[_\d]", plain(x))[0] in roots]
        return finder.matches(pattern) or usual

    for pattern in patterns:
        part = re.fullmatch(r"(.+?)(?:\[(\d{1,9}|\*)\]| column (\d{1,9}))", pattern)
        if found := find(pattern):
            yield from ((name, None) for name in found)
        elif part and len(found := find(part[1])) == 1:
            yield found[0], None if part[2] == "*" else int(part[2] or part[3])
        elif "," in pattern:
            yield from _declared([x.strip() for x in pattern.split(",")], names, table)
        else:
            raise InputError(
                f"--categorical-columns {pattern} is none of the observations and actions, which "
                f"are {listing(names)}."
            )


def choose_columns(
    where: str,
    names: Sequence[str],
    layout: Layout,
    table: bool,
    width: Callable[[str], int] = lambda _: 1,
) -> Columns:
    """In a `table`, a vector is spread over columns; otherwise it is one array or a dictionary."""
    try:
        if (given := layout.reward_formula) is None:
            return _choose(tuple(names), layout, table)
        columns = _choose(tuple(names), dataclasses.replace(layout, reward_formula="0"), table)
        find = _Finder(names, table).term
        if isinstance(given, str):
            formula = from_text(given, names, find)
        else:
            formula = from_function(given, names, find, width)
        terms = list(formula.columns.values())
        columns = columns.without([x for x in terms if columns.is_hint(x)])
        return columns._replace(reward=terms[0], formula=formula)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


class _Finder:
    def __init__(self, names: Sequence[str], table: bool) -> None:
        self.names, self.table = list(names), table
        self.kind = "column" if table else "array"
        self.plain = {name: plain(name) for name in names}

    def repeated(self, name: str) -> bool:
        return len(self.plain) < len(self.names) and self.names.count(name) > 1

    def missing(self, name: str, option: str) -> InputError:
        return InputError(
            f"no {self.kind} named {name}. The file has: {listing(self.names)}. "
            f"Name the right one with {flag(option)}."
        )

    def ambiguous(self, candidates: list[str], option: str) -> InputError:
        return InputError(
            f"it is not clear which of {listing(candidates)} belong together or are meant. "
            f"Choose with {flag(option)}."
        )

    def usual(self, aliases: Sequence[str]) -> list[str]:
        found = [name for name, text in self.plain.items() if text in aliases]
        return sorted(found, key=lambda name: aliases.index(self.plain[name]))

    def reward(self, layout: Layout) -> list[str]:
        if layout.reward_formula is not None:
            return []
        if layout.cost_column is not None:
            return self.single(layout.cost_column, "cost_column", ())
        found = self.single(layout.reward_column, "reward_column", REWARDS)
        found = found or [x for x in self.plain if plain(unitless(x)) in REWARDS[:2]]
        if len(found) != 1:
            error = self.missing("rewards", "reward_column")
            raise InputError(f"{error} Or use --cost-column or --reward-formula.")
        return found

    def term(self, name: str) -> str:
        (found,) = self.single(name, "reward_formula", ())
        if self.repeated(found):
            raise InputError(f"the {self.kind} {found} is there twice.")
        return found

    def evidence(self, patterns: str | Sequence[str] | None, option: str) -> list[str]:
        if not patterns or patterns in (NONE, (NONE,)):
            return []
        if isinstance(patterns, str):
            return self.single(patterns, option, ())
        return self.named(patterns, option)

    def named(self, patterns: Sequence[str], option: str) -> list[str]:
        chosen = []
        for pattern in patterns:
            if found := self.matches(pattern):
                chosen += found
            elif "," in pattern:
                chosen += self.named([part.strip() for part in pattern.split(",")], option)
            else:
                raise self.missing(pattern, option)
        return chosen

    def matches(self, pattern: str) -> list[str]:
        def spelled(name: str) -> bool:
            return as_typed(pattern) in (as_typed(name), as_typed(short(name)))

        def fits(name: str) -> bool:
            wildcard = pattern.lower().replace("[", "[[]")  # as in obs[*]
            return any(fnmatch.fnmatchcase(x.lower(), wildcard) for x in (name, short(name)))

        if pattern in self.plain:
            return [pattern]
        if "*" in pattern or "?" in pattern:
            return _in_order(list(filter(fits, self.plain)))
        inside = [name for name in self.plain if name.startswith(f"{pattern}/")]
        # The case of a lone letter is its meaning: T and t, R and r.
        found = inside or list(filter(spelled, self.plain))
        found = found or [x for x in self.plain if as_typed(unitless(x)) == as_typed(pattern)]
        if not inside and len(found) > 1:
            raise InputError(f"{pattern} could be any of {listing(found)}.")
        return [x for x in found if inside or len(pattern) > 1 or unitless(short(x)) == pattern]

    def single(self, pattern: str | None, option: str, aliases: Sequence[str]) -> list[str]:
        found = self.usual(aliases) if pattern is None else self.named([pattern], option)
        if pattern is None and any(len(self.plain[name]) > 1 for name in found):
            found = [name for name in found if len(self.plain[name]) > 1]  # R may be a resistance
        if len(found) > 1:
            raise self.ambiguous(found, option)
        return found

    def vector(self, patterns: Sequence[str], option: str, aliases: Sequence[str]) -> list[str]:
        if patterns:
            return self.named(patterns, option)
        families = {alias: found for alias in aliases if (found := self._family(alias, option))}
        if any(len(alias) > 1 for alias in families):
            families = {alias: found for alias, found in families.items() if len(alias) > 1}
        if not families:
            raise self.missing(f"{aliases[1]}_0 or the like" if self.table else aliases[0], option)
        first = next(iter(families.values()))
        if self.table:
            # `action_0, action_1, action_gain` or `obs_0, state_0`: a guess could be wrong.
            numbered = {
                bool(re.fullmatch(r"[a-z]+_?\d+", self.plain[name]))
                if self.plain[name] not in aliases
                else None
                for name in first
            }
            doubtful = aliases is ACTIONS and any(self._words(x)[-1] in DOUBTFUL for x in first)
            if len(families) > 1 or len(numbered) > 1 or (doubtful and len(first) > 1):
                raise self.ambiguous([x for found in families.values() for x in found], option)
        return _in_order(first)

    def _words(self, name: str) -> list[str]:
        return self.plain[name].split("_")

    def _family(self, alias: str, option: str) -> list[str]:
        if not self.table:
            return [name for name in self.plain if plain(name.partition("/")[0]) == alias]
        member = re.compile(rf"{alias}(_?\d+{'|_.+' if len(alias) > 1 else ''})?")
        found = [name for name, text in self.plain.items() if member.fullmatch(text)]
        if alias in ACTIONS:
            found = [x for x in found if not BY_PRODUCT.fullmatch(self.plain[x][len(alias) + 1 :])]
        return self._without_successors(found, alias, option)

    def _without_successors(self, family: list[str], alias: str, option: str) -> list[str]:
        """`obs_x_next` beside `obs_x` is the next row's; `obs_next_stop` alone is a sensor."""

        def stem(name: str) -> str:
            return "_".join(x for x in self._words(name) if x not in (*SUCCESSOR, "t"))

        marked = [name for name in family if SUCCESSOR.intersection(self._words(name))]
        present = {stem(name) for name in family if name not in marked}
        later = [name for name in marked if stem(name) in present or stem(name) == alias]
        kept = [name for name in family if name not in later]
        repeats = {stem(name) for name in later}
        is_partial = later and alias not in repeats and repeats != present
        if is_partial or any(self._words(x)[-1] == "next" or "tp1" in self._words(x) for x in kept):
            raise self.ambiguous(family, option)
        return kept


def _in_order(names: list[str]) -> list[str]:
    """obs_0 to obs_10 go by their numbers; any other names stay as the source has them."""
    parts = [re.fullmatch(r"(.*?)(\d{1,9})", plain(name)) for name in names]
    numbers = {name: int(part[2]) for name, part in zip(names, parts, strict=True) if part}
    if len(numbers) == len(names) and len({part[1] for part in parts if part}) == 1:
        return sorted(names, key=numbers.__getitem__)
    return names
