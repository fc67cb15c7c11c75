import subprocess
import sys

import pytest
import torch

from cdt_fast.engine import memory
from cdt_fast.errors import InputError
from tests.helpers import tiny_trainer

GB = 10**9
MACHINE = {
    "proc/meminfo": "MemTotal: 9 kB\nMemAvailable:   7812500 kB\nSwapFree: 0 kB\n",
    "proc/self/status": "VmSize:\t 1953125 kB\nVmData:\t 0 kB\n",
    "proc/self/limits": "Max data size  unlimited  unlimited\nMax stack size  8388608  1\n",
}


@pytest.mark.parametrize(
    ("files", "free", "where"),
    [
        ({}, 8, "this machine"),
        ({"proc/self/limits": f"Max address space   {5 * GB}   unlimited\n"}, 3, "ulimit -v"),
        (
            {
                "proc/self/cgroup": "0::/job/task\n",
                "sys/fs/cgroup/job/task/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": f"{3 * GB}\n",
                "sys/fs/cgroup/job/memory.stat": f"anon_thp 5\nanon {GB}\nfile {2 * GB}\n",
            },
            2,
            "container",
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/not/mounted\n3:cpu:/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{5 * GB}\n",
                "sys/fs/cgroup/memory/memory.stat": f"total_rss {GB}\n",
            },
            4,
            "container",
        ),
    ],
)
def test_the_tightest_limit_counts(files, free, where, tmp_path):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found, words = memory.free_bytes(torch.device("cpu"), tmp_path)
    assert found == free * GB and where in words


def test_a_gpu_has_what_is_free_and_what_pytorch_holds_in_reserve(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GB, 9 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 4 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 * GB)
    with pytest.raises(InputError, match=r"need about 3\.5 GB .* 3\.0 GB is free on cuda:1"):
        memory.check_fits(3.5 * GB, torch.device("cuda:1"))


@pytest.mark.parametrize(
    "flags", [{"batch_size": 16384}, {"context": 1024}, {"width": 1024, "layers": 64}]
)
def test_settings_that_cannot_fit_are_refused_before_the_data_is_read(flags, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: (4 * GB, "here"))
    sizes = {"batch_size": 64, "context": 10, "width": 64, "heads": 1} | flags
    with pytest.raises(InputError, match=r"need about \d+\.\d GB.*Lower --batch-size"):
        tiny_trainer("no_such_file.csv", **sizes)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_is_near_the_truth_and_a_miss_is_still_no_traceback(logs):
    code = f"""
import re, resource
from cdt_fast import CdtError, TrainConfig, Trainer
from cdt_fast.engine import memory
def used(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def trainer(windows):
    return Trainer(TrainConfig(dataset={str(logs)!r}, device="cpu", batch_size=windows))
trainer(1)
before, kept = used("VmRSS"), trainer(256)
print(kept.plan.bytes_needed / (used("VmHWM") - before))
memory.check_fits = lambda *_: None
resource.setrlimit(resource.RLIMIT_AS, (used("VmSize") + 10**8, -1))
try:
    trainer(16384)
except CdtError as error:
    print(error)
"""
    ratio, message = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert 0.6 < float(ratio) < 1.4
    assert "ran out under this process's limit" in message
