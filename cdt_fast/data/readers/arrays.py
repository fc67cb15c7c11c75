"""Named arrays with a row a step, in memory or read on demand: all steps, or one episode's."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cdt_fast.data import readers
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import Columns, choose_columns, successors
from cdt_fast.data.readers.names import plain
from cdt_fast.data.readers.offsets import WithoutClosingRows, ends_from_offsets
from cdt_fast.data.readers.row_metadata import SourceLocation
from cdt_fast.data.readers.steps import Block, assemble, record_columns
from cdt_fast.data.readers.text_values import HEAD_ROWS, unit_rows
from cdt_fast.data.store import Chunk
from cdt_fast.envs.fields import leaves
from cdt_fast.errors import InputError

Opener = Callable[[str, Any], Any]  # from a name and a value to something with a shape, to slice
NOTHING = "NoneType", "NAType"


def in_memory(place: str, value: Any) -> np.ndarray:
    try:
        has_masks = isinstance(value, list | tuple) and any(
            issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, value))
        )
        array = np.ma.stack(value) if has_masks else value
        return array if np.ma.is_masked(array) else np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{place} must be an array of numbers with a row a step: {error}"
        ) from None


def read_objects(where: str, content: Any, reading: Reading) -> Iterator[Chunk]:
    """A data frame, a dictionary of arrays, or a list with a dictionary for each episode."""
    if hasattr(content, "columns") and hasattr(content, "items"):
        levels = [x for x in content.index.names if x is not None and x not in content.columns]
        content = content.reset_index(levels) if levels else content
        names = list(map(str, content.columns))  # with any repeats
        named, table = {str(name): x for name, x in content.items()}, True
    elif isinstance(content, Mapping):
        named, table = _named(content), False
        names = list(named)
    elif isinstance(content, list | tuple):
        return _read_each(where, content, reading)
    else:
        raise InputError(
            f"{where}: it holds a {type(content).__name__}, not a dictionary of arrays or a list "
            "of episodes."
        )
    columns = choose_columns(where, names, reading.layout, table, _widths(where, named, in_memory))
    if _has_an_entry_an_episode(named, columns, table):
        cells = zip(*(named[name] for name in columns.used), strict=True)
        rows = (dict(zip(columns.used, row, strict=True)) for row in cells)
        return read_rows(where, rows, columns, reading, table)
    units = 0
    if table:
        units = unit_rows({x: list(named[x].iloc[:HEAD_ROWS]) for x in columns.used}, columns)
        named = {name: x.iloc[units:] for name, x in named.items()}
        reading.count("unit_rows", units)
    return read_arrays(where, named, reading, table=table, first_row=units)


def _widths(where: str, named: Mapping[str, Any], opener: Opener) -> Callable[[str], int]:
    def width(name: str) -> int:
        array = opener(f"{where}: {name}", named[name])
        is_of_lists = array.dtype.kind == "O" and array.shape[1:] == () and array.size
        return np.size(array.flat[0]) if is_of_lists else _width(array)

    return width


def read_rows(
    where: str, rows: Iterable[dict[str, Any]], columns: Columns, reading: Reading, table: bool
) -> Iterator[Chunk]:
    """Each row has an episode's arrays. With an episode column it may be a piece, as a file may."""
    reading.meta.parts_are = "files" if columns.episode else "episodes"
    for number, row in enumerate(rows):
        place = f"{where}, row {number} (from 0)"
        steps = in_memory(place, row[columns.reward]).shape[:1]
        labels = {name: in_memory(place, row[name]) for name in columns.labels}
        labels = {name: np.full(steps, x) for name, x in labels.items() if not x.shape}
        yield from read_arrays(place, row | labels, reading, True, table=table)


def read_episodes(where: str, episodes: Iterable[Any], reading: Reading) -> Iterator[Chunk]:
    """From a format whose episodes are beyond doubt."""
    reading.flags_end_episodes = False
    return _read_each(where, episodes, reading)


def _read_each(where: str, episodes: Iterable[Any], reading: Reading) -> Iterator[Chunk]:
    reading.meta.parts_are = "episodes"
    for number, episode in enumerate(episodes):
        place = f"{where}, episode {number} (from 0)"
        if not isinstance(episode, Mapping):
            raise InputError(f"{place}: it is a {type(episode).__name__}, not a dictionary.")
        yield from read_arrays(place, _named(episode), reading, True)


def _named(content: Mapping[Any, Any]) -> dict[str, Any]:
    """A list with a dictionary a step, as a rollout loop leaves it, becomes an array a key."""
    named: dict[str, Any] = {}
    for name, value in leaves(content):
        if isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
            steps = [dict(leaves(step)) for step in value]
            keys = dict.fromkeys(key for step in steps for key in step)
            named |= {f"{name}/{key}": [step.get(key) for step in steps] for key in keys}
        else:
            named[name] = value
    return named


def _has_an_entry_an_episode(named: Mapping[str, Any], columns: Columns, table: bool) -> bool:
    """Arrays of one length in a list might instead be the steps of parallel runs."""
    rewards = named[columns.reward]
    if isinstance(rewards, list | tuple) or str(getattr(rewards, "dtype", "")) == "object":
        with contextlib.suppress(TypeError, ValueError, LookupError, StopIteration):
            lengths = {len(np.asarray(x)) for x in rewards}
            is_nested = table and any(np.ndim(next(iter(named[x]))[0]) for x in columns.values)
            is_even = len({len(named[name]) for name in columns.used}) == 1
            return is_even and (len(lengths) > 1 or (is_nested and lengths != {1}))
    return False


def read_arrays(
    where: str,
    named: Mapping[str, Any],
    reading: Reading,
    is_one_episode: bool = False,
    opener: Opener = in_memory,
    table: bool = False,
    first_row: int = 0,
) -> Iterator[Chunk]:
    layout, location = reading.layout, SourceLocation(where).after(first_row)
    columns = choose_columns(where, list(named), layout, table, _widths(where, named, opener))
    if not (reading.flags_end_episodes or layout.end_flags):
        columns = columns._replace(flags=[], outcomes=columns.flags + columns.outcomes)
    arrays = {name: opener(f"{where}: {name}", named[name]) for name in columns.values}
    arrays = {name: _from_text(x, name, columns, reading, location) for name, x in arrays.items()}
    _check_kinds(where, arrays, columns)
    # A formula's columns may be observed ones, which can have a row more than there are steps.
    steps = arrays[columns.actions[0] if columns.formula else columns.reward].shape[0]
    observed = columns.observations + (columns.terms if columns.formula else [])

    evidence = dict(arrays)
    for name in set(columns.used + columns.offsets).difference(arrays):
        is_optional = is_one_episode or columns.is_hint(name) or name not in columns.used
        with contextlib.suppress(*[InputError] * (is_optional and name not in columns.chosen)):
            array = opener(f"{where}: {name}", named[name])
            if name not in (*columns.labels, *columns.instant):
                array = _from_text(array, name, columns, reading, location)
            evidence[name] = _as_ticks(array) if name in columns.clocks else array
            is_flag = name in columns.flags + columns.outcomes
            if is_one_episode and is_flag and array.shape == () and array.dtype.kind in "fiub":
                evidence[name] = (np.arange(steps) == steps - 1) & bool(array[()])
    listed = None if is_one_episode else ends_from_offsets(where, evidence, columns, steps)
    if listed is not None:
        reading.meta.lists_every_end, evidence[listed.name] = listed.name, listed.ends
        columns = columns.without([listed.name])
        columns = columns._replace(flags=[*columns.flags, listed.name])
    columns = _without_namesakes(columns, evidence, steps, is_one_episode or listed is not None)
    evidence = {name: evidence[name] for name in columns.used if name not in arrays}
    _check_kinds(where, evidence, columns)
    arrays |= evidence

    later = {} if table else _next_observations(location, named, opener, columns, arrays, reading)
    for name, array in arrays.items():
        # An episode may come with the observation that followed its last action.
        spare = array.shape[0] - steps if name in observed else 0
        if spare > 0 and listed is not None and spare == listed.ends.sum():
            arrays[name] = WithoutClosingRows(array, listed.ends)
            later[name] = WithoutClosingRows(array, listed.ends, 1)
        elif is_one_episode and spare == 1:
            later[name] = array[1 : steps + 1]
        elif array.shape[0] != steps:
            lengths = ", ".join(f"{name} {x.shape[0]:,}" for name, x in arrays.items())
            advice = " If episodes have a closing observation, add an array episode_lengths."
            raise InputError(
                f"{where}: the arrays differ in length ({lengths}). Each needs a row a step."
                + advice * (spare > 0 and not is_one_episode)
            )
    if not steps:
        return
    widths = {name: _width(array) for name, array in arrays.items()}
    columns = record_columns(where, reading, list(named), columns, widths, steps)

    def blocks() -> Iterator[Block]:
        size = max(readers.CHUNK_NUMBERS // sum(widths.values()), 1)
        for start in range(0, steps, size):
            end = min(start + size, steps)
            block = {name: x[start:end].reshape(end - start, -1) for name, x in arrays.items()}
            if later.keys() >= set(columns.observations):
                pairs = ((block[name], later[name][start:end]) for name in columns.observations)
                reading.meta.successors.add(reading.meta.rows, pairs)
            yield block
            reading.progress(end, steps)

    yield from assemble(blocks(), columns, reading, location)


def _next_observations(
    location: SourceLocation,
    named: Mapping[str, Any],
    opener: Opener,
    columns: Columns,
    arrays: dict[str, Any],
    reading: Reading,
) -> dict[str, Any]:
    """Arrays such as `next_observations`, under the names of those that they follow."""
    found = {}
    for name in columns.observations:
        if other := successors(tuple(named)).get(plain(name)):
            with contextlib.suppress(InputError):  # the steps do not need it
                array = opener(f"{location.where}: {other}", named[other])
                if reading.categorical.has_words(name) and array.shape == arrays[name].shape:
                    array = _from_text(array, name, columns, reading, location)
                if array.shape == arrays[name].shape and array.dtype.kind in "fiub":
                    found[name] = array
    return found


def _width(array: Any) -> int:
    return math.prod(array.shape[1:])


def _without_namesakes(
    columns: Columns, arrays: Mapping[str, Any], steps: int, are_listed: bool
) -> Columns:
    """An array with a usual name may be about whole episodes, or be something else."""

    def is_evidence(name: str) -> bool:
        array = arrays.get(name)
        if array is None or not array.shape:
            return False
        if array.shape[0] != steps:  # a flag of another length is a fault, unless ends are listed
            return not are_listed and name in columns.numbers and name not in columns.values
        kinds = "fiubmM" if name in columns.clocks else "fiubmMSUO"
        kinds = "fiub" if name in columns.outcomes else kinds
        is_loose = name in (*columns.clocks, *columns.workers, *columns.outcomes)
        return not is_loose or (array.dtype.kind in kinds and _width(array) == 1)

    return columns.without([x for x in columns.used if not (x in columns.chosen or is_evidence(x))])


def _as_ticks(array: Any) -> Any:
    """Dates that a data frame holds as text or objects."""
    if type(array) is not np.ndarray or array.dtype.kind not in "OU" or not array.shape:
        return array
    with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
        return array.astype("datetime64[us]")  # it warns as it turns a time zone into UTC
    return array


def _as_numbers(array: np.ndarray) -> np.ndarray:
    """Objects, as a data frame's columns may hold. What is not a number is left."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        cells = np.ravel(array).tolist()
        numbers = np.array([np.nan if type(x).__name__ in NOTHING else x for x in cells])
        numbers = numbers if numbers.dtype.kind in "iub" else numbers.astype(np.float64)
        return numbers.reshape(*array.shape, *numbers.shape[1:])
    return array


def _from_text(
    array: Any, name: str, columns: Columns, reading: Reading, location: SourceLocation
) -> Any:
    """An array that has text in it is read as a file's column would be."""
    has_words, kind = reading.categorical.has_words(name), array.dtype.kind
    if (has_words or kind in "OSTU") and array.shape and columns.role(name):
        array = array[:] if kind in "SU" else array[:].astype(object)  # a file's is read only now
        array = np.where(array.mask, None, array.data) if np.ma.is_masked(array) else array
    elif type(array) is not np.ndarray or kind not in "OU" or not array.shape:
        return array
    kinds = set(map(type, array.ravel())) if array.dtype.kind == "O" else {str}
    if not any(issubclass(x, str | bytes) for x in kinds):
        array = _as_numbers(array)
        if not has_words or array.dtype.kind == "O":
            return array
    from cdt_fast.data.readers import cells  # it needs Arrow, which is slow to import

    text, layout, is_value = cells.as_text(array.ravel()), reading.layout, name in columns.values
    text = cells.without_nones(
        cells.coded(text, name, range(len(array)), columns, location, reading)
    )
    try:
        return cells.to_numpy(cells.numbers_of(text, layout, is_value)).reshape(array.shape)
    except ValueError:
        if name not in columns.numbers:
            return array
        index, cause = cells.first_fault(text, layout, name, columns)
        raise location.fault(index // _width(array), name, cause) from None


def _check_kinds(where: str, arrays: dict[str, Any], columns: Columns) -> None:
    for name, array in arrays.items():
        is_free = name in columns.labels + columns.instant and name not in columns.values
        kinds = "fiubmMSUO" if is_free else "fiub"
        kinds += "mM" if name in columns.clocks and name not in columns.values else ""
        if array.shape and array.dtype.kind not in kinds and type(array) is np.ndarray:
            arrays[name] = array = _as_numbers(array)
        if array.dtype.kind not in kinds or not array.shape:
            raise InputError(f"{where}: {name} must be an array of numbers with a row a step.")
        is_vector = name in columns.observations or name in columns.actions
        is_vector |= columns.formula is not None and name in columns.terms
        # An axis of one, as a single vectorised environment leaves, changes nothing.
        if sum(size != 1 for size in array.shape[1:]) > is_vector:
            wanted = "(steps, columns); images are not supported" if is_vector else "(steps,)"
            advice = " Choose the others with --observation-columns." if "/" in name else ""
            if _width(arrays.get(columns.reward, array)) > 1:
                advice = " Put parallel runs, or episodes, one after another along the first axis."
            raise InputError(
                f"{where}: {name} has shape {array.shape}. It must be {wanted}.{advice}"
            )
