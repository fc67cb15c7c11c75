"""Compares fast ops with their plain twins, on the very calls that a step makes."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cdt_fast.method import losses
from cdt_fast.ops.autograd import backward
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.interface import AdamState, Dropout, Dual, Ops, Weight
from cdt_fast.ops.reference import ReferenceOps


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]


class Recorder:
    """Stands in for an op set, and keeps a copy of each call's arguments."""

    def __init__(self, ops: Ops) -> None:
        self.ops, self.shards = ops, ops.shards
        self.splits, self.runs_whole = ops.splits, ops.runs_whole
        self.calls: list[Call] = []

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def record(*args: Any) -> Any:
            self.calls.append(Call(op, _Copier(self.ops, new_grads=False).copied(args)))
            return getattr(self.ops, op)(*args)

        return record


class PlainOps(ReferenceOps):
    """Every fast op's twin, by the op's name."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return getattr(losses, op)


class _Twin(PlainOps):
    """The reference, with the ReLUs that the fast op had on.

    Rounding flips a few units near zero, and each flip changes a gradient by far more than rounding
    does. A unit that is wrongly on or off still shows, in the output.
    """

    def __init__(self, relu_outputs: list[Tensor]) -> None:
        self._outputs = iter(relu_outputs)

    def relu(self, x: Tensor) -> Tensor:
        gated = x * (next(self._outputs) > 0)
        return gated + (x.relu() - gated).detach()


class _Copier:
    """Deep copies of arguments, for an op set. Their tensors and weights join `leaves`."""

    def __init__(self, ops: Ops, new_grads: bool = True) -> None:
        self.ops, self.new_grads = ops, new_grads
        self.leaves: list[Any] = []

    def _clone(self, x: Tensor) -> Tensor:
        # In float64 the twin is exact, whatever precision cuBLAS has been set to.
        exact = isinstance(self.ops, _Twin) and x.is_floating_point()
        return x.detach().to(torch.float64 if exact else x.dtype, copy=True)

    def copied(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.leaves.append(self._clone(value).requires_grad_(value.requires_grad))
            return self.leaves[-1]
        if isinstance(value, Weight):
            buffer = value.grad
            if buffer is not None and self.new_grads and self.ops.shards:
                buffer = buffer.new_empty_strided(buffer.shape, buffer.stride())
                buffer.fill_(torch.nan)  # shows up what a kernel leaves unwritten
            own = self._clone(value.value).requires_grad_(buffer is not None)
            self.leaves.append(Weight(own, buffer))
            return self.leaves[-1]
        if isinstance(value, AdamState) and not self.ops.shards:
            value = _summed(value)
        if isinstance(value, AdamState | Dual):
            return type(value)(*self.copied(tuple(vars(value).values())))
        if isinstance(value, tuple):
            items = [self.copied(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value


def _summed(state: AdamState) -> AdamState:
    """With whole gradients, as autograd leaves them."""
    rest = state.splits.sum(0) if len(state.splits) else state.grads[state.shards.shape[1] :]
    grads = torch.cat([state.shards.sum(0), rest])
    return dataclasses.replace(state, grads=grads, shards=state.shards[:0], splits=state.splits[:0])


def prepared(call: Call, ops: Ops) -> tuple[tuple[Any, ...], list[Any]]:
    """Fresh arguments for running a recorded call on `ops`, and the tensors and weights in them."""
    copier = _Copier(ops)
    return copier.copied(call.args), copier.leaves


def results(call: Call, ops: Ops) -> dict[str, Tensor]:
    """All that the call produces: outputs and gradients, or the state that it changes."""
    args, leaves = prepared(call, ops)
    outputs = getattr(ops, call.op)(*args)
    if call.op == "adamw":
        state, change = args[0], args[0].values - call.args[0].values
        # The change alone can be as small as the weights' rounding.
        return {"step": change + 0.01 * state.values, "mean": state.mean, "var": state.variance}
    if outputs is None:
        return {f"state {i}": leaf.float() for i, leaf in enumerate(leaves)}

    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    grad_outputs = [torch.rand(y.shape, generator=generator).sub_(0.4).to(y) for y in outputs]
    live = [i for i, y in enumerate(outputs) if y.requires_grad]  # a missing hinge is a constant
    backward([outputs[i] for i in live], [grad_outputs[i] for i in live])
    found = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            grad = leaf.grad
        elif leaf.grad is None or not ops.shards:
            grad = leaf.value.grad
        else:
            grad = leaf.grad.sum(0) if leaf.grad.dim() > leaf.value.dim() else leaf.grad
        if grad is not None:
            found[f"gradient {i}"] = grad
    return found


def relative_error(got: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """‖got − expected‖ / (‖expected‖ + floor), and infinite if either holds a NaN."""
    got, expected = got.double(), expected.double()
    error = (got - expected).norm() / (expected.norm() + floor + 1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def differences(call: Call, ops: FusedOps) -> dict[str, float]:
    """The relative error of each result. The call must have been recorded with `ops`."""
    watched = copy.copy(ops)
    watched.relu_outputs = []
    got, expected = results(call, watched), results(call, _Twin(watched.relu_outputs))
    # A lone sum, such as the gradient of a head's one bias, can cancel to less than its rounding.
    typical = max(value.abs().mean().item() for value in expected.values())
    return {
        name: relative_error(got[name], value, 0.01 * typical * (value.numel() == 1))
        if name in got
        else torch.inf
        for name, value in expected.items()
    }


def distinct(calls: list[Call]) -> list[Call]:
    """One call of each kind: layers repeat their ops with the same shapes and options."""

    def kind(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.requires_grad
        if isinstance(value, Dropout):
            return value.rate
        if isinstance(value, Weight):
            value = value[:2]
        if isinstance(value, AdamState | Dual):
            value = tuple(vars(value).values())
        return tuple(map(kind, value)) if isinstance(value, tuple) else value

    return list({kind(call): call for call in calls}.values())
