"""What all readers share: from blocks of named columns to checked chunks, and the ledger."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cdt_fast.data.cache import check_room
from cdt_fast.data.readers import Reading
from cdt_fast.data.readers.columns import ACTIONS, OBSERVATIONS, Columns, plain, short
from cdt_fast.data.readers.episodes import no_ends
from cdt_fast.data.readers.ledger import Ledger, Places, Role
from cdt_fast.data.store import Chunk
from cdt_fast.data.writer import MAX_MAGNITUDE, check_size
from cdt_fast.errors import InputError

Block = Mapping[str, np.ndarray]  # each column is [rows, width], and masked where it has no value
WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "on": "1", "off": "0"}
# These hold only in a column with no other numbers: beside 37.5, Open is not 1.
STATES = dict.fromkeys(("open", "opened", "run", "running", "started", "enabled", "active"), "1")
STATES |= dict.fromkeys(("close", "closed", "shut", "stop", "stopped", "disabled", "inactive"), "0")
MISSING = "the value is missing. Fill it in, or remove that episode."
_BLANK = -(2**63)  # the code of an empty label


def discrete_actions(where: str, evidence: str) -> InputError:
    return InputError(
        f"{where}: actions are {evidence}, which means discrete choices. Only amounts are "
        "supported; if any value between these would do, add --continuous-actions."
    )


def record_columns(
    where: str,
    reading: Reading,
    names: Sequence[str],
    columns: Columns,
    widths: Mapping[str, int],
    steps: int = 0,
) -> Columns:
    """Refuses sizes past the limits, and notes the columns. Returns them in the source's order."""
    for name in (columns.reward, *columns.flags, *columns.starts, *columns.labels, *columns.clocks):
        if widths[name] != 1:
            raise InputError(f"{where}: {name} has {widths[name]} numbers a step; it needs one.")
    told = columns.flags or columns.starts or columns.episode or columns.step or columns.workers
    if not (told or reading.layout.episode_steps) and reading.ledger.parts_are == "one file":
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
    if reading.layout.continuous_actions:
        reading.facts["action_levels"] = [[]] * sizes[1]
    if not reading.value_names:
        used = set(columns.used)
        reading.value_names = [
            _column(name, i, widths[name]) for name in columns.values for i in range(widths[name])
        ]
        reading.facts["reward_column"] = columns.reward
        reading.facts["unused_columns"] = [name for name in names if name and name not in used]
    return columns


def assemble(
    blocks: Iterable[Block], columns: Columns, reading: Reading, places: Places
) -> Iterator[Chunk]:
    """One part of the source."""
    ledger, start = reading.ledger, 0
    ledger.begin_part(places)
    for block in blocks:
        rows, closing = len(block[columns.reward]), None
        if not rows:
            continue
        values = [_joined(block, x) for x in (columns.observations, columns.actions)]
        values.append(_joined(block, [columns.reward]))
        steps = values
        if not all(map(_is_sound, values)):
            # No action and no reward: if an episode ends there, it is only its last observation.
            closing = np.isnan(values[1]).all(1) & (np.nan_to_num(values[2][:, 0]) == 0)
            steps = [x[~closing] for x in values]
            if not all(map(_is_sound, steps)):
                raise _first_bad_value(block, columns, places, start, closing)
            values = [np.where(closing[:, None], 0, x) for x in values]
            ledger.write("closing", columns.actions[0], closing)
        reading.rounding.add(steps)
        _note_evidence(block, columns, ledger, places, start, closing)
        ledger.rows += rows
        start += rows
        yield Chunk(values[0], values[1], values[2][:, 0], np.zeros(rows, bool))


def _column(name: str, index: int, width: int) -> str:
    return name if width == 1 else f"{name} column {index}"


def _filled(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64).filled(np.nan) if np.ma.isMaskedArray(values) else values  # type: ignore[attr-defined]


def _joined(block: Block, names: list[str]) -> np.ndarray:
    parts = [_filled(block[name]) for name in names]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


def _is_sound(values: np.ndarray) -> bool:
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return low >= -MAX_MAGNITUDE and high <= MAX_MAGNITUDE


def _first_bad_value(
    block: Block, columns: Columns, places: Places, start: int, closing: np.ndarray
) -> InputError:
    faults = []
    for name in columns.values:
        table = _filled(block[name])
        with np.errstate(invalid="ignore"):
            bad = ~(np.abs(table, dtype=np.float64) <= MAX_MAGNITUDE) & ~closing[:, None]
        if bad.any():
            row, column = divmod(int(bad.argmax()), table.shape[1])
            faults.append((row, _column(name, column, table.shape[1]), block[name][row, column]))
    row, place, value = min(faults, key=lambda fault: fault[0])
    if value is np.ma.masked:
        return places.fault(start + row, place, MISSING)
    cause = f"is beyond ±{MAX_MAGNITUDE:g}" if np.isfinite(value) else "is not a finite number"
    return places.fault(start + row, place, f"{value} {cause}. Fix or remove that episode.")


def _note_evidence(
    block: Block,
    columns: Columns,
    ledger: Ledger,
    places: Places,
    start: int,
    closing: np.ndarray | None,
) -> None:
    def refuse(rows: np.ndarray, name: str, cause: str) -> None:
        if rows.any():
            value = block[name][row := int(rows.argmax()), 0]
            cause = MISSING if value is np.ma.masked else cause.format(value)
            raise places.fault(start + row, name, cause)

    role: Role
    for name in (*columns.flags, *columns.starts):
        values = _filled(block[name])[:, 0]
        values = values if closing is None else np.where(closing & (values != values), 0, values)
        advice = "If it is not a flag, name those that are with --end-flags."
        refuse((values != 0) & (values != 1), name, f"{{}} is neither 0 nor 1. {advice}")
        ledger.write("end" if name in columns.flags else "start", name, values == 1)
    for name in columns.outcomes:
        if (values := _filled(block[name])[:, 0]).dtype.kind in "fiub":
            ledger.write("outcome", name, values == 1)

    codes: dict[Role, np.ndarray] = {}
    for name in columns.labels:
        role = "episode" if name in columns.episode else "worker"
        labels, blank = _codes(block[name][:, 0])
        is_measured = re.search(r"^\D{0,4}\d+[.,]\d*[1-9]\d*'?$", str(block[name][0, 0]))
        if columns.is_hint(name) and (blank.any() or is_measured):
            ledger.unreadable.add(role)
        else:
            refuse(blank, name, "it has no value.")
        codes[role] = codes[role] * 1_000_003 + labels if role in codes else labels
        ledger.write(role, name, codes[role])

    for role, names in (("step", columns.step), ("time", columns.time)):
        ticks = _filled(block[names[0]])[:, 0] if names else np.full(1, np.nan)
        if ticks.dtype.kind in "mM":
            ticks = np.where(np.isnat(ticks), np.nan, ticks.view(np.int64))
        if names and not columns.is_hint(names[0]):
            refuse(~np.isfinite(ticks), names[0], "{} is not a step or a time.")
        if (is_known := np.isfinite(ticks)).any():
            ledger.write(role, names[0], np.where(is_known, ticks.astype(np.float64), np.nan))
        else:
            ledger.unreadable.add(role)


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
