"""How long users wait: whole runs from the shell, and every other interface. Prints one table.

python -m bench.waits [--against CHECKOUT] [--brief] [--only TEXT]
"""

import argparse
import collections
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from bench import inputs
from bench.cases import INTERFACES, calls
from bench.checkouts import case_in
from bench.common import CPU
from bench.figures import Figures, machine
from bench.targets import DEFAULT, PAPER
from bench.timing import alternate, measure_group, spread

HERE = "this checkout"
WALKER = "`train --env walker2d`"
FIRST, RECORDING = f"the first {WALKER}", "of that, recording"
CACHED, ONE_STEP = "the same with the data cached", "a run of one step"
WITH_CRITIC = "the same with `--variant cdt-v`"
SHARED = {
    "a step, by preset: quick": ("quick step", "default", 10),
    "a step, by preset: paper": (PAPER, DEFAULT, 2),
    "evaluating 100 `paper` episodes of 40 steps": ("100 episodes of 40 steps", "side by side", 1),
}


def _train(checkout, cache, *flags):
    """Its seconds, and what it said."""
    variables = os.environ | {"PYTHONPATH": str(checkout), "CDT_FAST_CACHE": str(cache)}
    command = [sys.executable, "-m", "cdt_fast.train", "--env", "walker2d", "--device", "cpu"]
    start = time.perf_counter()
    said = subprocess.check_output(
        [*command, *flags],
        cwd=inputs.new_folder(),
        env=variables,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return time.perf_counter() - start, said


def whole_runs(checkouts, rounds, cached=True):
    """The checkouts take turns. Each round begins with empty caches."""
    times = collections.defaultdict(lambda: collections.defaultdict(list))
    whole = [(CACHED, []), (WITH_CRITIC, ["--variant", "cdt-v"])]
    for _ in range(rounds):
        caches = {name: inputs.new_folder() for name in checkouts}
        for name, checkout in checkouts.items():
            seconds, said = _train(checkout, caches[name])
            times[FIRST][name].append(seconds)
            times[RECORDING][name].append(float(re.search(r"recording.* took (\d+) s", said)[1]))
        for group, flags in whole * cached + [(ONE_STEP, ["--steps", "1"])] * 2:
            for name, checkout in checkouts.items():
                times[group][name].append(_train(checkout, caches[name], *flags)[0])
    return {group: {name: spread(x) for name, x in rows.items()} for group, rows in times.items()}


def in_each(checkouts, rounds, group, case, calls):
    """A case that all checkouts' benchmarks have."""
    functions = {name: case_in(x, group, case, calls) for name, x in checkouts.items()}
    rows = alternate(functions, rounds)
    return {name: {key: x / calls for key, x in row.items()} for name, row in rows.items()}


def measured(checkouts, only="", brief=False):
    """Each group's name and rows, as they come."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if only in FIRST:
        yield from whole_runs(checkouts, 1 if brief else 3, cached=not brief).items()
    for label, case in SHARED.items():
        if only in label:
            yield label, in_each(checkouts, 1 if brief else 9, *case)
    for groups, rounds in ((INTERFACES, 1 if brief else 9), (calls.GROUPS, 0 if brief else 3)):
        for group, cases in groups.items():
            if only in group:
                yield group, measure_group(cases, rounds)


def _time(row):
    if "seconds" not in row:
        return "–"
    seconds = row["seconds"]
    return f"{seconds:.3g} s" if seconds >= 1 else f"{float(f'{1e3 * seconds:.3g}'):g} ms"


def table(groups):
    """Groups named `label: size` share a line. Of two cases, the first is there for comparison."""
    by_label = collections.defaultdict(dict)
    for group, rows in groups.items():
        label, _, size = group.partition(": ")
        by_label[label] |= {size: rows} if len(rows) <= 2 else {x: {x: rows[x]} for x in rows}
    lines = [["case", "time", "beside", "which is"], ["---", "---:", "---:", "---"]]
    for label, sizes in by_label.items():
        *rival, _ = next(iter(sizes.values()))
        times = [[_time(row) for row in rows.values()] for rows in sizes.values()]
        *theirs, ours = map(" / ".join, zip(*times, strict=True))
        case = ": ".join(filter(None, (label, " / ".join(sizes))))
        lines.append([case, ours, "".join(theirs), "".join(rival)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def measure(figures, against=None, only="", brief=False):
    checkouts = {f"`{against.name}`": against} if against else {}
    groups = {}
    for group, rows in measured(checkouts | {HERE: Path(__file__).parents[1]}, only, brief):
        groups[group] = figures.groups[group] = rows
        figures.save()
        print(group, *map(_time, rows.values()), sep="   ", file=sys.stderr, flush=True)
    print(f"\n{table(groups)}")


def add_against(parser):
    def built(text):
        # Otherwise Python would find the installed package in its place.
        if not any(Path(text).glob("cdt_fast/_C.*.so")):
            parser.error(f"build {text} first, with: python setup.py build_ext --inplace")
        return Path(text).absolute()

    parser.add_argument("--against", type=built, help="another built checkout, to time beside this")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_against(parser)
    parser.add_argument("--brief", action="store_true", help="one round, and no cached run")
    parser.add_argument("--only", default="", help="just the cases whose name has this")
    args = parser.parse_args()
    figures = Figures("cpu", machine(CPU))
    measure(figures, args.against, args.only, args.brief)
    print(f"\nwrote {figures.path}")


if __name__ == "__main__":
    main()
