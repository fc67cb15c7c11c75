"""What the benchmarks share. Their data is synthetic: speed does not depend on its values."""

import dataclasses
import functools
import importlib.util
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cdt_fast.config import PRESETS
from cdt_fast.data.store import Chunk, open_store
from cdt_fast.data.termination import Cause
from cdt_fast.data.writer import write_store
from cdt_fast.engine import graph
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.runtime import choose_runtime, triton_runtime
from cdt_fast.method.networks import Architecture
from cdt_fast.training.normalisation import fit_normalisation

OBSERVATIONS, ACTIONS = 17, 6  # Walker2d's and HalfCheetah's
TINY = {"batch_size": 1, "context": 2, "width": 16, "layers": 1, "critic_steps": 2}


class Rig(NamedTuple):
    """Where a case runs. A rehearsal runs a GPU's cases in Triton's interpreter, at a tiny size."""

    device: torch.device
    rehearsal: bool = False
    observations: int = OBSERVATIONS
    options: int = 0  # a choice of so many stands in for as many of the actions

    def settings(self, preset="paper", **changes):
        return settings(preset, **changes | (TINY if self.rehearsal else {}))

    def architecture(self, s):
        shape, choices = (
            (s.context, s.width, s.layers, s.heads),
            (self.options,) * bool(self.options),
        )
        return Architecture(
            self.observations, ACTIONS, *shape, 4 if self.rehearsal else 1000, choices
        )

    def data(self):
        if self.observations != OBSERVATIONS:
            return dataset(20_000, self.observations)
        return dataset(100_000 if self.rehearsal else 1_000_000, options=self.options)

    def runtime(self, backend="auto", precision="auto", matmul="auto", kernels="auto", preset=None):
        if self.rehearsal and backend == "auto":
            stand_in = {"auto": "tf32", "bf16": "fp16"}.get(precision, precision)
            return triton_runtime(self.device, stand_in, kernels)
        if self.device.type == "cuda":
            need_gpu()
        return choose_runtime(str(self.device), backend, precision, matmul, kernels, preset)

    def engine(self, s, runtime):
        data = self.data()
        with runtime.active():
            return Engine(
                data, fit_normalisation(data, None).scaling, self.architecture(s), s, runtime
            )

    def replayed(self, runtime, function):
        """As a graph on a GPU, so that its kernels are timed and not their launches."""
        if self.device.type != "cuda":
            return within(runtime, function)
        with runtime.active():
            replay = graph.capture(function, self.device)
        return lambda keep=function: replay()  # the function holds the graph's tensors


CPU, GPU = Rig(torch.device("cpu")), Rig(torch.device("cuda", 0))
REHEARSAL = Rig(torch.device("cpu"), rehearsal=True)


class UnavailableError(Exception):
    """This machine cannot run the case; the message says why."""


def need_gpu():
    if not torch.cuda.is_available():
        raise UnavailableError("needs a CUDA GPU")


def need(package):
    if importlib.util.find_spec(package) is None:
        raise UnavailableError(f"needs {package}")


def wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="cdt_fast_bench")


def store_folder(steps, observations=OBSERVATIONS, options=0):
    return Path(scratch().name, f"{steps}x{observations}x{options}")


def dataset(steps=1_000_000, observations=OBSERVATIONS, options=0):
    if not (folder := store_folder(steps, observations, options)).exists():
        _write(folder, steps, observations, options)
    return open_store(folder, "synthetic")


def _write(folder, steps, observations, options):
    rng, rows = np.random.default_rng(0), min(steps, 100_000)
    chunk = Chunk(
        rng.standard_normal((rows, observations), np.float32),
        rng.uniform(-1, 1, (rows, ACTIONS)).astype(np.float32),
        rng.standard_normal(rows, np.float32),
        ends := np.arange(1000, rows + 1, 1000),
        np.full(len(ends), Cause.TIMEOUT),
    )
    if options:
        actions = np.c_[chunk.actions[:, options:], rng.integers(options, size=rows)]
        chunk = chunk._replace(actions=actions.astype(np.float32))
    folder.mkdir()
    write_store(folder, "synthetic", [chunk] * (steps // rows))


def settings(preset="paper", **changes):
    return dataclasses.replace(PRESETS[preset], **changes)


def within(runtime, function):
    """`function` under the runtime's device and precision, as the trainer calls its step."""

    def call():
        with runtime.active():
            function()

    return call
