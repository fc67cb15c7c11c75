import dataclasses
import importlib.util
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from tests.helpers import assert_same_tensors

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
ON_LOOPBACK = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to 127.0.0.1
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    nodes = tmp_path / "nodes"
    nodes.mkdir()
    # Not under tmp_path, which is too long for a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        with subprocess.Popen(
            [sys.executable, Path(__file__).with_name("ray_cluster.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(nodes), "CDT_FAST_CACHE": os.devnull},
            cwd=nodes,
        ) as process:
            process.address = next(x for x in process.stdout if x.startswith("ready")).split()[1]
            yield process


@pytest.mark.slow
def test_a_sweep_outlives_a_node_and_gives_the_local_weights(cluster, cli, logs, tmp_path):
    """The nodes have no cache, and the dataset's relative path means nothing to them."""
    line = (
        "sweep --datasets logs.hdf5 --seeds 0 1 2 --steps 1500 --width 8 --layers 1 --batch-size 4"
    )
    line += " --context 3 --device cpu --vary dropout=0.1"
    assert cli(f"{line} --out local")[0] == 0

    command = [
        sys.executable,
        "-m",
        "cdt_fast",
        *f"{line} --out ray --ray {cluster.address}".split(),
    ]
    too_many = [*command, "--threads", "2"]
    refused = subprocess.run(too_many, capture_output=True, text=True, timeout=120)
    assert refused.returncode == 2 and "more than 1 CPU(s)" in refused.stderr
    waiting = [*too_many, "--wait-for-nodes", "--out", "waits"]
    with subprocess.Popen(waiting, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert any("no node has 2 CPU(s); waiting" in x for x in job.stdout)
        finally:
            job.terminate()

    on_second_node = "nodes/*-second/*/*/config.json"
    with subprocess.Popen(command) as job:
        while not list(tmp_path.glob(on_second_node)) and job.poll() is None:
            time.sleep(0.005)
        print(file=cluster.stdin, flush=True)
        assert job.wait(timeout=300) == 0
    assert list(tmp_path.glob(on_second_node)), "no run was cut short"

    policies = list(tmp_path.glob("ray/*/policy.safetensors"))
    assert len(policies) == 3
    for path in policies:
        assert_same_tensors(
            load_file(path), load_file(tmp_path / "local" / path.parent.name / path.name)
        )
    assert cli("report ray")[0] == 0


def test_a_broken_run_travels_to_a_node_and_back_whole(logs, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    from cdt_fast.study.sweep import cluster
    from cdt_fast.study.sweep.job import Order
    from tests.training.test_trainer import interrupted, tiny_trainer

    flags = {"steps": 12, "checkpoint_every": 4, "log_every": 2}
    whole = tiny_trainer(logs, **flags, out=tmp_path / "whole")
    expected = whole.fit()["action_error"]
    interrupted(logs, 7, **flags, out=tmp_path / "run")
    before = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()

    order, threads = Order(whole.config, Path("run")), torch.get_num_threads()
    failure, files = cluster._run_remotely(
        order, threads, whole.plan.data, cluster._pack(tmp_path / "run")
    )
    cluster._unpack(files, tmp_path / "run")
    after = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert failure is None and after[:2] == before[:2]  # with their timings, so not run again
    assert json.loads(after[-1])["action_error"] == expected
    assert [x.step for x in board.Reload().Tensors("action_error")] == [2, 4, 6, 8, 10, 12]


def test_a_policy_to_start_from_travels_to_a_node(logs, tmp_path):
    from cdt_fast.study.sweep import cluster
    from cdt_fast.study.sweep.job import Order
    from tests.helpers import tiny_trainer

    first = tiny_trainer(logs, variant="bc", steps=1)
    first.step()
    config, policy = dataclasses.replace(first.config, init="not/there"), first.policy().contents
    order, threads = Order(config, Path("run")), torch.get_num_threads()
    failure, files = cluster._run_remotely(order, threads, first.plan.data, {}, init=policy)
    assert failure is None
    assert_same_tensors(
        {k: load(files["init.safetensors"])[k] for k in policy.weights}, policy.weights
    )


def test_an_address_where_nothing_listens_gets_one_error(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, err = cli(
            f"sweep --envs hopper --out s --ray 127.0.0.1:{unused.getsockname()[1]}"
        )
    assert status == 2 and "cannot connect" in err
