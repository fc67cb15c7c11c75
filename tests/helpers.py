"""Small inputs that tests and benchmarks share."""

import h5py
import numpy as np
import pytest
import torch

from cdt_fast import _C
from cdt_fast.config import TrainConfig
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.method.networks import Architecture
from cdt_fast.ops.cpu.matmul import libraries
from cdt_fast.ops.interface import Batch
from cdt_fast.training.trainer import Trainer

ORACLE_VARIANTS = ["cdt", "dt-cr", "dt-r", "dt", "bc"]
VARIANTS = [*ORACLE_VARIANTS, "cdt-v"]
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAST_BACKENDS = [
    pytest.param("triton-layers", marks=pytest.mark.triton),
    pytest.param("triton-parts", marks=pytest.mark.triton),
    *(f"cpu-{level}" for level in _C.SIMD_LEVELS),
    *(f"cpu-{library}" for library in libraries()[1:]),
]
BACKENDS = ["reference", *FAST_BACKENDS]
TINY = {"preset": "quick", "batch_size": 3, "context": 4, "width": 12, "layers": 2, "heads": 2}
TINY |= {"critic_steps": 50}


def backend_flags(name, monkeypatch):
    """The settings that choose one of `BACKENDS`, in fp32."""
    backend, _, detail = name.partition("-")
    if detail in _C.SIMD_LEVELS:
        monkeypatch.setenv("CDT_FAST_SIMD", detail)
    return {
        "device": TRITON_DEVICE if backend == "triton" else "cpu",
        "backend": backend,
        "precision": "fp32",
        "matmul": detail if detail in libraries() else "auto",
        "kernels": detail if backend == "triton" else "auto",
    }


def shape_for(backend):
    """What a tiny network must change to run on this back end."""
    return {"width": 16, "heads": 1} if backend == "triton-layers" else {}


def runtime_for(name, monkeypatch):
    return choose_runtime(**backend_flags(name, monkeypatch))


def tiny_trainer(dataset, **changes):
    return Trainer(TrainConfig(**{"dataset": dataset, "device": "cpu", **TINY, **changes}))


def assert_same_tensors(a, b):
    assert a.keys() == b.keys()
    for name in a:
        assert torch.equal(a[name].cpu(), b[name].cpu()), name


def architecture(settings, observation_dim=5, action_dim=3, time_steps=11, choices=()):
    shape = settings.context, settings.width, settings.layers, settings.heads
    return Architecture(observation_dim, action_dim, *shape, time_steps, choices)


def random_batch(size, windows, seed=0, device="cpu"):
    """Windows of all lengths, some past the time table's end, with noise as their padding."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(windows, size.context, *shape, generator=generator)

    def integers(low, high):
        return torch.randint(low, high, (windows,), generator=generator, dtype=torch.int32)

    lengths = integers(1, size.context + 1)
    lengths[0] = size.context
    fields = noise(), noise(size.observation_dim), noise(size.action_dim).tanh(), noise()
    return Batch(*(x.to(device) for x in (*fields, integers(0, size.time_steps + 2), lengths)))


def episodes(lengths, observation_dim=5, action_dim=3, seed=0):
    """D4RL's arrays for a task that can be learned: the reward is a function of the step."""
    rng = np.random.default_rng(seed)
    observations = rng.standard_normal((sum(lengths), observation_dim), np.float32)
    mixing = rng.standard_normal((observation_dim, action_dim), np.float32)
    actions = np.tanh(observations @ mixing / 2)
    terminals = np.zeros(sum(lengths), bool)
    terminals[np.cumsum(lengths) - 1] = True
    return {
        "observations": observations,
        "actions": actions,
        "rewards": 3 + observations[:, 0] + actions[:, 0],
        "terminals": terminals,
    }


def with_choices(lengths=(1, 2, 30, 7, 19)):
    """Its actions are an id among 0, 1 and 5, an amount, and a one-hot of two."""
    arrays = episodes(lengths)
    ids, amounts, switch = arrays["actions"].T
    ids = np.array([0, 1, 5])[np.digitize(ids, np.quantile(ids, [0.3, 0.7]))]
    return arrays | {"actions": np.c_[ids, amounts, switch > 0, switch <= 0].astype(np.float32)}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path
