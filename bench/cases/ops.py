"""Each fast op beside its plain twin, forward and backward, as a paper-size step first calls it.

Attention, the MLP and the trunk include their matrix products.
"""

import functools
from functools import partial

import torch

from bench.common import CPU
from cdt_fast.engine.parity import PlainOps, Recorder, prepared
from cdt_fast.method.learner import Learner
from cdt_fast.method.losses import FUSED
from cdt_fast.ops.interface import OPS, Weight


@functools.cache
def _first_calls(rig):
    calls = []
    name, choices = ("matmul", ("auto", "mm")) if rig == CPU else ("kernels", ("layers", "parts"))
    for choice in choices:  # the first runs the trunk whole, and the second by parts
        runtime = rig.runtime(**{name: choice})
        source, recorder = rig.engine(rig.settings(), runtime), Recorder(runtime.ops)
        with runtime.active():
            source.step()
            Learner(source.learner.size, rig.settings(), recorder, rig.device).step(
                source.feed.batch
            )
        calls += recorder.calls
    return {call.op: call for call in reversed(calls)}


def _op(name, rig, backend):
    runtime = rig.runtime(backend)
    ops = PlainOps() if backend == "reference" else runtime.ops
    args, leaves = prepared(_first_calls(rig)[name], ops)
    function, pulls = getattr(ops, name), []
    inputs = [leaf.value if isinstance(leaf, Weight) else leaf for leaf in leaves]
    inputs = [x for x in inputs if x.requires_grad]
    # The plain optimiser shrinks its gradient in place, down to denormals.
    grads = args[0].grads.clone() if name == "adamw" else None

    def call():
        if grads is not None:
            args[0].grads.copy_(grads)
        outputs = function(*args)
        if outputs is not None:
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            pulls[:] = pulls or [torch.randn_like(y) for y in outputs]
            torch.autograd.grad(outputs, inputs, pulls, allow_unused=True)

    return rig.replayed(runtime, call)


def groups(rig):
    return {
        f"op {name}": {
            "plain": partial(_op, name, rig, "reference"),
            "fused": partial(_op, name, rig, "auto"),
        }
        for name in (*OPS, *FUSED)
    }
