"""Capture and streams, against a stand-in for CUDA that notes the order of the calls."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch

from cdt_fast.engine import graph

GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    events, pool = [], [mock.Mock(name=f"stream {i}") for i in range(graph.POOLED_STREAMS)]
    in_turn, current = itertools.cycle(pool), [mock.Mock(name="default stream")]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    @contextlib.contextmanager
    def recording(_, stream, capture_error_mode):
        events.append(("begin", stream, capture_error_mode))
        yield
        events.append(("end",))

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(in_turn))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(
        torch._C, "_cuda_clearCublasWorkspaces", lambda: events.append(("clear",)), raising=False
    )
    return events


def test_a_capture_gets_a_cublas_workspace_that_no_stream_keeps(cuda):
    graph.capture(lambda: cuda.append(("call", gc.isenabled())), GPU)
    warm_up = [("call", True)] * graph.WARM_UP_CALLS
    capture = [("begin", mock.ANY, "thread_local"), ("call", False), ("end",)]
    assert cuda == [*warm_up, ("clear",), *capture, ("clear",)]
    assert gc.isenabled()


def test_no_capture_lands_on_a_stream_that_a_run_is_using(cuda):
    with graph.own_stream(GPU):
        runs = torch.cuda.current_stream(GPU)
        for _ in range(2 * graph.POOLED_STREAMS):
            graph.capture(lambda: None, GPU)
    captured = {event[1] for event in cuda if event[0] == "begin"}
    assert len(captured) == graph.POOLED_STREAMS - 1
    assert runs not in captured
    runs.synchronize.assert_called_once()
