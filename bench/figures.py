"""A machine's file under bench/results/, and its tables."""

import json
import re
from pathlib import Path

import cpuinfo
import torch

from bench.targets import check_targets
from cdt_fast.files import write_atomically
from cdt_fast.training.plan import PACKAGES, package_versions

RESULTS = Path(__file__).parent / "results"
TIMES = ("seconds", "fastest", "slowest")


def machine(rig):
    cpu = cpuinfo.get_cpu_info()
    processor = f"{cpu.get('brand_raw', 'processor')} family {cpu.get('family')}"
    return {
        "hardware": torch.cuda.get_device_name() if rig.device.type == "cuda" else processor,
        "processor": processor,
        "runtime": rig.runtime().describe(),
        "cuda": torch.version.cuda,
        "versions": package_versions((*PACKAGES, "d3rlpy")),
    }


class Figures:
    """Keeps the groups that an earlier command measured, until they are measured again."""

    def __init__(self, kind, facts, folder=RESULTS):
        name = re.sub(r"\W+", "-", f"{kind} {facts['hardware']}").strip("-").lower()
        self.kind, self.path = kind, folder / f"{name}.json"
        self.content = (json.loads(self.path.read_bytes()) if self.path.exists() else {}) | facts
        self.groups = self.content.setdefault("groups", {})

    def save(self):
        self.content["targets"] = check_targets(self.kind, self.groups)
        text = json.dumps(self.content, indent=2, ensure_ascii=False)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, f"{text}\n".encode())

    def verdict(self):
        lines = [f"{name}: {verdict}" for name, verdict in self.content["targets"].items()]
        return "\n".join(["", *lines, f"wrote {self.path}"])


def table(group, rows):
    """Speeds are against the first case's."""
    lines = [[group, "ms", "range", "speed", "other"], ["---", "---:", "---:", "---:", "---"]]
    baseline = next(iter(rows.values())).get("seconds")
    for name, row in rows.items():
        cells = ["", "", ""]
        if "seconds" in row:
            ms, low, high = (f"{1e3 * row[key]:.4g}" for key in TIMES)
            cells = [ms, f"{low}–{high}", f"{baseline / row['seconds']:.2f}×" if baseline else ""]
        other = {k: f"{x:.5g}" if isinstance(x, float) else x for k, x in row.items()}
        lines.append([name, *cells, "; ".join(f"{k} {other[k]}" for k in row if k not in TIMES)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
