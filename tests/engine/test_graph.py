"""Capture and streams, against a stand-in for CUDA that notes the order of the calls."""

import contextlib
import gc
import itertools
import threading
from unittest import mock

import pytest
import torch

from cdt_fast.engine import graph, replay

GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    events, pool = [], [mock.Mock(name=f"stream {i}") for i in range(graph.POOLED_STREAMS)]
    in_turn, current = itertools.cycle(pool), [mock.Mock(name="default stream")]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        try:
            yield
        finally:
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


def test_every_call_of_a_recorded_step_is_on_the_stream_of_its_capture(cuda):
    """A variant may keep a tensor with its history, which holds the stream of the first call."""
    streams, runtime = [], mock.Mock(taped=False, device=GPU)
    replay.record(lambda: streams.append(torch.cuda.current_stream(GPU)), runtime, lambda: None)
    assert set(streams) == {event[1] for event in cuda if event[0] == "begin"}


@pytest.fixture
def mortal_graphs(cuda, monkeypatch):
    class Graph:
        def replay(self):
            cuda.append(("replay",))

        def __del__(self):
            cuda.append(("destroyed",))

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)


def test_a_graph_that_is_dropped_during_a_capture_outlasts_it(cuda, mortal_graphs):
    older = [graph.capture(lambda: None, GPU)]

    def drop_in_another_thread():
        thread = threading.Thread(target=older.clear)
        thread.start()
        thread.join()

    cuda.clear()
    newer = graph.capture(drop_in_another_thread, GPU, warm_up=lambda: None)
    newer()
    assert [x[0] for x in cuda] == ["clear", "begin", "end", "clear", "destroyed", "replay"]


def test_at_other_times_a_dropped_graph_frees_its_memory_at_once(cuda, mortal_graphs):
    graph.capture(lambda: None, GPU)
    assert cuda[-1] == ("destroyed",)
