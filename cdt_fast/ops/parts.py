"""Networks as chains of small ops: the definitions that the larger kernels must match."""

from torch import Tensor

from cdt_fast.ops.interface import Batch, Dropout, Ops, Read, Residual, Trunk


def trunk_by_parts(
    ops: Ops,
    batch: Batch,
    actions: tuple[Tensor, ...],
    weights: Trunk,
    heads: int,
    read: Read,
    dropout: Dropout,
) -> Tensor:
    """Pre-LayerNorm GPT-2 blocks. Each residual add also applies the LayerNorm that follows it."""
    first_norm, *next_norms = *(block.attention_norm for block in weights.blocks), weights.last_norm
    stream, x = ops.embed(batch, actions, weights.embedding, first_norm, dropout)
    for layer, (block, next_norm) in enumerate(zip(weights.blocks, next_norms, strict=True)):
        # Past the last layer's keys and values, only the tokens that the head reads matter.
        wanted = read if block is weights.blocks[-1] else Read()
        drop = dropout.at(3 * layer)
        x = ops.attention(x, block.attention, heads, wanted, drop.at(1))
        stream, x = ops.add_norm(
            stream, x, block.attention_bias, block.mlp_norm, wanted, drop.at(2)
        )
        x = ops.mlp(x, block.mlp)
        stream, x = ops.add_norm(stream, x, block.mlp_bias, next_norm, Read(), drop.at(3))
    return x


def perceptron_by_parts(ops: Ops, x: Tensor, blocks: tuple[Residual, ...]) -> Tensor:
    stream = x.new_zeros(*x.shape[:2], len(blocks[0].bias.value))
    for mlp, bias, norm in blocks:
        stream, x = ops.add_norm(stream, ops.mlp(x, mlp), bias, norm, Read(), Dropout())
    return x
