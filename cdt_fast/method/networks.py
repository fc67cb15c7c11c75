"""The two causal transformers: the policy over (R, s, a), and the reward model over (s, a)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from cdt_fast.ops.interface import (
    Attention,
    Batch,
    Block,
    Dropout,
    Embedding,
    Head,
    Mlp,
    Ops,
    Read,
    Trunk,
    TrunkSize,
    Weight,
)
from cdt_fast.ops.parts import trunk_by_parts

Role = Literal["policy", "reward"]
INITIAL_DEVIATION = 0.02
NO_DROPOUT = Dropout()


@dataclass(frozen=True)
class Architecture:
    observation_dim: int
    action_dim: int
    context: int
    width: int
    layers: int
    heads: int
    time_steps: int

    @property
    def features(self) -> int:
        """The policy's inputs, with a 1 for each kind of token. The reward model has two fewer."""
        return 1 + self.observation_dim + self.action_dim + 3

    @property
    def trunk(self) -> TrunkSize:
        """The policy's, which has the longer sequences. Both networks use the same kernels."""
        return TrunkSize(self.width, self.heads, self.layers, 3 * self.context)


def roles(variant: str) -> tuple[Role, ...]:
    return ("policy",) if variant == "dt" else ("policy", "reward")


def weight_shapes(size: Architecture, role: Role) -> dict[str, tuple[int, ...]]:
    width = size.width
    features, outputs = (
        (size.features, size.action_dim) if role == "policy" else (size.features - 2, 1)
    )
    shapes: dict[str, tuple[int, ...]] = {
        "embed.inputs": (features, width),
        "embed.time": (size.time_steps, width),
        "embed.norm": (2, width),
    }
    for layer in range(size.layers):
        shapes |= {
            f"{layer}.attention.norm": (2, width),
            f"{layer}.attention.qkv": (3 * width, width),
            f"{layer}.attention.qv_bias": (2, width),
            f"{layer}.attention.out": (width, width),
            f"{layer}.attention.out_bias": (width,),
            f"{layer}.mlp.norm": (2, width),
            f"{layer}.mlp.up": (4 * width, width),
            f"{layer}.mlp.up_bias": (4 * width,),
            f"{layer}.mlp.down": (width, 4 * width),
            f"{layer}.mlp.down_bias": (width,),
        }
    return shapes | {
        "head.norm": (2, width),
        "head.weight": (outputs, width),
        "head.bias": (outputs,),
    }


def in_shards(name: str, whole_layers: bool) -> bool:
    """Whether row-wise kernels sum this weight's gradient (see `Weight`)."""
    if name in ("embed.norm", "head.weight", "head.bias"):
        return True
    return name.endswith(("norm", "bias")) and not whole_layers


def initial_weights(
    size: Architecture, role: Role, generator: torch.Generator
) -> dict[str, Tensor]:
    shapes = weight_shapes(size, role)
    weights = {name: torch.zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}
    for name, weight in weights.items():
        if name.endswith("norm"):
            weight[0] = 1
        elif name == "embed.inputs":
            biases = 3 if role == "policy" else 2
            weight[:-biases].normal_(0, INITIAL_DEVIATION, generator=generator)
        elif not name.endswith("bias"):
            weight.normal_(0, INITIAL_DEVIATION, generator=generator)
    return weights


class Transformer:
    """Pre-LayerNorm GPT-2 blocks, up to the LayerNorm that feeds `head`."""

    def __init__(
        self, size: Architecture, role: Role, weights: Mapping[str, Weight], ops: Ops
    ) -> None:
        def named(prefix: str, *names: str) -> list[Weight]:
            return [weights[f"{prefix}.{name}"] for name in names]

        self.heads, self.tokens_per_step = size.heads, 3 if role == "policy" else 2
        self.run = ops.trunk if ops.splits(size.trunk) else partial(trunk_by_parts, ops)
        self.head = Head(*named("head", "weight", "bias"))
        blocks = tuple(
            Block(
                weights[f"{layer}.attention.norm"],
                Attention(*named(f"{layer}.attention", "qkv", "qv_bias", "out")),
                weights[f"{layer}.attention.out_bias"],
                weights[f"{layer}.mlp.norm"],
                Mlp(*named(f"{layer}.mlp", "up", "up_bias", "down")),
                weights[f"{layer}.mlp.down_bias"],
            )
            for layer in range(size.layers)
        )
        embedding = Embedding(*named("embed", "inputs", "time", "norm"))
        self.trunk = Trunk(embedding, blocks, weights["head.norm"])

    def __call__(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        dropout: Dropout = NO_DROPOUT,
        last_step_only: bool = False,
    ) -> Tensor:
        """[len(actions) * B, K or 1, W]. Each entry of `actions` stands in for the batch's."""
        # The policy answers at the token of s_t, the reward model at that of a_t: both are second.
        stride = self.tokens_per_step * (batch.rewards.shape[1] if last_step_only else 1)
        read = Read(stride - self.tokens_per_step + 1, stride)
        return self.run(batch, actions, self.trunk, self.heads, read, dropout)
