"""The check runs on GPUs, but is the same code for any fused back end."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

from cdt_fast.acting import selfcheck
from cdt_fast.acting.actor import Actor
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.preparing import compute_on
from cdt_fast.engine.runtime import triton_runtime
from cdt_fast.engine.selfcheck import TOLERANCE, check_fit, self_check
from cdt_fast.errors import TrainingError
from cdt_fast.method import losses
from cdt_fast.method.cdt_v.least_squares import verify
from cdt_fast.ops.cpu import tape
from cdt_fast.ops.cpu.kernels import CpuKernels
from cdt_fast.ops.cpu.trunk import TrunkKernels
from tests.helpers import (
    FAST_BACKENDS,
    TRITON_DEVICE,
    VARIANTS,
    assert_same_tensors,
    runtime_for,
    tiny_trainer,
)


def triton_engine(logs, kernels, **changes):
    cpu = tiny_trainer(logs, **changes).engine
    runtime = triton_runtime(torch.device(TRITON_DEVICE), "tf32", kernels)
    with runtime.active():
        return Engine(cpu.data, cpu.scaling, cpu.learner.size, cpu.learner.settings, runtime)


def checked(runtime):
    return compute_on(runtime)._replace(verify=partial(check_fit, runtime.precision))


@pytest.mark.parametrize("backend", FAST_BACKENDS[1:])
@pytest.mark.parametrize(("inputs", "actions"), [(23, 0), (1, 3)])
def test_a_critics_fit_matches_the_reference(backend, inputs, actions, monkeypatch):
    verify(inputs, actions, checked(runtime_for(backend, monkeypatch)))


def test_a_wrong_kernel_in_a_critics_fit_is_caught(logs, monkeypatch):
    right = TrunkKernels.perceptron_backward

    def wrong(kernels, x, blocks, *rest):
        right(kernels, x, blocks, *rest)
        tape.run(blocks[0].mlp.down.grad.neg_)

    monkeypatch.setattr(TrunkKernels, "perceptron_backward", wrong)
    with pytest.raises(TrainingError, match="the critic's fit"):
        tiny_trainer(logs, variant="cdt-v", precision="bf16")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_right_step_passes_and_is_left_untrained(variant, logs):
    engine = tiny_trainer(logs, variant=variant, dropout=0.1, steps=5).engine
    before = engine.snapshot()
    self_check(engine)
    assert engine.steps_done == 0
    assert_same_tensors(engine.snapshot(), before)


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, every Trainer runs the check")
@pytest.mark.parametrize("kernels", ["layers", "parts"])
@pytest.mark.slow
def test_tf32s_rounding_raises_no_false_alarm(kernels, logs, monkeypatch):
    """Tensor cores drop the last 13 bits of a product's inputs. The interpreter is made to, too."""
    from triton.runtime.interpreter import InterpreterBuilder

    exact, rounded_products = InterpreterBuilder.create_dot, []

    def rounded(self, a, b, c, precision, *rest):
        if precision.name == "TF32":
            rounded_products.append(precision)
            a, b = a.clone(), b.clone()
            for x in (a, b):
                x.data = (x.data.view(np.int32) & ~0x1FFF).view(np.float32)
        return exact(self, a, b, c, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", rounded)
    size = {"batch_size": 1, "context": 20, "width": 128, "heads": 1, "dropout": 0.1}
    monkeypatch.setitem(TOLERANCE, "tf32", TOLERANCE["tf32"] / 2)  # with room to spare
    monkeypatch.setattr(selfcheck, "EPISODES", 2)
    self_check(engine := triton_engine(logs, kernels, layers=1, **size))
    selfcheck.check_acting(engine)
    assert rounded_products


@pytest.mark.parametrize(
    ("kernel", "output", "op"),
    [
        ("embed_forward", lambda args: args[-1], "embed"),
        ("time_backward", lambda args: args[-1], "embed"),
        ("attention_backward", lambda args: args[-2], "attention"),
        ("relu_backward", lambda args: args[1].grad, "mlp"),
        ("add_norm_backward", lambda args: args[-2], "add_norm"),
        ("action_backward", lambda args: args[-1], "action_error"),
        ("reward_forward", lambda args: args[-1], "reward_loss"),
        ("adamw", lambda args: args[0].mean, "adamw"),
        ("finish_step", lambda args: args[2][1].state, "finish_step"),
    ],
)
def test_a_kernel_that_is_off_by_a_little_is_named(kernel, output, op, logs, monkeypatch):
    right, engine = getattr(CpuKernels, kernel), tiny_trainer(logs, matmul="mm").engine

    def wrong(self, *args):
        right(self, *args)
        if output(args) is not None:
            output(args).mul_(1.03)

    monkeypatch.setattr(CpuKernels, kernel, wrong)
    with pytest.raises(TrainingError, match=rf"op {op}: .*--backend reference"):
        self_check(engine)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kernel", "output"),
    [
        ("layers_forward", lambda args: args[4]),
        ("weight_gradients", lambda args: args[1].blocks[0].mlp_norm.grad),
        ("embed_backward", lambda args: args[-1]),
    ],
)
def test_a_layer_kernel_that_is_off_by_a_little_is_caught(kernel, output, logs, monkeypatch):
    engine = triton_engine(logs, "layers", width=16, heads=1, layers=1, batch_size=1)
    right = getattr(engine.runtime.ops.kernels, kernel)

    def wrong(*args):
        result = right(*args)
        if output(args) is not None:
            output(args).mul_(1.02)
        return result

    monkeypatch.setattr(engine.runtime.ops.kernels, kernel, wrong)
    with engine.runtime.active(), pytest.raises(TrainingError, match="op trunk"):
        self_check(engine)


def test_tf32_does_not_excuse_an_op_that_it_does_not_round(logs, monkeypatch):
    engine, right = tiny_trainer(logs).engine, CpuKernels.reward_forward
    engine.runtime = dataclasses.replace(engine.runtime, precision="tf32")
    monkeypatch.setattr(CpuKernels, "reward_forward", lambda *a: right(*a) or a[-1].mul_(1.0005))
    with pytest.raises(TrainingError, match="op reward_loss"):
        self_check(engine)


def test_acting_that_replays_stale_windows_is_caught(logs, monkeypatch):
    right, answers = Actor._from_tape, {}

    def stale(self, role, recent, first_step):
        answer = right(self, role, recent, first_step).copy()
        return answers.setdefault((role, recent[0].shape[1]), answer)[: len(answer)]

    monkeypatch.setattr(Actor, "_from_tape", stale)
    with pytest.raises(TrainingError, match="in acting: its actions"):
        selfcheck.check_acting(tiny_trainer(logs).engine)


def test_an_equation_that_was_changed_is_not_replaced_by_its_kernel_in_silence(logs, monkeypatch):
    def action_error(hidden, head, batch):
        proposed = losses.proposed_actions(hidden, head)
        return proposed, losses.mean((proposed - batch.actions).abs().sum(-1), batch)

    monkeypatch.setattr(losses, "action_error", action_error)
    with pytest.raises(TrainingError, match=r"op action_error: .* take its @fused off"):
        tiny_trainer(logs)

    monkeypatch.delitem(losses.FUSED, "action_error")
    trainers = [tiny_trainer(logs, backend=name) for name in ("cpu", "reference")]
    for trainer in trainers * 3:
        trainer.step()
    assert trainers[0].metrics() == pytest.approx(trainers[1].metrics(), rel=1e-4)


def test_a_wrong_update_is_caught_despite_the_papers_long_warm_up(logs, monkeypatch):
    right = CpuKernels.adamw

    def too_far(self, state, schedule):
        right(self, dataclasses.replace(state, learning_rate=1.1 * state.learning_rate), schedule)

    monkeypatch.setattr(CpuKernels, "adamw", too_far)
    with pytest.raises(TrainingError, match="op adamw: its step"):
        self_check(tiny_trainer(logs, preset="paper").engine)


def test_a_graph_that_froze_its_windows_is_caught(logs):
    engine = tiny_trainer(logs).engine

    def replay():
        engine.feed._sampler.fill(0, 0)
        engine.learner.step(engine.feed.batch)

    engine._replay = replay
    with pytest.raises(TrainingError, match="the sampler"):
        self_check(engine)


def test_a_graph_that_drops_an_update_is_caught(logs):
    engine = tiny_trainer(logs).engine

    def replay():
        engine.device_step()
        engine.learner.optimizers["reward"].state.variance.zero_()

    engine._replay = replay
    with pytest.raises(TrainingError, match="the CUDA graph"):
        self_check(engine)
