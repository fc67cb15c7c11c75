"""Files that the user asks for by name."""

from pathlib import Path

from cdt_fast.errors import InputError


def output_path(flag: str, name: str, *endings: str) -> Path:
    """The ending is checked, so that a slip cannot overwrite a policy or a dataset."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in endings or path.is_dir():
        raise InputError(f"{flag} {name}: name a file that ends in {' or '.join(endings)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
