"""When two spellings are one name."""

import functools
import re
import unicodedata


@functools.lru_cache(1 << 14)
def plain(name: str) -> str:
    """`Obs 0`, `obs[0]` and `OBS_0` are one name. A sign, a prime or `t+1` makes another."""
    text = re.sub(r"(?<![a-z])t\s*\+\s*1|['\u2032]\s*$", " tp1", name.lower())
    text = re.sub(r"^\s*[-−–]", "minus ", text)
    return re.sub(r"[\W_]+", "_", text).strip("_")


def by_number(name: object) -> str:
    """A key for sorting, by which day2 comes before day10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def as_typed(name: str) -> str:
    """Without case, spacing and brackets. Every sign stays, since `-cost` is not `cost`."""
    return re.sub(r"[\s_()\[\]°]+", " ", unicodedata.normalize("NFC", name).lower()).strip()


def unitless(name: str) -> str:
    """`Temp` of `Temp (°C)` or `Temp [°C]`. A number in brackets is an index, and stays."""
    return re.sub(r"(?<=\S)\s*(\((?!\d+\)).*\)|\[(?!\d+\]).*\]|\uff08.*\uff09)$", "", name)
