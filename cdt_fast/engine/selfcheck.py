"""Before training on a GPU, checks the fast path against the reference ops."""

import dataclasses
from typing import NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from cdt_fast.acting.actor import Actor
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.parity import Recorder, differences, distinct, relative_error
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.errors import TrainingError
from cdt_fast.method.learner import Learner
from cdt_fast.method.networks import Architecture
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.interface import Batch, Ops
from cdt_fast.ops.reference import ReferenceOps

# Relative errors. Only these ops have products that the precision rounds; the rest err by 1e-6.
ROUNDED_OPS = ("trunk", "embed", "attention", "mlp")
# About three times what a paper-size trunk errs by.
TOLERANCE = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 3e-2}
ACTING_EPISODES = 16


def tolerance(size: Architecture, precision: str, op: str = "trunk") -> float:
    depth = max(size.layers / 3, 1) if op == "trunk" else 1
    narrowness = 100 if size.width < 8 else 1  # a LayerNorm of so few numbers magnifies rounding
    return TOLERANCE[precision if op in ROUNDED_OPS else "fp32"] * depth * narrowness


def self_check(engine: Engine) -> None:
    """Raises TrainingError on a mismatch. The engine must be untrained, and is left so."""
    start = engine.snapshot()
    engine.step(replay=False)
    _check_batch(engine, step=0)
    _check_ops_and_losses(engine)
    _check_acting(engine)
    engine.step(replay=False)
    direct = engine.snapshot()

    # The second replay shows a graph that froze its windows, masks or rates.
    engine.restore(start)
    engine.step()
    engine.step()
    _check_batch(engine, step=1)
    replayed = engine.snapshot()
    for part in ("clock", "totals", "dual", "mean.", "variance.", "policy.", "reward."):
        if any(name.startswith(part) for name in direct):
            error = relative_error(_joined(replayed, part), _joined(direct, part))
            if error > TOLERANCE["fp32"]:
                _fail("the CUDA graph", f"{part.rstrip('.')} is off by {error:.1e} after a replay")
    engine.restore(start)


def _joined(state: dict[str, Tensor], prefix: str) -> Tensor:
    return torch.cat([x.flatten() for name, x in state.items() if name.startswith(prefix)])


def _check_batch(engine: Engine, step: int) -> None:
    settings = engine.learner.settings
    expected = empty_batch(engine.data, settings)
    HostSampler(engine.data, engine.scaling, expected).fill(settings.seed, step)
    for name, got, wanted in zip(Batch._fields, engine.feed.batch, expected, strict=True):
        if not torch.equal(got.cpu(), wanted):
            _fail("the sampler", f"{name} differ from the C++ sampler's")


def shake(learner: Learner) -> None:
    """Fresh weights have zero biases, unit gains and flat attention, which hide mistakes."""
    generator, deviation = torch.Generator().manual_seed(1), max(learner.size.width, 25) ** -0.5
    for _, weight in sorted(learner.weights().items()):
        weight += deviation * torch.randn(weight.shape, generator=generator).to(weight.device)


def _one_step(engine: Engine, ops: Ops) -> Learner:
    # At the start of a warm-up, even a wrong update would be too small to see.
    settings = dataclasses.replace(engine.learner.settings, warmup_steps=0, learning_rate=0.01)
    learner = Learner(engine.learner.size, settings, ops, engine.runtime.device)
    shake(learner)
    learner.step(engine.feed.batch)
    return learner


def _check_ops_and_losses(engine: Engine) -> None:
    """Gradients are compared op by op, where rounding cannot flip a hinge."""
    size, ops, precision = engine.learner.size, engine.runtime.ops, engine.runtime.precision
    assert isinstance(ops, FusedOps)
    recorder = Recorder(ops)
    fast = _one_step(engine, cast(Ops, recorder))
    for call in distinct(recorder.calls):
        for result, error in differences(call, ops).items():
            if error > tolerance(size, precision, call.op):
                _fail(f"op {call.op}", f"its {result} is off by {error:.1e} from the reference")
    error = relative_error(fast.totals, _one_step(engine, ReferenceOps()).totals)
    # A small batch's losses are those of a few numbers, whose errors do not average out.
    if error > 3 * tolerance(size, precision):
        _fail("the whole step", f"its losses are off by {error:.1e} from the reference")


def _check_acting(engine: Engine) -> None:
    """While the window fills, once it is full, and replayed on new windows with fewer episodes."""
    size, runtime, plain = engine.learner.size, engine.runtime, choose_runtime("cpu", "reference")
    learner = Learner(size, engine.learner.settings, plain.ops, plain.device)
    shake(learner)
    actors = [Actor(size, learner.weights(), where) for where in (runtime, plain)]
    rng = np.random.default_rng(0)
    many = ACTING_EPISODES
    for count, steps in ((many, 1), (many, size.context), (many - 1, size.context)):
        shapes = (), (size.observation_dim,), (size.action_dim,), ()
        fields: list[np.ndarray]
        fields = [rng.standard_normal((count, steps, *shape), np.float32) for shape in shapes]
        fields += [rng.integers(size.time_steps, size=count, dtype=np.int32)]
        fields += [np.full(count, steps, np.int32)]
        answers = (actor([field.copy() for field in fields]) for actor in actors)
        for name, got, wanted in zip(("actions", "rewards"), *answers, strict=True):
            # Both are scaled to about 1, though a few of them may happen to lie near 0.
            error = np.sqrt(np.mean(np.square(got - wanted)) / max(np.mean(np.square(wanted)), 1))
            if not error <= tolerance(size, runtime.precision):
                _fail("acting", f"its {name} are off by {error:.1e} from the reference")


def _fail(place: str, detail: str) -> NoReturn:
    raise TrainingError(
        f"the self-check failed in {place}: {detail}. Nothing was trained. "
        "Use --backend reference on this machine."
    )
