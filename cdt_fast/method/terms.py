"""A loss as a weighted sum that is never formed, so that writing an equation launches nothing."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cdt_fast.errors import InputError


class Term(NamedTuple):
    weight: float | Tensor  # a constant, which enters as the shares' gradient
    shares: Tensor


class Loss:
    """Adds to other losses and to scalar tensors, and multiplies with numbers and such tensors."""

    def __init__(self, *terms: Term) -> None:
        self.terms = terms

    @staticmethod
    def of(value: "Loss | Tensor") -> "Loss":
        if isinstance(value, Loss):
            return value
        if not (isinstance(value, Tensor) and value.numel() == 1):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise InputError(
                f"a loss or a metric must be a tensor of one number, not {found}. "
                "learner.mean(values, batch) averages over the steps that are not padding."
            )
        return Loss(Term(1.0, value.reshape(1)))

    def total(self) -> Tensor:
        """As an ordinary tensor, for all other arithmetic."""
        return torch.stack([weight * shares.sum() for weight, shares in self.terms]).sum()

    def shares(self) -> Tensor:
        """Outside autograd, as a kernel can add them up."""
        (weight, shares), *others = self.terms
        is_plain = not others and isinstance(weight, float) and weight == 1
        return (shares if is_plain else self.total().view(1)).detach().float().contiguous()

    def __add__(self, other: "Loss | Tensor") -> "Loss":
        return Loss(*self.terms, *Loss.of(other).terms)

    def __mul__(self, factor: float | Tensor) -> "Loss":
        if isinstance(factor, Tensor) and (factor.requires_grad or factor.dim()):
            return Loss.of(factor * self.total())

        def scaled(weight: float | Tensor) -> float | Tensor:
            is_one = isinstance(weight, float) and weight == 1
            return factor if is_one and isinstance(factor, Tensor) else weight * factor

        return Loss(*(Term(scaled(weight), shares) for weight, shares in self.terms))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Loss":
        return self * -1.0

    def __sub__(self, other: "Loss | Tensor") -> "Loss":
        return self + -Loss.of(other)

    def __rsub__(self, other: Tensor) -> "Loss":
        return -self + other

    def __truediv__(self, divisor: float | Tensor) -> "Loss":
        return self * (1 / divisor)


Metrics = Mapping[str, Loss | Tensor]
