"""What every back end implements, and the values that its ops exchange.

Shapes: B windows of K steps; S sequences (B, or 2B where a logged and a generated copy of the
batch run as one) of T tokens, of which Q are read; width W; O observations; A actions.

The losses are not here: `method/losses.py` defines them, and `fused.py` has their fast twins.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

NORM_EPSILON = 1e-5
BETA1, BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8
CLIP_EPSILON = 1e-6


class Batch(NamedTuple):
    """Scaled windows, contiguous and padded on the right."""

    returns_to_go: Tensor  # [B, K]
    observations: Tensor  # [B, K, O]
    actions: Tensor  # [B, K, A]
    rewards: Tensor  # [B, K]
    first_steps: Tensor  # [B] int32: where in its episode each window starts
    lengths: Tensor  # [B] int32: real steps


class Weight(NamedTuple):
    """A parameter, and where its gradient goes.

    Plain ops give their part through autograd. Fused ops write the buffer `grad`: a backward pass's
    first use overwrites it, and later ones add. A matrix's is its gradient. A vector's is
    [shards, *shape]: partial sums that the optimiser adds in a fixed order, which needs no float
    atomics. With `Ops.splits`, all a trunk's weights but the embedding's norm are [splits, *shape].
    """

    value: Tensor
    grad: Tensor | None = None  # None: frozen
    written: set[int] | None = None  # the ids of the grads that this backward pass has written

    @property
    def is_written(self) -> bool:
        return id(self.grad) in (self.written or ())

    @property
    def live_grad(self) -> Tensor:
        assert self.grad is not None
        return self.grad


class Embedding(NamedTuple):
    inputs: Weight  # [features, W]: rows for the return (if read), O, A, then each token's bias
    time: Weight  # [time steps, W]
    norm: Weight  # [2, W]: gain, shift


class Attention(NamedTuple):
    qkv: Weight  # [3W, W]
    bias: Weight  # [2, W]: queries', values'. Softmax would cancel a bias on the keys
    out: Weight  # [W, W]


class Mlp(NamedTuple):
    up: Weight  # [4W, W]
    bias: Weight  # [4W]
    down: Weight  # [W, 4W]


class Block(NamedTuple):
    attention_norm: Weight
    attention: Attention
    attention_bias: Weight
    mlp_norm: Weight
    mlp: Mlp
    mlp_bias: Weight


class Trunk(NamedTuple):
    """A network up to its head."""

    embedding: Embedding
    blocks: tuple[Block, ...]
    last_norm: Weight
    packed: Tensor | None = None  # from `Ops.prepared`

    @property
    def trained(self) -> bool:
        return self.last_norm.grad is not None


class Residual(NamedTuple):
    """An MLP and a bias that add to the stream, and the LayerNorm that follows."""

    mlp: Mlp
    bias: Weight
    norm: Weight


class TrunkSize(NamedTuple):
    width: int
    heads: int
    layers: int
    tokens: int  # in the longest sequence


class Head(NamedTuple):
    weight: Weight  # [outputs, W]
    bias: Weight  # [outputs]
    choices: tuple[int, ...] = ()  # the last outputs are logits, in groups of these sizes


class Read(NamedTuple):
    """The tokens `first::stride` of a sequence, where first < stride and stride divides T."""

    first: int = 0
    stride: int = 1
    only: Tensor | None = None  # or just these, which a graph computes; for the reference alone

    def of(self, x: Tensor) -> Tensor:
        """[..., T, W] -> [..., Q, W]."""
        if self.only is None:
            return x[..., self.first :: self.stride, :]
        return x.index_select(-2, self.only)

    def rows(self, x: Tensor) -> Tensor:
        """[S, T, W] -> [S * Q, W], as a view."""
        return x.view(-1, self.stride, x.shape[-1])[:, self.first]


class Dropout(NamedTuple):
    """One site's mask in the counter-based stream (`ops.stream`)."""

    rate: float = 0.0
    clock: Tensor | None = None  # [2] int64: seed, step
    site: int = 0

    def at(self, offset: int) -> "Dropout":
        return Dropout(self.rate, self.clock, self.site + offset)

    @property
    def threshold(self) -> int:
        """An element is kept where its 24 random bits are at least this."""
        return round(self.rate * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)


@dataclass(frozen=True)
class AdamState:
    """A network's flat buffers. `shards` covers a prefix of them, and any `splits` the rest."""

    values: Tensor  # [N]
    grads: Tensor  # [N]
    shards: Tensor  # [shards, vector elements]
    splits: Tensor  # [splits, N - vector elements]
    mean: Tensor  # [N]
    variance: Tensor  # [N]
    learning_rate: float
    weight_decay: float
    clip: float


class Schedule(NamedTuple):
    """All that changes from step to step, in tensors, so that a CUDA graph can replay it."""

    clock: Tensor  # [2] int64: seed, steps done
    table: Tensor  # [rows, 3]: rate factor and Adam's two bias corrections; the last row holds


@dataclass(frozen=True)
class Dual:
    """The multiplier α of Eq. 4."""

    state: Tensor  # [4]: α, log α, and Adam's mean and variance
    threshold: float
    learning_rate: float
    log_min: float
    log_max: float

    @property
    def numbers(self) -> tuple[float, ...]:
        return self.threshold, self.learning_rate, self.log_min, self.log_max


class Ops(Protocol):
    shards: int
    """How many partial sums a vector's gradient is written as."""

    def splits(self, size: TrunkSize) -> int:
        """The same for the weights of such a network's `trunk` op; 0 if it keeps to `shards`."""

    def runs_whole(self, size: TrunkSize) -> bool:
        """Whether such a network gets the `trunk` op, or runs as `ops.parts` has it."""

    def prepared(self, weights: Trunk, heads: int) -> Trunk:
        """For many passes without gradients, while the weights stay as they are."""

    def trunk(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Trunk,
        heads: int,
        read: Read,
        dropout: Dropout,
    ) -> Tensor:
        """The embedding, all blocks and the last LayerNorm: [S, Q, W]."""

    def embed(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor]:
        """Interleaved tokens of one copy of the batch for each of `actions` (one or two).

        Returns the residual stream [S, T, W], and the same through `norm`. Only a lone entry of
        `actions` can get a gradient.
        """

    def attention(
        self, x: Tensor, weights: Attention, heads: int, read: Read, dropout: Dropout
    ) -> Tensor:
        """Causal self-attention, [S, T, W] -> [S, Q, W], less the output's bias."""

    def mlp(self, x: Tensor, weights: Mlp) -> Tensor:
        """Linear, ReLU, linear, less the output's bias."""

    def add_norm(
        self,
        stream: Tensor,
        branch: Tensor,
        bias: Weight,
        norm: Weight,
        read: Read,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor]:
        """stream[read] + dropout(branch + bias), [S, Q, W], and the same through `norm`."""

    def perceptron(self, x: Tensor, blocks: tuple[Residual, ...]) -> Tensor:
        """[S, T, inputs] -> [S, T, W]. The stream begins at 0, and the first block reads `x`."""

    def adamw(self, state: AdamState, schedule: Schedule) -> None:
        """Clip the gradient by its norm and take one AdamW step."""


OPS = ("trunk", "embed", "attention", "mlp", "add_norm", "adamw")


def tokens_per_step(batch: Batch, weights: Embedding) -> int:
    """3 for (R, s, a), 2 for (s, a)."""
    inputs = batch.observations.shape[-1] + batch.actions.shape[-1]
    return 2 if len(weights.inputs.value) == inputs + 2 else 3
