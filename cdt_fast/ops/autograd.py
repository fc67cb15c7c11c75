"""Starts a backward pass from given gradients of the outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda outputs, *_: outputs)  # one call to a function mode, as theirs are
def backward(
    outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()
) -> Any:
    """The gradients of `inputs`, None for one unused. With no inputs, it adds to leaves' `grad`.

    `torch.autograd.grad` and `backward` import SymPy to compare shapes, which takes longer than a
    short run's steps. The engine that they call compares them again.
    """
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs),
        tuple(grad_outputs),
        keep_graph=False,
        create_graph=False,
        inputs=tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=not inputs,
    )
