"""Named arrays with a row a step, in memory or read on demand: all steps, or one episode's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cdt_fast.data import readers
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import Columns, choose_columns
from cdt_fast.data.readers.steps import Block, Places, assemble, discrete_actions, record_columns
from cdt_fast.data.store import Chunk
from cdt_fast.errors import InputError
from cdt_fast.fields import leaves

Opener = Callable[[str, Any], Any]  # from a name and a value to something with a shape, to slice


def in_memory(place: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{place} must be an array of numbers with a row a step: {error}"
        ) from None


def read_objects(where: str, content: Any, reading: Reading) -> Iterator[Chunk]:
    """A data frame, a dictionary of arrays, or a list with a dictionary for each episode."""
    if hasattr(content, "columns") and hasattr(content, "items"):
        return read_arrays(
            where, {str(name): x for name, x in content.items()}, reading, table=True
        )
    if isinstance(content, Mapping):
        return read_arrays(where, _named(content), reading)
    if isinstance(content, list | tuple):
        return read_episodes(where, content, reading)
    raise InputError(
        f"{where}: it holds a {type(content).__name__}, not a dictionary of arrays or a list of "
        "episodes."
    )


def read_episodes(where: str, episodes: Iterable[Any], reading: Reading) -> Iterator[Chunk]:
    for number, episode in enumerate(episodes):
        place = f"{where}, episode {number} (from 0)"
        if not isinstance(episode, Mapping):
            raise InputError(f"{place}: it is a {type(episode).__name__}, not a dictionary.")
        yield from read_arrays(place, _named(episode), reading, is_one_episode=True)


def _named(content: Mapping[Any, Any]) -> dict[str, Any]:
    """A list with a dictionary a step, as a rollout loop leaves it, becomes an array a key."""
    named: dict[str, Any] = {}
    for name, value in leaves(content):
        if isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
            steps = [dict(leaves(step)) for step in value]
            named |= {f"{name}/{key}": [step.get(key) for step in steps] for key in steps[0]}
        else:
            named[name] = value
    return named


def read_arrays(
    where: str,
    named: Mapping[str, Any],
    reading: Reading,
    is_one_episode: bool = False,
    opener: Opener = in_memory,
    table: bool = False,
) -> Iterator[Chunk]:
    columns = choose_columns(where, list(named), reading.layout, table, is_one_episode)
    arrays = {name: opener(f"{where}: {name}", named[name]) for name in columns.used}
    _check_kinds(where, arrays, columns, reading)

    steps = arrays[columns.reward].shape[0]
    for name, array in arrays.items():
        # An episode may come with the observation that followed its last action.
        spare = is_one_episode and name in columns.observations
        if array.shape[0] not in (steps, steps + spare):
            lengths = ", ".join(f"{name} {x.shape[0]:,}" for name, x in arrays.items())
            raise InputError(
                f"{where}: the arrays differ in length ({lengths}). Each needs a row a step."
            )
    if not steps:
        return
    widths = {name: (*array.shape, 1)[1] for name, array in arrays.items()}
    record_columns(where, reading, columns, widths, steps)

    def blocks() -> Iterator[Block]:
        size = max(readers.CHUNK_NUMBERS // sum(widths.values()), 1)
        for start in range(0, steps, size):
            end = min(start + size, steps)
            yield {name: x[start:end].reshape(end - start, -1) for name, x in arrays.items()}
            reading.progress(end, steps)

    yield from assemble(blocks(), columns, reading, Places(where), is_one_episode)


def _check_kinds(where: str, arrays: dict[str, Any], columns: Columns, reading: Reading) -> None:
    for name, array in arrays.items():
        kinds = "fiubSUO" if name == columns.episode else "fiub"
        if array.dtype.kind not in kinds or not array.shape:
            raise InputError(f"{where}: {name} must be an array of numbers with a row a step.")
        is_vector = name in columns.observations or name in columns.actions
        if len(array.shape) > 2 or not (is_vector or array.shape[1:] in ((), (1,))):
            wanted = "(steps, columns); images are not supported" if is_vector else "(steps,)"
            advice = " Choose the others with --observation-columns." if "/" in name else ""
            raise InputError(
                f"{where}: {name} has shape {array.shape}. It must be {wanted}.{advice}"
            )
    for name in columns.actions:
        if arrays[name].dtype.kind != "f" and not reading.layout.continuous_actions:
            raise discrete_actions(where, f"of type {arrays[name].dtype}")
