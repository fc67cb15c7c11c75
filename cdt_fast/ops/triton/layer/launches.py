"""A trunk's passes on the layer kernels: their buffers and their launches."""

from typing import Any

import torch
import triton
from torch import Tensor

from cdt_fast.ops.interface import Batch, Block, Dropout, Read, Trunk, TrunkSize, tokens_per_step
from cdt_fast.ops.kernels import Embedded, Passed
from cdt_fast.ops.triton.launcher import Launcher, block, dropout_args
from cdt_fast.ops.triton.layer.backward import layer_backward
from cdt_fast.ops.triton.layer.forward import layer_forward
from cdt_fast.ops.triton.layer.gradients import Grads, weight_gradients
from cdt_fast.ops.triton.layer.rule import default_tuning, obstacle, token_tile
from cdt_fast.ops.triton.layer.tiles import (
    DELTAS,
    HIDDEN,
    INPUTS,
    NORM_SUMS,
    TILES,
    Vectors,
    pack_weights,
)

STRIP = 64  # rows of a tile that one program packs
TIME_SIDE = 32  # rows of the time table that one program gathers


def _tiles(layer: Block, field: str) -> list[Tensor]:
    """The twelve tiles of a block's values, or of their grads."""
    matrices = layer.attention.qkv, layer.attention.out, layer.mlp.up, layer.mlp.down
    *stacked, down = (getattr(weight, field).detach() for weight in matrices)
    width = down.shape[-2]
    return [tile for x in stacked for tile in x.split(width, -2)] + list(down.split(width, -1))


def _bias_grads(layer: Block) -> list[Tensor]:
    """One for each tile."""
    biases = layer.attention.bias, layer.attention_bias, layer.mlp.bias, layer.mlp_bias
    qv, out, up, down = (weight.live_grad for weight in biases)
    q, v = qv.unbind(1)
    return [q, q, v, out, *up.chunk(4, -1), down, down, down, down]


class LayerKernels(Launcher):
    def __init__(
        self, device: torch.device, precision: str, shards: int, capability: int = 80
    ) -> None:
        super().__init__(device, precision, shards)
        self.precision, self.capability = precision, capability
        self.tuning = default_tuning(precision)

    def obstacle(self, size: TrunkSize) -> str | None:
        return obstacle(size, self.precision, self.capability, self.tuning)

    def splits(self, size: TrunkSize) -> int:
        """Enough for the weights' gradients to have about a program for each multiprocessor."""
        return 0 if self.obstacle(size) else max(self.shards // (TILES.value * size.layers), 2)

    def _operands(self, *shape: int) -> Tensor:
        return self.empty(*shape, dtype=self.operand_type)

    def _block_args(
        self, trunk: Trunk, index: int, tokens: int, read: Read, dropout: Dropout
    ) -> dict[str, Any]:
        layer, is_last = trunk.blocks[index], index == len(trunk.blocks) - 1
        vectors = (
            *(layer.attention_norm, layer.attention.bias, layer.attention_bias),
            *(layer.mlp_norm, layer.mlp.bias, layer.mlp_bias, trunk.last_norm),
        )
        width = len(layer.mlp_bias.value)
        return {
            "vectors": Vectors(*(weight.value for weight in vectors)),
            "tokens": tokens,
            "first": read.first if is_last else 0,
            "stride": read.stride if is_last else 1,
            "is_last": int(is_last),
            **dropout_args(dropout.at(3 * index)),
            "T": token_tile(tokens),
            "W": width,
            "CHUNK": min(self.tuning.chunk, width),
            "PRECISION": self.dot_precision,
            "HOPPER": self.capability == 90,
            "num_warps": self.tuning.warps,
            "num_stages": self.tuning.stages,
        }

    def layers_forward(
        self, x: Tensor, trunk: Trunk, read: Read, dropout: Dropout, out: Tensor, keep: bool
    ) -> Passed | None:
        (sequences, tokens, width), layers = x.shape, len(trunk.blocks)
        rows, shape = sequences * tokens, (layers, TILES.value, width, width)
        # Packed for each pass, so that they cannot be stale after an update, a resume or a restore.
        packed, transposed = self._operands(*shape), self._operands(*shape) if keep else None
        sources = tuple(tile for layer in trunk.blocks for tile in _tiles(layer, "value"))
        self.launch(
            pack_weights, (len(sources), triton.cdiv(width, STRIP)),
            sources, packed, transposed, W=width, ROWS=min(width, STRIP),
        )  # fmt: skip

        saved = None
        if transposed is None:  # two buffers take turns
            streams = [x, self.empty(*x.shape)] * (layers + 1)
        else:
            streams = [x, *self.empty(2 * layers, *x.shape)]
            inputs = self._operands(layers, rows, INPUTS.value * width)
            hidden, qkv = (
                inputs[..., HIDDEN.value * width :],
                self._operands(layers, rows, 3 * width),
            )
            softmax = self.empty(layers, rows, token_tile(tokens))
            saved = Passed(streams, transposed, inputs, hidden, qkv, softmax)
        for i in range(layers):
            kept = {
                name: saved and getattr(saved, name)[i] for name in ("inputs", "qkv", "softmax")
            }
            self.launch(
                layer_forward, (sequences,),
                *streams[2 * i : 2 * i + 3], out, packed[i], **kept,
                **self._block_args(trunk, i, tokens, read, dropout), TRAINED=keep and trunk.trained,
            )  # fmt: skip
        return saved

    def layers_backward(
        self, saved: Passed, trunk: Trunk, read: Read, dropout: Dropout, d_out: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        (sequences, tokens, width), layers = saved.streams[0].shape, len(trunk.blocks)
        d_stream, d_middle = (self.empty(sequences, tokens, width) for _ in range(2))
        # A frozen network's deltas are only scratch, which its blocks share.
        deltas = self._operands(
            layers if trunk.trained else 1, sequences * tokens, DELTAS.value * width
        )
        norm_sums = self.empty(layers, sequences, NORM_SUMS.value * width)
        for i in reversed(range(layers)):
            self.launch(
                layer_backward, (sequences,),
                *saved.streams[2 * i : 2 * i + 3], d_out, saved.transposed[i],
                inputs=saved.inputs[i], qkv=saved.qkv[i], softmax=saved.softmax[i],
                d_stream=d_stream, d_middle=d_middle, deltas=deltas[i % len(deltas)],
                norm_sums=norm_sums[i] if trunk.trained else None,
                **self._block_args(trunk, i, tokens, read, dropout),
            )  # fmt: skip
        return d_stream, (saved.inputs, deltas, norm_sums)

    def weight_gradients(
        self,
        batch: Batch,
        trunk: Trunk,
        embedded: Embedded,
        d_raw: Tensor,
        factors: tuple[Tensor, ...],
    ) -> None:
        sequences, tokens, width = d_raw.shape
        norms = [x for layer in trunk.blocks for x in (layer.attention_norm, layer.mlp_norm)]
        grads = Grads(
            tuple(tile for layer in trunk.blocks for tile in _tiles(layer, "grad")),
            tuple(bias for layer in trunk.blocks for bias in _bias_grads(layer)),
            tuple(norm.grad for norm in (*norms, trunk.last_norm)),
            trunk.embedding.inputs.grad,
            trunk.embedding.time.grad,
        )
        (splits, features, _), times = grads.inputs.shape, grads.time.shape[1]
        feature_side = min(block(features), 64)
        tables = triton.cdiv(features, feature_side) + triton.cdiv(times, TIME_SIDE)
        self.launch(
            weight_gradients, (splits, len(grads.tiles) + tables + len(grads.norms)),
            *factors, embedded.features, batch.first_steps, d_raw,
            grads, grads.time.stride(0), len(batch.lengths),
            SEQUENCES=sequences, TOKENS=tokens, KINDS=tokens_per_step(batch, trunk.embedding),
            FEATURES=features, TIMES=times, SPLITS=splits, W=width,
            FEATURE_SIDE=feature_side, TIME_SIDE=TIME_SIDE,
            # Before Hopper, operands wait in registers, where a longer chunk would spill.
            CHUNK=64 if self.operand_type.itemsize == 2 and self.capability == 90 else 32,
            PRECISION=self.dot_precision, num_stages=3, maxnreg=128,  # two programs to a processor
        )  # fmt: skip
