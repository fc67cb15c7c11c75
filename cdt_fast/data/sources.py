"""From what the user names to a dataset."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from cdt_fast.config import within_limits
from cdt_fast.data.cache import cached_store
from cdt_fast.data.store import Chunk, Dataset
from cdt_fast.errors import InputError
from cdt_fast.reporter import SILENT, Reporter

BUILTIN = "builtin:"


def source_name(source: str | Path, env: str | None) -> str:
    """How a source is stated to the user."""
    if str(source).startswith(BUILTIN):
        return f"{source} for {env} (recorded in MuJoCo by cdt_fast, not D4RL)"
    return str(source)


def load_dataset(
    source: str | Path,
    env: str | None = None,
    steps: int | None = None,
    reporter: Reporter = SILENT,
) -> Dataset:
    """Open a file or a built-in set, converting or recording it on first use.

    `env` and `steps` give the task and the size of a built-in set.
    """
    if str(source).startswith(BUILTIN):
        from cdt_fast.data.builtin import load_builtin

        return load_builtin(str(source).removeprefix(BUILTIN), env, steps, reporter)

    from cdt_fast.data.readers.d4rl import read_d4rl

    path = Path(source).expanduser()
    if not path.is_file():
        cause = "this is not a file" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}. A dataset is builtin:medium or a flat D4RL .hdf5 file.")
    # By content: a file can change while its size and date stay the same.
    digest = _digest(path)

    def read_unchanged() -> Iterator[Chunk]:
        yield from read_d4rl(path)
        if _digest(path) != digest:
            raise InputError(f"{path}: the file changed while it was read. Try again.")

    return cached_store(f"file-{digest[:32]}", str(path), read_unchanged)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
