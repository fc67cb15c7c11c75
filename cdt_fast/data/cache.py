"""Stores are made under a lock, and appear whole or not at all. A damaged one is made again."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from cdt_fast.data.store import Chunk, DamagedStoreError, Dataset, open_store
from cdt_fast.data.writer import Review, write_store
from cdt_fast.errors import InputError
from cdt_fast.files import naming


def cache_folder() -> Path:
    if chosen := os.environ.get("CDT_FAST_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs  # here, so that tests and benchmarks run on a GPU server without it

    return platformdirs.user_cache_path("cdt_fast")


def scratch_folder() -> Path:
    """Not the system's, which is often small or in memory."""
    folder = cache_folder() / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def check_room(source: str, size: int) -> None:
    """Refuses at once a store of `size` bytes that the cache could not take."""
    # Asking would cost a source of many small episodes more than trying.
    if size > 1 << 24 and size > (room := shutil.disk_usage(scratch_folder()).free):
        raise InputError(
            f"{source}: its store needs {size / 1e9:,.1f} GB of disk space in {cache_folder()}, "
            f"and {room / 1e9:,.1f} GB are free. Make room, or set CDT_FAST_CACHE to a folder on a "
            "larger disk."
        )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def temporary_store(
    source: str, chunks: Iterable[Chunk], facts: Mapping[str, Any], review: Review | None = None
) -> Dataset:
    """Its files are unlinked at once, and last as long as they are mapped."""
    with tempfile.TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True) as folder:
        write_store(Path(folder), source, chunks, facts, review)
        return open_store(Path(folder), source)


def cached_store(
    key: str,
    source: str,
    read: Callable[[], Iterable[Chunk]],
    facts: Mapping[str, Any] | None = None,
    review: Review | None = None,
) -> Dataset:
    """`key` must change whenever what `read` yields would. `read` may add to `facts`."""
    folder = cache_folder() / "stores" / key
    with contextlib.suppress(DamagedStoreError):  # or not there yet
        return open_store(folder, source)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{key}.lock")):
        with contextlib.suppress(DamagedStoreError):  # another process may have made it meanwhile
            return open_store(folder, source)
        partial = folder.with_name(f"{key}.partial")
        for stale in (folder, partial):  # damaged, or left by a process that was killed
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            with naming(folder.parent):
                write_store(partial, source, read(), facts, review)
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return open_store(folder, source)
