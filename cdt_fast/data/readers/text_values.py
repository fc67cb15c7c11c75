"""Text where a number belongs: a switch's state, a bad reading, or a row of units."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cdt_fast.data.readers.columns import Columns

WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "on": "1", "off": "0"}
# These hold only in a column with no other numbers: beside 37.5, Open is not 1.
STATES = dict.fromkeys(("open", "opened", "run", "running", "started", "enabled", "active"), "1")
STATES |= dict.fromkeys(("close", "closed", "shut", "stop", "stopped", "disabled", "inactive"), "0")
# What historians write in place of a reading, in lower case.
STATUS = (
    r"bad|err|fail|fault|invalid|time.?out|no.?(data|value|good|sample|result)|shutdown"
    r"|intf|missing|unknown|uncertain|offline|not |^#|^(nan|nat|na|<na>|n/a|null|none|-?inf)$"
)
IMPUTE = "To mend such readings, add --missing hold or --missing drop."
DECLARE = "If its values are categories, name it with --categorical-columns."
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
BLANK = r"|nan|null|#n/a|<na>"  # among words, where none and fault are words like any other
MOST_UNIT_ROWS = 3
HEAD_ROWS = MOST_UNIT_ROWS + 1
_DATUM = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?|.*\d[-/.:]\w+[-/.:]\d.*|.*\d:\d\d.*")


def is_word(text: str) -> bool:
    """Not a mark such as ---, nor what historians write for a bad reading."""
    is_status = re.search(rf"^#|(?<![a-z])({STATUS})|^.?inf(inity)?$", text.lower())
    return any(map(str.isalpha, text)) and not is_status


def unit_rows(head: Mapping[str, Sequence[Any]], columns: Columns) -> int:
    """How many of a table's first rows, given by column, hold units or descriptions."""
    count, below = 0, {name: str(x[-1]).strip().lower() for name, x in head.items() if len(x)}
    # Text above a word is no sign of units.
    worded = {
        name
        for name, x in below.items()
        if isinstance(head[name][-1], str) and is_word(x) and not _DATUM.fullmatch(x)
        if x not in WORDS and x not in STATES
    }
    for row in list(zip(*head.values(), strict=True))[:MOST_UNIT_ROWS]:
        # A data frame has NaN for an empty cell.
        cells = {name: x for name, x in zip(head, row, strict=True) if x is not None and _known(x)}
        if not all(isinstance(x, str) for x in cells.values()):
            break
        texts = {name: x.strip().lower() for name, x in cells.items() if x.strip()}
        values = [texts[name] for name in columns.values if name in texts]
        has_data = any(_DATUM.fullmatch(x) for x in texts.values() if x != "1")  # 1 is a unit too
        has_data |= any(x in WORDS or x in STATES or re.search(STATUS, x) for x in values)
        values = [texts[name] for name in columns.values if name in texts and name not in worded]
        if has_data or 2 * values.count("1") >= len(values):
            break
        count += 1
    return count


def _known(cell: Any) -> bool:
    return not (isinstance(cell, float) and cell != cell)
