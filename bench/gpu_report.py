"""Measures a GPU in stages. With none named, it runs the first four, within nine minutes in all.

python -m bench.gpu_report [all | STAGE ...] [--out DIR] [--rehearse]
"""

import argparse
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch

from bench.cases import acting, jobs, ops, step
from bench.common import GPU, REHEARSAL
from bench.figures import RESULTS, Figures, machine, table
from bench.stages import run_stage

STAGE_SECONDS = 420  # leaves a minute to build the extension and to start
FIRST_STAGES = ("step", "learning", "profile", "tests")
FIRST_SECONDS = 520  # for all of them, and the build
LEAST_SECONDS = 75  # kept for each of them that is still to come
GPU_TESTS = ("engine/test_gpu", "training/test_overlap", "ops/test_parity")
PRECISIONS = ("tf32", "bf16")


def stages(rig):
    """Each stage's groups of cases, with the figures that matter most first."""
    steps = step.gpu_groups(rig)

    def tests(marker, *names):
        return partial(jobs.tests, rig, marker, *(f"tests/{name}.py" for name in names))

    def timed(*names):
        return {name: steps[name] for name in names}

    def each(job, values, label="{}"):
        return {label.format(value): partial(job, rig, value) for value in values}

    return {
        "step": timed("paper step") | {"self-check": each(jobs.checked, PRECISIONS)},
        "learning": {"a short run, judged on held-out steps": each(jobs.learned, PRECISIONS)},
        "profile": {"microseconds in each kernel": each(jobs.profiled, PRECISIONS)},
        "tests": {"tests": {"gpu": tests("gpu", *GPU_TESTS)}},
        "compiled": timed("paper step, against the compiler"),
        "main": {"main job": {"walker2d": partial(jobs.walker2d, rig, "tf32")}},
        "sweep": {"a sweep's step": each(jobs.swept, (4, 1, 8), "{} at once")},
        "bf16": {"main job in bf16": {"walker2d": partial(jobs.walker2d, rig, "bf16")}},
        "tuning": timed(*(f"tuning in {precision}" for precision in PRECISIONS)),
        "parity": {"tests of each op": {"triton": tests("triton and not gpu", "ops/test_parity")}},
        "oracle": {
            "tests of whole steps": {
                "triton": tests("triton", "method/test_algorithm", "method/test_variants")
            }
        },
        "ops": timed("what each optimisation buys", "quick step") | ops.groups(rig),
        "acting": acting.groups(rig),
        "cores": step.thread_groups(rig),
    }


def share(left, later):
    """A first stage's seconds, of those that are left for it and the `later` ones."""
    return max(left - LEAST_SECONDS * later, left / (later + 1))


def main():
    # Not tyro, which a GPU server may lack.
    names, parser = list(stages(GPU)), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"all, or {', '.join(names)}")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at a tiny size")
    parser.add_argument("--out", type=Path, help="the folder for the figures")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--began", type=float, default=time.time(), help="the build's Unix time")
    args = parser.parse_args()
    if unknown := set(args.stages) - {"all", *names}:
        parser.error(f"no stage {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA GPU. --rehearse needs none")

    rig, kind, folder, rounds = GPU, "gpu", RESULTS, args.rounds
    if args.rehearse:  # its times say nothing, so they stay apart from the results
        rig, kind, folder, rounds = REHEARSAL, "rehearsal", Path("runs"), 0
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("CDT_FAST_CACHE", str(Path("runs/cache").resolve()))  # for all stages
    facts, failed, shown = machine(rig), [], {}
    print(json.dumps(facts, indent=2), flush=True)
    figures = Figures(kind, facts, args.out or folder)
    chosen = names if "all" in args.stages else args.stages or FIRST_STAGES
    for done, name in enumerate(chosen, 1):
        left = args.began + FIRST_SECONDS - time.time()
        seconds = STAGE_SECONDS if args.stages else share(left, len(chosen) - done)
        print(f"\nstage {name}, for at most {seconds:.0f} s", flush=True)
        failed += run_stage(groups := stages(rig)[name], figures, seconds, rounds)
        shown |= groups
    for group in shown:  # last, where no test's output buries them
        print(f"\n{table(group, figures.groups[group])}")
    print(figures.verdict())
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
