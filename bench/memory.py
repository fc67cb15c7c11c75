"""Private memory, each figure from a fresh process. Linux only.

python -m bench.memory sampler STORE | training
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from bench.common import CPU, dataset, settings, store_folder
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.data.store import open_store
from cdt_fast.training.normalisation import fit_normalisation


def private_megabytes():
    """Pages of a mapped file are not counted: the system shares and drops them at will."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def sampler(store):
    data = open_store(Path(store), "synthetic")
    scaling = fit_normalisation(data, None).scaling
    source = HostSampler(data, scaling, empty_batch(scaling.spec, settings()))
    for step in range(30_000):
        source.fill(0, step)
    return {f"sampling from {len(data.rewards):,} steps": private_megabytes()}


def training():
    source, figures = CPU.engine(settings("quick", dropout=0.1), CPU.runtime()), {}
    for step in range(1, 1_001):
        source.step()
        if step in (100, 1_000):
            figures[f"training, after {step:,} quick steps"] = private_megabytes()
    return figures


def measure():
    jobs = [["training"]]
    for steps in (1_000_000, 10_000_000):
        dataset(steps)
        jobs.append(["sampler", store_folder(steps)])
    figures = {}
    for job in jobs:
        figures |= json.loads(subprocess.check_output([sys.executable, "-m", "bench.memory", *job]))
    return figures


if __name__ == "__main__":
    print(json.dumps({"sampler": sampler, "training": training}[sys.argv[1]](*sys.argv[2:])))
