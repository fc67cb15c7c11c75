"""A sweep on two cores, against its runs one after another on one core. Linux only.

python -m bench.sweep [STEPS [RUNS]]
"""

import os
import subprocess
import sys
import tempfile
import time

TARGET = 1.7
# In one process, so that the baseline pays for its imports once, as the sweep does.
SERIAL = """
import sys
from pathlib import Path
from cdt_fast import TrainConfig, load_dataset
from cdt_fast.study.sweep.job import Order, run_job
data = load_dataset("builtin:medium", "hopper")
for seed in sys.argv[3:]:
    config = TrainConfig("hopper", seed=int(seed), device="cpu", steps=int(sys.argv[2]))
    assert run_job(Order(config, Path(sys.argv[1], seed)), 1, data) is None
"""


def timed(arguments, cores):
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *(out if x == "OUT" else x for x in arguments)],
            check=True,
            capture_output=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        return time.perf_counter() - start


def main(steps="2000", runs="4"):
    seeds = list(map(str, range(int(runs))))
    cores = sorted(os.sched_getaffinity(0))[:2]
    timed(["-m", "cdt_fast", "describe", "builtin:medium", "--env", "hopper"], cores)
    flags = f"--envs hopper --seeds {' '.join(seeds)} --device cpu --steps {steps} --out OUT"
    sweep = timed(["-m", "cdt_fast", "sweep", *flags.split()], cores)
    serial = timed(["-c", SERIAL, "OUT", steps, *seeds], cores[:1])
    verdict = "met" if serial / sweep >= TARGET else "MISSED"
    print(f"one core {serial:.0f} s, sweep {sweep:.0f} s")
    print(f"{serial / sweep:.2f}×, target {TARGET}: {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
