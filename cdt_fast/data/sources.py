"""From what the user names to a dataset."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cdt_fast.config import Layout, Source
from cdt_fast.config.record import IN_MEMORY
from cdt_fast.data import d4rl, readers
from cdt_fast.data.builtin import builtin_name, load_builtin
from cdt_fast.data.cache import cached_store, file_digest, temporary_store
from cdt_fast.data.formats import files_of, read_path
from cdt_fast.data.joining import joined
from cdt_fast.data.readers import Reading, minari
from cdt_fast.data.readers.arrays import read_objects
from cdt_fast.data.readers.categorical import Key, ReadAgain
from cdt_fast.data.readers.review import SourceReview
from cdt_fast.data.store import Chunk, Dataset
from cdt_fast.envs.tasks import PAPER_TASKS
from cdt_fast.errors import InputError
from cdt_fast.reporter import SILENT, Reporter

NAMED = str, os.PathLike, Dataset


def _source_id(source: Source) -> str:
    """The source as the user named it."""
    if isinstance(source, Dataset):
        return source.source
    return os.fspath(source) if isinstance(source, str | os.PathLike) else IN_MEMORY


def _listed(source: Source) -> list[Source]:
    """The sources that `source` stands for. A list of dictionaries is one, of episodes."""
    if isinstance(source, list | tuple) and any(isinstance(x, NAMED) for x in source):
        return [inner for part in source for inner in _listed(part)]
    return [source]


def _is_read(source: Source) -> bool:
    return isinstance(source, Dataset) or _is_builtin(source)


def _is_builtin(source: Source) -> bool:
    return isinstance(source, str) and source.startswith("builtin:")


def takes_flags(source: Source) -> bool:
    """Whether any of it has yet to be read."""
    return not all(map(_is_read, _listed(source)))


def source_name(source: Source, env: str | None) -> str:
    """How a source is stated to the user."""
    return " + ".join(
        builtin_name(str(x), env) if _is_builtin(x) else _source_id(x) for x in _listed(source)
    )


def load_dataset(
    source: Source,
    env: str | None = None,
    steps: int | None = None,
    reporter: Reporter = SILENT,
    **layout: Any,
) -> Dataset:
    """Open a dataset, downloading, recording or converting it on first use.

    `source` is what `--dataset` takes, or a dictionary of arrays, or a list with one an episode.
    A list of paths, ids or loaded datasets gives one dataset, with the episodes of each in turn.
    `env` and `steps` are a built-in set's task and size. `layout` takes the fields of `Layout`.
    """
    asked, sources = Layout(**layout), _listed(source)
    # Each flag goes to the sources that can take it. If none can, the first says so.
    has_files, has_builtin = takes_flags(source), any(map(_is_builtin, sources))
    parts = []
    for one in sources:
        own = Layout() if has_files and _is_read(one) else asked
        size = None if has_builtin and not _is_builtin(one) else steps
        data, holds_words = None, dict[Key, bool]()
        while data is None:  # a column changes its kind at most twice
            with contextlib.suppress(ReadAgain):
                data = _load(one, env, size, Reading(own, reporter, holds_words=holds_words))
        origin = data.origin or {"dataset": _source_id(one), "layout": asked.stated()}
        parts.append(dataclasses.replace(data, origin=origin))
    if len(parts) == 1:
        return parts[0]

    names = [x for part in parts for x in _listed(part.origin["dataset"])]
    is_kept = IN_MEMORY not in names and not callable(asked.reward_formula)
    flags = asked.stated() or parts[0].origin["layout"]
    data = joined(
        parts, " + ".join(x.source for x in parts), "continuous_actions" in flags, is_kept
    )
    return dataclasses.replace(data, origin={"dataset": names, "layout": flags})


def _load(source: Source, env: str | None, steps: int | None, reading: Reading) -> Dataset:
    reporter = reading.reporter
    scheme, _, name = source.partition(":") if isinstance(source, str) else ("", "", "")
    if _is_read(source) and reading.layout != Layout():
        raise InputError(
            f"{_source_id(source)} is already read, so it takes no column or end flags."
        )
    if steps is not None and not (name and scheme == "builtin"):
        raise InputError(
            f"--dataset-steps sets the size of built-in data, and {_source_id(source)} is always "
            "read whole. Leave it out; --steps sets the length of training."
        )
    if isinstance(source, Dataset):
        return source
    if name and scheme == "builtin":
        return load_builtin(name, env, steps, reporter)

    with contextlib.closing(reading.meta):
        if not isinstance(source, str | os.PathLike):
            chunks = read_objects(IN_MEMORY, source, reading)
            review = SourceReview(IN_MEMORY, reading)
            return temporary_store(IN_MEMORY, chunks, reading.facts, review)
        if name and scheme == "d4rl":
            return _load_d4rl(d4rl.canonical(name), reading)
        if name and scheme == "minari":
            return _load_path(minari.find(name, reporter), str(source), reading)
        path = Path(source).expanduser()
        return _load_path(path, str(path), reading)


def _cached(
    content: Any, source: str, read: Callable[[], Iterator[Chunk]], reading: Reading
) -> Dataset:
    if callable(reading.layout.reward_formula):  # nothing tells when a function would change
        return temporary_store(source, read(), reading.facts, SourceReview(source, reading))
    recipe = json.dumps([readers.VERSION, content, dataclasses.asdict(reading.layout)])
    key = f"file-{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
    return cached_store(key, source, read, reading.facts, SourceReview(source, reading))


def _load_path(path: Path, source: str, reading: Reading) -> Dataset:
    def content() -> list[Any]:
        """By hash: a file can change while its size and date stay the same."""
        return [(str(file.relative_to(path)), file_digest(file)) for file in files_of(path)]

    def read_unchanged() -> Iterator[Chunk]:
        yield from read_path(path, reading)
        if content() != before:
            raise InputError(f"{path}: it changed while it was read. Try again.")

    before = content()
    return _cached(before, source, read_unchanged, reading)


def _load_d4rl(name: str, reading: Reading) -> Dataset:
    def read() -> Iterator[Chunk]:
        return read_path(d4rl.fetch(name, reading.reporter), reading)

    reading.facts["task"] = {"env_id": PAPER_TASKS[name.split("-")[0]].env_id}
    # These files are known by their hash, and the paper takes them as they are.
    reading.layout = dataclasses.replace(reading.layout, one_step_episodes=True, keep_extremes=True)
    return _cached([name, d4rl.FILES[name].sha256], f"d4rl:{name}", read, reading)
