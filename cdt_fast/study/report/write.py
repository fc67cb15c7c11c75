"""Writes a folder's report: tables in three formats, the figure, and one web page."""

import base64
import os
from pathlib import Path

import jinja2

from cdt_fast.config.merge import value_text
from cdt_fast.envs.fields import listing
from cdt_fast.files import write_atomically
from cdt_fast.study.report import markup
from cdt_fast.study.report.analysis import Record, analyse
from cdt_fast.study.report.figure import plot_study
from cdt_fast.study.report.results import load_results
from cdt_fast.study.report.tables import Table, make_tables

UNSET = (None, (), "auto")
SIZES = {
    "steps": "{:,} steps",
    "width": "width {}",
    "layers": "{} layers",
    "context": "context {}",
}


def report(folder: str | os.PathLike[str]) -> Record:
    """Write the report of a sweep, or of a folder of runs. Returns what `report --json` prints."""
    return write_report(Path(folder).expanduser())[0]


def write_report(folder: Path) -> tuple[Record, list[Table]]:
    results = load_results(folder)
    facts = analyse(results)
    tables, headline = make_tables(facts), describe_study(facts)
    image = plot_study(folder / "curves.png", results, headline)

    notes = [headline, *facts["runtimes"], *facts["simulators"]]
    if facts["missing"]:
        names = listing(facts["missing"], most=3)
        notes.append(f"Missing {len(facts['missing'])} of {facts['runs']} runs: {names}.")
    preface = "".join(f"- {markup.markdown_text(note)}\n" for note in notes)
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        name=folder.resolve().name,
        notes=notes,
        tables=tables,
        settings={k: value_text(x) for k, x in facts["settings"].items() if x not in UNSET},
        image=base64.b64encode(image).decode(),
    )
    files = {
        "table.md": "\n".join([preface, *map(markup.markdown, tables)]),
        "table.csv": markup.comma_separated(facts["cells"], facts["varied"]),
        "table.tex": markup.latex(tables[0], headline),
        "report.html": page,
    }
    for name, text in files.items():
        write_atomically(folder / name, text.encode(errors="replace"))
    return facts, tables


def describe_study(facts: Record) -> str:
    """What a table or a figure must say wherever it is copied to."""
    is_builtin = any(cell["dataset"].startswith("builtin:") for cell in facts["cells"])
    shared = facts["settings"]
    size = ", ".join(text.format(shared[name]) for name, text in SIZES.items() if name in shared)
    sentences = [
        "Built-in data, not D4RL." * is_builtin,
        size and f"{size[0].upper()}{size[1:]}.",
        f"By {', '.join(facts['varied'])}." * bool(facts["varied"]),
    ]
    if len(facts["releases"]) > 1:
        sentences.append(f"Its runs come from cdt-fast {' and '.join(facts['releases'])}.")
    return " ".join(filter(None, sentences))
