"""Measures the CPU's cases, prints the tables, and writes them to bench/results/.

python -m bench.report [--only TEXT] [--rounds N] [--against CHECKOUT]
"""

import argparse
import json

from bench import memory, waits
from bench.cases import GROUPS
from bench.common import CPU
from bench.figures import Figures, machine, table
from bench.timing import measure_group


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="redo just the groups whose name has this")
    parser.add_argument("--rounds", type=int, default=9)
    waits.add_against(parser)
    args = parser.parse_args()

    facts = machine(CPU)
    print(json.dumps(facts, indent=2))
    figures = Figures("cpu", facts)
    for group, cases in GROUPS["cpu"].items():
        if args.only in group:
            figures.groups[group] = measure_group(cases, args.rounds)
            figures.save()
            print(f"\n{table(group, figures.groups[group])}", flush=True)
    if not args.only:
        figures.content["private_megabytes"] = memory.measure()
        waits.measure(figures, args.against)
    figures.save()
    print(figures.verdict())


if __name__ == "__main__":
    main()
