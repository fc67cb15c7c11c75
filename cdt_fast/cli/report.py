import json
from dataclasses import dataclass
from pathlib import Path

import tyro


@dataclass(frozen=True)
class Options:
    """Write table.md, table.csv, table.tex, curves.png and report.html into a folder of runs."""

    folder: tyro.conf.Positional[str]
    """A sweep's --out, or any folder of runs. It finds the settings that differ."""
    json: bool = False
    """Print one JSON object."""


def run(options: Options) -> None:
    from rich.console import Console
    from rich.table import Table

    from cdt_fast.study.report.tables import HELD_OUT
    from cdt_fast.study.report.write import describe_study, write_report

    folder = Path(options.folder).expanduser()
    facts, (main, *others) = write_report(folder)
    if options.json:
        print(json.dumps(facts))
        return
    print(describe_study(facts))
    for results in (main, *(table for table in others if table.title == HELD_OUT)):
        table = Table(*results.header, box=None, pad_edge=False)
        for row in results.rows:
            table.add_row(*row)
        for column in table.columns[results.labels :]:
            column.justify = "right"
        print(f"{results.note}\n" if results is main else f"\n{results.title}. {results.note}\n")
        Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
    if facts["missing"]:
        print(f"\n{len(facts['missing'])} of {facts['runs']} runs are missing.")
    print(f"\nThe figure, the controls and the rest are in {folder / 'report.html'}.")
