"""Tables as Markdown, LaTeX and CSV. Whatever a name holds, it stays text."""

import csv
import html
import io
import re
from typing import Any

from cdt_fast.config.merge import value_text
from cdt_fast.study.report.analysis import Record
from cdt_fast.study.report.tables import Table

LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would be its options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
}


def one_line(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)


def markdown_text(text: str) -> str:
    # A bracket starts a link only before "(" or "[". An underscore inside a word is plain.
    active = r"[\\`*|~$#!{@]|\](?=[(\[:])|\[(?![-\d])|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return html.escape(re.sub(active, r"\\\g<0>", one_line(text)), quote=False)


def markdown(table: Table) -> str:
    rule = ["---" if i < table.labels else "---:" for i in range(len(table.header))]
    header, *body = ([markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([f"## {table.title}", "", markdown_text(table.note), "", *lines, ""])


def latex(table: Table, provenance: str) -> str:
    def text(cell: str) -> str:
        return "".join(LATEX.get(sign, sign) for sign in one_line(cell))

    header, *body = (" & ".join(map(text, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    lines = [
        r"\begin{table}",
        r"\centering\scriptsize",
        rf"\caption{{{text(f'{table.note} {provenance}')}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def comma_separated(cells: list[Record], varied: list[str]) -> str:
    """A line a cell, with numbers in full, and a field for each setting that differs."""

    def field(value: Any) -> Any:
        if isinstance(value, list | tuple):
            value = value_text(tuple(value))
        if not isinstance(value, str):
            return value
        # A spreadsheet would run it as a formula, also where it splits the line at a semicolon.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", one_line(value))

    records = [
        {name: x for name, x in cell.items() if name != "settings"}
        | {name: cell["settings"].get(name) for name in varied}
        for cell in cells
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([records[0].keys(), *(map(field, record.values()) for record in records)])
    return text.getvalue()
