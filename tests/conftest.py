import importlib.util
import os

import pytest
import torch

from bench.interpreter import quicken
from tests.helpers import episodes, write_hdf5

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)  # enough to test threading, without each worker taking every core

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


@pytest.fixture(autouse=True)
def quicker_interpreter(request, monkeypatch):
    if not GPU and request.node.get_closest_marker("triton"):
        quicken(monkeypatch.setattr)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("triton") and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CDT_FAST_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def logs(tmp_path):
    """A file whose episodes include one step, and fewer than any test's context."""
    return write_hdf5(tmp_path / "logs.hdf5", episodes([1, 2, 30, 7, 1, 19, 3]))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("cdt_fast.training.callbacks.Plots.on_end", lambda *_: None)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    pytest.importorskip("tyro")
    from cdt_fast.cli import main

    def run(line):
        try:
            main(line.split())
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    return run
