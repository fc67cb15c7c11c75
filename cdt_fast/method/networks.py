"""The causal transformer that each of a variant's networks is: Figure 1 of the paper."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cdt_fast.data.spec import Spec
from cdt_fast.errors import InputError
from cdt_fast.method.declaration import Network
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

INITIAL_DEVIATION = 0.02
EVERY_STEP, LAST_STEP = slice(None), slice(-1, None)


@dataclass(frozen=True)
class Architecture:
    """Its observations and actions are the networks' vectors: see `data/spec.py`."""

    observation_dim: int
    action_dim: int
    context: int
    width: int
    layers: int
    heads: int
    time_steps: int
    choices: tuple[int, ...] = ()  # how many options each of the action's choices has

    @classmethod
    def of(cls, spec: Spec, shape: Sequence[int], time_steps: int) -> "Architecture":
        """`shape` has the context, width, layers and heads."""
        context, width, layers, heads = shape
        dims = spec.observation.dim, spec.action.dim
        return cls(*dims, context, width, layers, heads, time_steps, spec.action.sizes)

    @property
    def features(self) -> int:
        """A step's inputs, with a 1 for each kind of token. Without returns it has two fewer."""
        return 1 + self.observation_dim + self.action_dim + 3

    @property
    def trunk(self) -> TrunkSize:
        """With three tokens a step. All of a run's networks use the same kernels."""
        return TrunkSize(self.width, self.heads, self.layers, 3 * self.context)


def weight_shapes(size: Architecture, network: Network) -> dict[str, tuple[int, ...]]:
    width, outputs = size.width, network.outputs or size.action_dim
    features = size.features if "return" in network.reads else size.features - 2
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
    size: Architecture, network: Network, generator: torch.Generator
) -> dict[str, Tensor]:
    shapes = weight_shapes(size, network)
    weights = {name: torch.zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}
    for name, weight in weights.items():
        if name.endswith("norm"):
            weight[0] = 1
        elif name == "embed.inputs":
            weight[: -len(network.reads)].normal_(0, INITIAL_DEVIATION, generator=generator)
        elif not name.endswith("bias"):
            weight.normal_(0, INITIAL_DEVIATION, generator=generator)
    return weights


class Transformer:
    """Pre-LayerNorm GPT-2 blocks, up to the LayerNorm that feeds `head`."""

    def __init__(
        self,
        size: Architecture,
        network: Network,
        weights: Mapping[str, Weight],
        ops: Ops,
        next_dropout: Callable[[], Dropout] = Dropout,
    ) -> None:
        def named(prefix: str, *names: str) -> list[Weight]:
            return [weights[f"{prefix}.{name}"] for name in names]

        self.size, self.network, self.next_dropout = size, network, next_dropout
        self.run = ops.trunk if ops.runs_whole(size.trunk) else partial(trunk_by_parts, ops)
        choices = size.choices if network.outputs is None else ()
        self.head = Head(weights["head.weight"], weights["head.bias"], choices)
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

    def __call__(self, batch: Batch, *actions: Tensor) -> Tensor:
        """What the head reads: [B, K, W].

        `actions` stand in for the batch's. With two, both run as one batch of 2B windows.
        """
        return self.hidden(*self._checked(batch, actions or (batch.actions,)), EVERY_STEP)

    def hidden(self, batch: Batch, actions: tuple[Tensor, ...], steps: slice | Tensor) -> Tensor:
        """The same at those `steps` alone, for inputs that are known to be sound."""
        kinds, at = len(self.network.reads), self.network.reads.index(self.network.answers_at)
        read = Read(at, kinds)
        if isinstance(steps, Tensor):
            read = Read(at, kinds, steps * kinds + at)
        elif steps == LAST_STEP:
            tokens = kinds * batch.rewards.shape[1]
            read = Read(tokens - kinds + at, tokens)
        return self.run(batch, actions, self.trunk, self.size.heads, read, self.next_dropout())

    def outputs(self, hidden: Tensor) -> Tensor:
        """The linear head: [..., W] -> [..., outputs]."""
        return torch.nn.functional.linear(hidden, self.head.weight.value, self.head.bias.value)

    def _checked(
        self, batch: Batch, actions: tuple[Tensor, ...]
    ) -> tuple[Batch, tuple[Tensor, ...]]:
        """Kernels trust shapes and types, and pass a gradient to lone actions alone."""
        size, (windows, steps) = self.size, batch.rewards.shape
        ends = (), (size.observation_dim,), (size.action_dim,), ()
        wanted = [((windows, steps, *end), torch.float32) for end in ends]
        wanted += [((windows,), torch.int32)] * 2 + [wanted[2]] * min(len(actions), 2)
        if [(x.shape, x.dtype) for x in (*batch, *actions)] != wanted or steps > size.context:
            raise InputError(
                "a network takes a batch of at most the run's context, with its types and widths, "
                "and up to two sets of actions that are shaped like the batch's."
            )
        inputs = batch.returns_to_go, batch.observations, *(actions if actions[1:] else ())
        if any(x.requires_grad for x in inputs):
            raise InputError(
                "a network passes a gradient to one set of actions, and to no other input. "
                "Detach the others, or make a pass for each set."
            )
        return Batch(*(x.contiguous() for x in batch)), tuple(x.contiguous() for x in actions)
