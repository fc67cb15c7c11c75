"""Measures a GPU in stages, each of which ends within 8 minutes. The first is the step's time.

python -m bench.gpu_report [STAGE ...] [--rehearse]
"""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

import torch

from bench.cases import acting, jobs, ops, step
from bench.common import GPU, REHEARSAL
from bench.figures import RESULTS, Figures, machine, table
from bench.stages import run_stage

STAGE_SECONDS = 420  # leaves a minute to build the extension and to start
GPU_TESTS = ("engine/test_gpu", "training/test_overlap", "ops/test_parity")
PRECISIONS = ("tf32", "bf16")


def stages(rig):
    """Each stage's groups of cases, with the figures that matter most first."""
    steps, tests = step.gpu_groups(rig), partial(partial, jobs.tests, rig)

    def timed(*names):
        return {name: steps[name] for name in names}

    def each(job, values, label="{}"):
        return {label.format(value): partial(job, rig, value) for value in values}

    return {
        "step": timed("paper step") | {"self-check": each(jobs.checked, PRECISIONS)},
        "tests": {"tests": {"gpu": tests("gpu", *GPU_TESTS)}},
        "compiled": timed("paper step, against the compiler"),
        "main": {
            "main job": {
                "walker2d": partial(jobs.walker2d, rig, "tf32"),
                "synthetic data, no simulator": partial(jobs.without_a_simulator, rig),
            }
        },
        "sweep": {"a sweep's step": each(jobs.swept, (4, 1, 8), "{} at once")},
        "bf16": {"main job in bf16": {"walker2d": partial(jobs.walker2d, rig, "bf16")}},
        "profile": {"microseconds in each kernel": each(jobs.profiled, PRECISIONS)},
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


def main():
    # Not tyro, which a GPU server may lack.
    names, parser = list(stages(GPU)), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(names)}")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at a tiny size")
    parser.add_argument("--out", type=Path, help="the folder for the figures")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.stages) - set(names):
        parser.error(f"no stage {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA GPU. --rehearse needs none")

    rig, kind, folder, rounds = GPU, "gpu", RESULTS, args.rounds
    if args.rehearse:  # its times say nothing, so they stay apart from the results
        rig, kind, folder, rounds = REHEARSAL, "rehearsal", Path("runs"), 0
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("CDT_FAST_CACHE", str(Path("runs/cache").resolve()))  # for all stages
    facts, failed = machine(rig), []
    print(json.dumps(facts, indent=2))
    figures = Figures(kind, facts, args.out or folder)
    for name in args.stages or names:
        print(f"\nstage {name}", flush=True)
        failed += run_stage(groups := stages(rig)[name], figures, STAGE_SECONDS, rounds)
        for group in groups:
            print(f"\n{table(group, figures.groups[group])}", flush=True)
    print(figures.verdict())
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
