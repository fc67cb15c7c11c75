"""The CPU's ops for whole networks, at random sizes: with and without gradients, and in bf16."""

import ctypes
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cdt_fast import _C
from cdt_fast.config import Settings
from cdt_fast.engine.parity import Recorder, differences, distinct, relative_error
from cdt_fast.engine.runtime import cpu_runtime
from cdt_fast.engine.selfcheck import TOLERANCE, shake, tolerance
from cdt_fast.method.cdt_v.least_squares import LeastSquares
from cdt_fast.method.cdt_v.perceptron import Perceptron
from cdt_fast.method.learner import Learner
from cdt_fast.method.networks import EVERY_STEP, LAST_STEP, Architecture
from cdt_fast.method.preparation import Compute
from cdt_fast.ops.cpu import matmul
from cdt_fast.ops.interface import Batch
from cdt_fast.ops.reference import ReferenceOps
from tests.helpers import random_batch

pytestmark = pytest.mark.skipif(matmul.libraries() == ["mm"], reason="needs oneDNN or MKL")
QUICKLY = settings(max_examples=12, derandomize=True, deadline=None)
MICROKERNEL = ctypes.CFUNCTYPE(
    None, *[ctypes.c_int64] * 6, ctypes.c_bool, *[ctypes.c_void_p] * 3, ctypes.c_bool
)
LEVELS = list(_C.SIMD_LEVELS)


@st.composite
def sizes(draw):
    heads = draw(st.sampled_from([1, 1, 2, 3]))
    width = heads * draw(st.integers(-(-8 // heads), 70 // heads))
    observations, actions, context, layers, times = (
        draw(st.integers(1, x)) for x in (9, 3, 9, 3, 9)
    )
    return Architecture(observations, actions, context, width, layers, heads, times)


def shaken(size, ops, dropout=0.0):
    learner = Learner(size, Settings(steps=1, dropout=dropout), ops, torch.device("cpu"))
    shake(learner)
    return learner


def ops_for(precision, level, shards):
    return cpu_runtime(precision, "auto", level, shards).ops


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("level", LEVELS)
@QUICKLY
@given(sizes(), st.integers(1, 23), st.integers(1, 5), st.sampled_from([0, 0.2]))
def test_any_size_matches_the_twin(precision, level, size, windows, shards, dropout):
    ops = ops_for(precision, level, shards)
    recorder = Recorder(ops)
    shaken(size, recorder, dropout).step(random_batch(size, windows))
    calls = distinct([call for call in recorder.calls if call.op == "trunk"])
    assert len(calls) == 3
    for call in calls:
        errors = differences(call, ops)
        assert max(errors.values()) < tolerance(size, precision), errors
        assert (errors["output 0"] > 1e-5) == (precision == "bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("level", LEVELS)
@QUICKLY
@given(sizes(), st.integers(1, 23), st.integers(1, 5), st.sampled_from([0, 0.2]))
def test_a_pass_without_gradients_matches_too_with_or_without_prepared_weights(
    precision, level, size, windows, shards, dropout
):
    ops, batch = ops_for(precision, level, shards), random_batch(size, windows)
    learners = [shaken(size, x, dropout) for x in (ops, ReferenceOps())]
    for role, steps in ("policy", LAST_STEP), ("reward", LAST_STEP), ("policy", EVERY_STEP):
        fast, plain = (learner.frozen(role) for learner in learners)
        for weights in fast.trunk, ops.prepared(fast.trunk, size.heads):
            fast.trunk = weights
            with torch.no_grad():
                got, expected = (x.hidden(batch, (batch.actions,), steps) for x in (fast, plain))
            assert relative_error(got, expected) < tolerance(size, precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("level", LEVELS)
@QUICKLY
@given(st.integers(1, 70), st.integers(1, 700), st.integers(1, 5))
def test_a_perceptron_matches_its_twin_trained_frozen_or_without_gradients(
    precision, level, inputs, rows, shards
):
    ops, generator = ops_for(precision, level, shards), torch.Generator().manual_seed(rows)
    optimizer = LeastSquares(inputs, 0, 1, Settings(), generator, Compute(ops)).optimizer
    optimizer.state.values.add_(torch.randn(len(optimizer.state.values), generator=generator) / 10)
    x, recorder = torch.randn(rows, 1, inputs, generator=generator), Recorder(ops)
    Perceptron(optimizer.weights, recorder)(x)
    with_gradients = Perceptron(optimizer.frozen(), recorder)(x.clone().requires_grad_())
    for call in recorder.calls:
        errors = differences(call, ops)
        assert len(errors) > 1 and max(errors.values()) < TOLERANCE[precision], errors
    with torch.no_grad():
        assert torch.equal(Perceptron(optimizer.weights, ops)(x), with_gradients)


@pytest.mark.parametrize("shards", [2, 5])
def test_threads_that_share_a_lone_sequence_give_what_one_does(shards):
    size = Architecture(3, 2, context=23, width=100, layers=2, heads=1, time_steps=4)
    batch = random_batch(size, 1)
    alone, shared = (shaken(size, ops_for("fp32", LEVELS[-1], x))["policy"] for x in (1, shards))
    assert relative_error(shared(batch), alone(batch)) < 1e-6


def test_no_windows_give_no_rows():
    size = Architecture(3, 2, context=4, width=16, layers=2, heads=1, time_steps=4)
    batch = Batch(*(field[:0] for field in random_batch(size, 1)))
    assert shaken(size, ops_for("fp32", LEVELS[-1], 2))["policy"](batch).shape == (0, 4, 16)


def test_an_input_that_changes_before_the_backward_pass_is_refused():
    size = Architecture(3, 2, context=4, width=16, layers=2, heads=1, time_steps=4)
    batch = random_batch(size, 2)
    result = shaken(size, ops_for("fp32", LEVELS[-1], 2))["policy"](batch)
    batch.observations.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_nan_reaches_the_result_of_its_own_window_alone(precision):
    size = Architecture(3, 2, context=4, width=16, layers=2, heads=1, time_steps=4)
    batch = random_batch(size, 5)
    batch.observations[2, 0, 1] = torch.nan
    result = shaken(size, ops_for(precision, LEVELS[-1], 2))["policy"](batch)
    assert result.isnan().all(-1).all(-1).tolist() == [False, False, True, False, False]
    assert result[[0, 1, 3, 4]].isfinite().all()


def test_the_bf16_microkernel_gets_its_operands_in_onednns_layout(monkeypatch):
    """A stand-in reads them as oneDNN documents: rows on the left, pairs of rows on the right."""

    def matrix(address, kind, rows, stride, columns):
        count = (rows - 1) * stride + columns
        flat = np.ctypeslib.as_array((kind * count).from_address(address))
        steps = stride * flat.itemsize, flat.itemsize
        return np.lib.stride_tricks.as_strided(flat, (rows, columns), steps)

    def widened(halves):
        return (halves.astype(np.uint32) << 16).view(np.float32)

    @MICROKERNEL
    def microkernel(m, n, k, a_stride, b_stride, c_stride, add, a, b, c, is_paired):
        seen.add((is_paired, k % 2))
        left = widened(matrix(a, ctypes.c_uint16, m, a_stride, k))
        pairs = widened(matrix(b, ctypes.c_uint16, k // 2, 2 * b_stride, 2 * n))
        right = pairs.reshape(k // 2, n, 2).transpose(0, 2, 1).reshape(k, n)
        out = matrix(c, ctypes.c_float, m, c_stride, n)
        out[...] = left @ right + (out if add else 0)

    seen, ops = set(), ops_for("bf16", LEVELS[-1], 1)
    points = list(matmul.entry_points(matmul.libraries()[0]))
    points[1:3] = ctypes.cast(microkernel, ctypes.c_void_p).value, 0
    monkeypatch.setattr(matmul, "entry_points", lambda _: tuple(points))
    size = Architecture(3, 2, context=3, width=71, layers=2, heads=1, time_steps=4)
    recorder = Recorder(ops)
    shaken(size, recorder).step(random_batch(size, 3))
    assert max(differences(recorder.calls[0], ops).values()) < tolerance(size, "bf16")
    assert seen == {(True, 0)}


def test_a_failure_on_any_thread_is_an_exception():
    ops = ops_for("fp32", LEVELS[-1], 2)
    side = 2**27  # no machine has room to transpose this
    operands = 2, side, side, (64, 2, False), (64, side, True), 64, side, False
    with pytest.raises(MemoryError):
        ops.kernels._native.matmul(2, (1, 0, 0, 0, 0), *operands)


def test_a_call_with_the_threads_asleep_returns_or_raises_as_any_does():
    assert _C.with_threads_asleep(lambda: "done") == "done"
    with pytest.raises(ZeroDivisionError):
        _C.with_threads_asleep(lambda: 1 / 0)


def test_a_window_that_fills_asks_the_microkernel_for_few_shapes(monkeypatch):
    """It compiles and keeps a kernel for each."""

    @MICROKERNEL
    def microkernel(*arguments):
        shapes.add(arguments[:7])

    shapes, counts, ops = set(), [], ops_for("fp32", LEVELS[-1], 1)
    address = ctypes.cast(microkernel, ctypes.c_void_p).value
    monkeypatch.setattr(matmul, "entry_points", lambda _: (address, 0, 0, 0, 0))
    size = Architecture(3, 2, context=300, width=8, layers=2, heads=1, time_steps=4)
    policy = shaken(size, ops).frozen("policy")
    for steps in range(1, 301):
        batch = random_batch(dataclasses.replace(size, context=steps), 1)
        with torch.no_grad():
            policy.hidden(batch, (batch.actions,), LAST_STEP)
        counts.append(len(shapes))
    assert 0 < counts[130] == counts[-1] < 200
