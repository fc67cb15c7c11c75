"""Joins what kernels have computed to autograd, which then only routes activations' gradients."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cdt_fast.ops.interface import Weight

Backward = Callable[..., tuple[Tensor | None, ...]]


class _Node(torch.autograd.Function):
    """Attaches outputs that are already computed to their inputs, with a closure as backward."""

    @staticmethod
    def forward(
        ctx: Any, backward: Backward, outputs: tuple[Tensor, ...], read: Any, *inputs: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.run = backward
        ctx.save_for_backward(*read)
        # Aliases: the closure holds the originals, which must not hold this node in turn.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # raises if one has changed since, or on a second pass
        run, ctx.run = ctx.run, None  # frees the saved activations as the pass goes
        return None, None, None, *run(*grads)


def attach(
    backward: Backward,
    outputs: tuple[Tensor, ...],
    inputs: tuple[Tensor, ...],
    weights: Any,
    read: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """`backward` gives the gradients of `inputs`, and overwrites the grads of `weights`.

    It may also `read` tensors that the caller holds, and so could change.
    """
    if not torch.is_grad_enabled():
        return outputs
    weights = list(leaves(weights))

    def adding(*grads: Tensor | None) -> tuple[Tensor | None, ...]:
        earlier = [(x.live_grad, x.live_grad.clone()) for x in weights if x.is_written]
        d_inputs = backward(*grads)
        for grad, part in earlier:
            grad.add_(part)
        for weight in weights:
            if weight.written is not None:
                weight.written.add(id(weight.grad))
        return *d_inputs, *[None] * len(weights)

    values = [weight.value for weight in weights]
    return _Node.apply(adding, outputs, (*read, *values), *inputs, *values)


def leaves(weights: Any) -> Iterator[Weight]:
    if isinstance(weights, Weight):
        yield weights
    elif isinstance(weights, tuple):
        for part in weights:
            yield from leaves(part)
