"""From timestamps, as people write them, to seconds."""

import contextlib
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cdt_fast.data.readers.cells import as_text, is_text, readings

DATE_ORDERS = "dmy", "mdy", "ymd"
MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
STAMP = (
    r"^\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    r"(?:(?P<a>\d{1,4}|[a-z]{3})[a-z]*[-/. ]+(?P<b>\d\d?|[a-z]{3})[a-z]*[-/., ]+(?P<c>\d{1,4}))?"
    r"(?:(?:^|[t_, ]+)(?P<hour>\d{1,4}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"[\s\pZ]*(?:(?P<half>[ap])\.?m\.?)? *[a-z]{0,5}"
    r"(?:(?P<sign>[-+])(?P<east>\d\d?):?(?P<east_minutes>\d\d)?)?)?\s*$"
)
COMPACT = r"^(\d{4})(\d\d)(\d\d)[t _]?(\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"
Kind = Literal["dates", "times of day", "numbers"]


class Times(NamedTuple):
    seconds: np.ndarray  # [rows, 3], by each of DATE_ORDERS, and NaN where that fails
    kind: Kind  # numbers keep their own unit


def times_of(cells: Any, comma: bool) -> Times:
    """`cells` is an array of Arrow's or NumPy's."""
    if isinstance(cells, np.ndarray):
        cells = cells.reshape(-1)
        if cells.dtype.kind in "mM":
            cells = cells.astype(f"{cells.dtype.kind}8[us]")
        cells = as_text(cells) if cells.dtype.kind in "OSU" else pa.array(cells)
    if is_text(cells.type):
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:1].cast(kind)  # failing is slow
                return times_of(cells.cast(kind), comma)
        numbers = readings(cells, comma)
        if 2 * numbers.null_count > len(cells):
            stamps = _from_text(cells)
            if np.isfinite(stamps.seconds).any(1).sum() >= len(cells) - numbers.null_count:
                return stamps
        cells = numbers
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        zone = getattr(cells.type, "tz", None)
        return _alike(_seconds(cells, pa.timestamp("us", zone)), "dates")
    if pa.types.is_time(cells.type):
        return _alike(_seconds(cells, pa.time64("us")), "times of day")
    if pa.types.is_duration(cells.type):
        return _alike(_seconds(cells, pa.duration("us")), "numbers")
    is_number = pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type)
    return _from_numbers(_floats(cells) if is_number else np.full(len(cells), np.nan))


def _alike(seconds: np.ndarray, kind: Kind) -> Times:
    return Times(np.broadcast_to(seconds[:, None], (len(seconds), len(DATE_ORDERS))), kind)


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _seconds(cells: pa.Array, kind: pa.DataType) -> np.ndarray:
    return _floats(cells.cast(kind, safe=False).cast(pa.int64())) / 1e6


def _from_numbers(numbers: np.ndarray) -> Times:
    """20240301080000 is a date, of whose digits the distance means nothing."""
    numbers = np.where(np.abs(numbers) < 1e30, numbers, np.nan)
    known = numbers[np.isfinite(numbers)]
    for scale in (1, 1e2, 1e4, 1e6):
        if len(known) and 1.9e13 < known.min() * scale <= known.max() * scale < 2.1e13:
            month, day, hour, minute, second = (
                numbers * scale // 100**i % 100 for i in range(4, -1, -1)
            )
            seconds = _midnight(numbers * scale // 1e10, month, day)
            seconds += 3_600 * hour + 60 * minute + second + numbers * scale % 1
            is_date = np.isfinite(seconds) & (hour < 24) & (minute < 60) & (second < 60)
            if is_date.sum() == len(known):
                return _alike(seconds, "dates")
    return _alike(numbers, "numbers")


def _midnight(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    year = np.where(year < 100, year + 2_000, year)
    months = np.nan_to_num((year - 1_970) * 12 + month - 1).astype(np.int64)
    first, following = ((months + i).astype("M8[M]").astype("M8[D]").astype(float) for i in (0, 1))
    exists = (year > 0) & (month >= 1) & (month <= 12) & (day >= 1) & (first + day <= following)
    return np.where(exists, (first + day - 1) * 86_400, np.nan)


def _from_text(cells: pa.Array) -> Times:
    found = pc.extract_regex(pc.replace_substring_regex(pc.ascii_lower(cells), *COMPACT), STAMP)
    text = {field.name: pc.struct_field(found, field.name) for field in found.type}

    def number(name: str) -> np.ndarray:
        digits = pc.replace_substring(text[name], ",", ".")
        return _floats(pc.if_else(pc.greater_equal(digits, "0"), digits, None))

    def has(name: str, value: str) -> np.ndarray:
        return pc.equal(text[name], value).fill_null(False).to_numpy(zero_copy_only=False)

    named = {x: _floats(pc.index_in(text[x], pa.array(MONTHS))) + 1 for x in "ab"}
    text |= {x: pc.if_else(pc.ascii_is_decimal(text[x]), text[x], None) for x in "ab"}
    a, b, c = np.fmax(number("a"), named["a"]), np.fmax(number("b"), named["b"]), number("c")
    hour, sign = number("hour"), np.where(has("sign", "-"), -1, 1)
    hour = np.where(has("half", ""), hour, hour % 12 + 12 * has("half", "p"))
    minutes = 60 * hour + number("minute")
    minutes -= sign * (60 * np.nan_to_num(number("east")) + np.nan_to_num(number("east_minutes")))
    clock = 60 * minutes + np.nan_to_num(number("second"))
    if np.isfinite(clock).sum() > 2 * np.isfinite(c).sum():
        return _alike(np.where(np.isnan(c), clock, np.nan), "times of day")

    dmy, mdy, ymd = _midnight(c, b, a), _midnight(c, a, b), _midnight(a, b, c)
    # A year of four digits in front, or a month's name, leaves no choice.
    dmy, mdy = np.where(np.isnan(named["a"]), dmy, mdy), np.where(np.isnan(named["b"]), mdy, dmy)
    days = np.stack([np.where(a > 99, ymd, dmy), np.where(a > 99, ymd, mdy), ymd], 1)
    days[hour > 24] = np.nan
    return Times(np.round((days + np.nan_to_num(clock)[:, None]) * 1e6) / 1e6, "dates")
