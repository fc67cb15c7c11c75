"""What all readers share: from blocks of named columns to checked chunks, and the row metadata."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cdt_fast.config import Layout
from cdt_fast.data.cache import check_room
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import ACTIONS, OBSERVATIONS, Columns, short
from cdt_fast.data.readers.episodes import no_ends
from cdt_fast.data.readers.names import plain
from cdt_fast.data.readers.row_metadata import Role, RowMetadata, SourceLocation
from cdt_fast.data.readers.text_values import IMPUTE
from cdt_fast.data.store import Chunk
from cdt_fast.data.writer import MAX_MAGNITUDE, check_size
from cdt_fast.errors import InputError

# Each column is [rows, width], and masked where it has no value. A time column may be Arrow's.
Block = Mapping[str, Any]
MISSING = "the value is missing. Fill it in, or remove that episode."
_BLANK = -(2**63)  # the code of an empty label


def record_columns(
    where: str,
    reading: Reading,
    names: Sequence[str],
    columns: Columns,
    widths: Mapping[str, int],
    steps: int = 0,
) -> Columns:
    """Refuses sizes past the limits, and notes the columns. Returns them in the source's order."""
    terms = [] if callable(reading.layout.reward_formula) else columns.terms
    evidence = *columns.flags, *columns.starts, *columns.labels, *columns.clocks, *columns.instant
    for name in (*terms, *evidence):
        if widths[name] != 1:
            raise InputError(f"{where}: {name} has {widths[name]} numbers a step; it needs one.")
    told = columns.flags or columns.starts or columns.episode or columns.step or columns.workers
    if (
        not (told or columns.instant or reading.layout.episode_steps)
        and reading.meta.parts_are == "one file"
    ):
        raise no_ends(where, names)
    vectors = {"observation": columns.observations, "action": columns.actions}
    sizes = [sum(widths[name] for name in found) for found in vectors.values()]
    check_size(where, steps, *sizes)
    check_room(where, 4 * steps * (sum(sizes) + 2))
    reading.record(where, "observation_and_action_sizes", sizes)
    for role, found in vectors.items():
        earlier = {name: i for i, (name, _) in enumerate(reading.facts.get(f"{role}_fields", ()))}
        vectors[role] = found = sorted(found, key=lambda name: earlier.get(short(name), 0))
        unnamed = len(found) == 1 and plain(found[0]) in (*OBSERVATIONS, *ACTIONS)
        fields = [] if unnamed else [[short(name), widths[name]] for name in found]
        reading.record(where, f"{role}_fields", fields)
    columns = columns._replace(observations=vectors["observation"], actions=vectors["action"])
    if columns.formula is not None:
        used_by = {key: widths[name] for key, name in columns.formula.columns.items()}
        reading.record(where, "widths_in_the_formula", used_by)
    if reading.layout.continuous_actions:
        reading.facts["action_levels"] = [[]] * sizes[1]
    if not reading.value_names:
        for name, place in columns.categorical:
            if (place or 0) >= widths[name]:
                raise InputError(
                    f"{where}: --categorical-columns names {name}[{place}], but {name} has "
                    f"{widths[name]} column(s), counted from 0."
                )
        reading.categorical.note(columns, widths)
        used = set(columns.used)
        reading.value_names = [
            column_name(name, i, widths[name])
            for name in (*columns.observations, *columns.actions)
            for i in range(widths[name])
        ]
        reading.facts["reward_column"] = reward = _reward_name(columns, reading.layout)
        reading.value_names.append(reward if columns.formula else columns.reward)
        reading.formula = columns.formula
        reading.facts["unused_columns"] = [name for name in names if name and name not in used]
    return columns


def assemble(
    blocks: Iterable[Block], columns: Columns, reading: Reading, location: SourceLocation
) -> Iterator[Chunk]:
    """One part of the source. A bad reading that is to be mended is NaN in its chunks."""
    meta, start, imputes = reading.meta, 0, reading.layout.missing != "refuse"
    meta.begin_part(location)
    for block in blocks:
        rows, closing = len(block[columns.reward]), None
        if not rows:
            continue
        values = [_joined(block, x) for x in (columns.observations, columns.actions)]
        values += [_filled(block[name]) for name in columns.terms]
        if not all(map(_is_sound, values)):
            # No action and no reward: if an episode ends there, it is only its last observation.
            closing = np.isnan(values[1]).all(1) & (imputes or not columns.instant)
            closing &= columns.formula is not None or np.nan_to_num(values[2][:, 0]) == 0
            if not (imputes or all(_is_sound(x[~closing]) for x in values)):
                raise _first_bad_value(block, columns, reading, location, start, closing)
            values = [np.where(_is_sound_at(x), x, np.nan) for x in values]
            meta.write("closing", columns.actions[0], closing)
        _check_ids(block, columns, reading, location, start)
        observations, actions, rewards = values[:3]
        if columns.formula is not None:
            for key, term in zip(columns.formula.columns, values[2:], strict=True):
                meta.write("term", key, term.astype(np.float64), key)
            rewards = np.zeros((rows, 1), np.float32)
        elif reading.layout.cost_column is not None:
            rewards = -rewards if rewards.dtype.kind == "f" else 0 - rewards.astype(np.float64)
        reading.rounding.add([observations, actions, rewards])
        _note_evidence(block, columns, meta, location, start, closing)
        if columns.instant:
            _note_times(block, columns.instant, reading, location, start)
        meta.rows += rows
        start += rows
        yield Chunk(observations, actions, rewards[:, 0])


def column_name(name: str, index: int, width: int) -> str:
    return name if width == 1 else f"{name} column {index}"


def _reward_name(columns: Columns, layout: Layout) -> str:
    if layout.reward_formula is not None:
        return layout.stated()["reward_formula"]
    return "minus " * (layout.cost_column is not None) + columns.reward


def _is_sound_at(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.abs(values, dtype=np.float64) <= MAX_MAGNITUDE


def _filled(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64).filled(np.nan) if np.ma.isMaskedArray(values) else values  # type: ignore[attr-defined]


def _joined(block: Block, names: list[str]) -> np.ndarray:
    parts = [_filled(block[name]) for name in names]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


def _is_sound(values: np.ndarray) -> bool:
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return low >= -MAX_MAGNITUDE and high <= MAX_MAGNITUDE


def _check_ids(
    block: Block, columns: Columns, reading: Reading, location: SourceLocation, start: int
) -> None:
    known = reading.categorical
    for role in known.keys if columns.categorical or known.stated else ():
        for name, i in known.places(role).values():
            if fault := known.id_fault((name, i), role, _filled(block[name])[:, i]):
                place = column_name(name, i, block[name].shape[1])
                raise location.fault(start + fault[0], place, fault[1])


def _first_bad_value(
    block: Block,
    columns: Columns,
    reading: Reading,
    location: SourceLocation,
    start: int,
    closing: np.ndarray,
) -> InputError:
    faults = []
    for name in columns.values:
        table = _filled(block[name])
        if (bad := ~_is_sound_at(table) & ~closing[:, None]).any():
            row, column = divmod(int(bad.argmax()), table.shape[1])
            faults.append((row, column_name(name, column, table.shape[1]), name, column))
    row, place, name, column = min(faults, key=lambda fault: fault[0])
    value = block[name][row, column]
    if (name, column) in reading.categorical.words:
        return location.fault(start + row, place, f"{MISSING} --missing drop leaves such rows out.")
    if value is np.ma.masked:
        return location.fault(start + row, place, f"{MISSING} {IMPUTE}")
    cause = f"is beyond ±{MAX_MAGNITUDE:g}" if np.isfinite(value) else "is not a finite number"
    advice = f"Fix or remove that episode. {IMPUTE}"
    return location.fault(start + row, place, f"{value} {cause}. {advice}")


def _note_evidence(
    block: Block,
    columns: Columns,
    meta: RowMetadata,
    location: SourceLocation,
    start: int,
    closing: np.ndarray | None,
) -> None:
    def refuse(rows: np.ndarray, name: str, cause: str) -> None:
        if rows.any():
            value = block[name][row := int(rows.argmax()), 0]
            cause = MISSING if value is np.ma.masked else cause.format(value)
            raise location.fault(start + row, name, cause)

    role: Role
    for name in (*columns.flags, *columns.starts):
        values = _filled(block[name])[:, 0]
        values = values if closing is None else np.where(closing & (values != values), 0, values)
        advice = "If it is not a flag, name those that are with --end-flags."
        refuse((values != 0) & (values != 1), name, f"{{}} is neither 0 nor 1. {advice}")
        meta.write("end" if name in columns.flags else "start", name, values == 1)
    for name in columns.outcomes:
        if (values := _filled(block[name])[:, 0]).dtype.kind in "fiub":
            meta.write("outcome", name, values == 1)

    codes: dict[Role, np.ndarray] = {}
    for name in columns.labels:
        role = "episode" if name in columns.episode else "worker"
        labels, blank = _codes(block[name][:, 0])
        is_measured = re.search(r"^\D{0,4}\d+[.,]\d*[1-9]\d*'?$", str(block[name][0, 0]))
        if columns.is_hint(name) and (blank.any() or is_measured):
            meta.unreadable.add(role)
        else:
            refuse(blank, name, "it has no value.")
        codes[role] = codes[role] * 1_000_003 + labels if role in codes else labels
        meta.write(role, name, codes[role])

    for role, names in (("step", columns.step), ("time", columns.time)):
        ticks = _filled(block[names[0]])[:, 0] if names else np.full(1, np.nan)
        if ticks.dtype.kind in "mM":
            ticks = np.where(np.isnat(ticks), np.nan, ticks.view(np.int64))
        if names and not columns.is_hint(names[0]):
            refuse(~np.isfinite(ticks), names[0], "{} is not a step or a time.")
        if (is_known := np.isfinite(ticks)).any():
            meta.write(role, names[0], np.where(is_known, ticks.astype(np.float64), np.nan))
        else:
            meta.unreadable.add(role)


def _note_times(
    block: Block, names: list[str], reading: Reading, location: SourceLocation, start: int
) -> None:
    from cdt_fast.data.readers.cells import text_of  # both need Arrow, which is slow to import
    from cdt_fast.data.readers.times import DATE_ORDERS, times_of

    layout, parts = reading.layout, []
    for name in names:
        cells = _filled(block[name])
        parts.append(times := times_of(cells, layout.decimal_comma))
        orders = [DATE_ORDERS.index(layout.date_order)] if layout.date_order else slice(None)
        bad = np.isnan(times.seconds[:, orders]).all(1)
        if bad.any() and (layout.missing == "refuse" or (bad.all() and not reading.meta.rows)):
            cell = cells[row := int(bad.argmax())]
            order = f" in the order {layout.date_order}" if layout.date_order else ""
            text = str(cell[0]) if isinstance(cell, np.ndarray) else text_of(cell)
            raise location.fault(
                start + row,
                name,
                f"{text[:40]!r} is not a time{order}. "
                "A time is like 2024-03-01 08:00:00 or 01/03/2024 08:00, or is a number. "
                "--missing hold or drop leaves out a row that has none.",
            )
    seconds, kinds = sum(x.seconds for x in parts), sorted(x.kind for x in parts)
    if np.isfinite(seconds).any():
        if len(kinds) > 1 and kinds != ["dates", "times of day"]:
            raise InputError(
                f"{location.where}: --time-column takes one column, or a date and a time of day."
            )
        reading.record(f"{location.where}, {location.row(start)}", "times", kinds[0])
    for order, column in zip(DATE_ORDERS, np.transpose(seconds), strict=True):
        reading.meta.write("instant", " and ".join(names), column, order)


def _codes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each label, and which labels are blank."""
    blank, labels = np.ma.getmaskarray(labels), np.ma.getdata(labels)
    if labels.dtype.kind in "iub":
        return labels.astype(np.int64), blank
    labels = labels.astype(str) if _has_odd_objects(labels) else labels
    heads = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    known: dict[Any, int] = {}
    codes = [
        known[x] if x in known else known.setdefault(x, _code(x)) for x in labels[heads].tolist()
    ]
    numbers = np.repeat(np.array(codes, np.int64), np.diff(heads, append=len(labels)))
    return numbers, blank | (numbers == _BLANK)


def _has_odd_objects(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "O" and not set(map(type, labels)) <= {str, bytes}


def _code(label: Any) -> int:
    """7, 7.0 and "7" are one label, since a folder's files may differ in type."""
    text = (
        label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label)
    ).strip()
    if text in ("", "nan", "None", "<NA>", "NaT"):
        return _BLANK
    with contextlib.suppress(ValueError):
        if "_" not in text and abs(number := int(text.removesuffix(".0"))) < 2**63:
            return number
    return hash(text)
