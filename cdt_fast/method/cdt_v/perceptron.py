"""The small network that each part of a critic is."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from cdt_fast.ops.interface import Head, Mlp, Ops, Residual, Weight

WIDTH, HIDDEN = 64, 128
ROWS_A_PASS = {"cpu": 2_048, "cuda": 65_536}  # on a CPU, as many as stay in the cache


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

    def __init__(
        self, weights: Mapping[str, Weight], ops: Ops, choices: tuple[int, ...] = ()
    ) -> None:
        def block(index: int) -> Residual:
            parts = "up", "up_bias", "down", "down_bias", "norm"
            *mlp, bias, norm = (weights[f"{index}.{part}"] for part in parts)
            return Residual(Mlp(*mlp), bias, norm)

        self.blocks, self.ops = (block(0), block(1)), ops
        self.head = Head(weights["head.weight"], weights["head.bias"], choices)

    def __call__(self, x: Tensor) -> Tensor:
        """What the head reads: [B, K, inputs] -> [B, K, WIDTH]."""
        return self.ops.perceptron(x, self.blocks)

    @torch.no_grad()
    def answers(self, inputs: np.ndarray) -> np.ndarray:
        """Of the linear head: [..., inputs] -> [..., outputs]."""
        weight, bias = self.head.weight.value, self.head.bias.value
        rows = torch.from_numpy(inputs).to(weight.device).view(-1, 1, inputs.shape[-1])
        passes = rows.split(ROWS_A_PASS[weight.device.type])
        outputs = torch.cat([torch.nn.functional.linear(self(x), weight, bias) for x in passes])
        return outputs.cpu().numpy().reshape(*inputs.shape[:-1], -1)
