"""Time and peak private memory of converting 1M and 10M Walker2d-sized steps. Linux only.

python -m bench.convert [FORMAT ...]
"""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

EPISODE, SIZES, MOST_MEGABYTES = 1_000, (1_000_000, 10_000_000), 1_000
CONVERT = """
import sys, time
from cdt_fast import load_dataset
start, cpu = time.perf_counter(), time.process_time()
load_dataset(sys.argv[1])
print(time.perf_counter() - start, time.process_time() - cpu)
"""


def arrays(steps):
    rng = np.random.default_rng(0)
    shapes = {"observations": (steps, 17), "actions": (steps, 6), "rewards": (steps,)}
    values = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    return values | {"timeouts": np.arange(steps) % EPISODE == EPISODE - 1}


def table(data):
    vectors = {"obs": data["observations"], "action": data["actions"]}
    columns = {f"{name}_{i}": x[:, i] for name, x in vectors.items() for i in range(x.shape[1])}
    return pa.table(columns | {"reward": data["rewards"], "timeout": data["timeouts"]})


def write_hdf5(path, data):
    with h5py.File(path, "w") as file:
        file.update(data)


def write_pickle(path, data):
    starts = range(0, len(data["rewards"]), EPISODE)
    with path.open("wb") as file:
        pickle.dump([{k: x[i : i + EPISODE] for k, x in data.items()} for i in starts], file)


WRITERS = {
    "hdf5": write_hdf5,
    "npz": lambda path, data: np.savez(path, **data),
    "pkl": write_pickle,
    "parquet": lambda path, data: pyarrow.parquet.write_table(
        table(data), path, use_dictionary=False
    ),
    "csv": lambda path, data: pyarrow.csv.write_csv(table(data), path),
}


def convert(path):
    cache, peak = path.with_name("cache"), 0
    command, variables = [sys.executable, "-c", CONVERT, path], {"CDT_FAST_CACHE": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as job:
        while job.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{job.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.01)
        seconds, cpu = (round(float(x), 2) for x in job.stdout.read().split())
    shutil.rmtree(cache)
    return {"seconds": seconds, "cpu_seconds": cpu, "private_megabytes": round(peak / 1024)}


def main(formats):
    for name in formats:
        figures = []
        for steps in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                WRITERS[name](Path(folder, f"logs.{name}"), arrays(steps))
                figures.append(convert(Path(folder, f"logs.{name}")))
        ratio = figures[1]["seconds"] / figures[0]["seconds"]
        verdict = "met" if figures[1]["private_megabytes"] < MOST_MEGABYTES else "MISSED"
        print(
            name, json.dumps(figures), f"{ratio:.1f}× the time; memory target {verdict}", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:] or WRITERS)
