"""The small network that each part of a critic is, made of the transformer's own fast ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cdt_fast.ops.interface import Dropout, Head, Mlp, Ops, Read, Weight

WIDTH, HIDDEN = 64, 128


def initial_weights(inputs: int, outputs: int, generator: torch.Generator) -> dict[str, Tensor]:
    """The head is zero, so the first answers are too."""

    def uniform(fan_in: int, *shape: int) -> Tensor:
        return (2 * torch.rand(shape, generator=generator, dtype=torch.float32) - 1) * fan_in**-0.5

    weights: dict[str, Tensor] = {}
    for block, size in enumerate((inputs, WIDTH)):
        weights |= {
            f"{block}.up": uniform(size, HIDDEN, size),
            f"{block}.up_bias": uniform(size, HIDDEN),
            f"{block}.down": uniform(HIDDEN, WIDTH, HIDDEN),
            f"{block}.down_bias": uniform(HIDDEN, WIDTH),
            f"{block}.norm": torch.eye(2, 1, dtype=torch.float32).repeat(1, WIDTH),
        }
    head = {"head.weight": (outputs, WIDTH), "head.bias": (outputs,)}
    return weights | {name: torch.zeros(shape, dtype=torch.float32) for name, shape in head.items()}


class Perceptron:
    """Two MLPs, each followed by a LayerNorm, and the second residual. Then a linear `head`."""

    def __init__(self, weights: Mapping[str, Weight], ops: Ops) -> None:
        self.weights, self.ops = weights, ops
        self.head = Head(weights["head.weight"], weights["head.bias"])

    def __call__(self, x: Tensor) -> Tensor:
        """What the head reads: [B, K, inputs] -> [B, K, WIDTH]."""
        stream = x.new_zeros(*x.shape[:2], WIDTH)
        for block in range(2):
            parts = "up", "up_bias", "down", "down_bias", "norm"
            *mlp, bias, norm = (self.weights[f"{block}.{part}"] for part in parts)
            branch = self.ops.mlp(x, Mlp(*mlp))
            stream, x = self.ops.add_norm(stream, branch, bias, norm, Read(), Dropout())
        return x
