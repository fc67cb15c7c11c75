"""The fused op sets whose `trunk` takes a sequence through whole blocks at once."""

import torch
from torch import Tensor

from cdt_fast.ops.attach import attach
from cdt_fast.ops.fused import FusedOps, action_rows
from cdt_fast.ops.interface import Batch, Dropout, Read, Residual, Trunk, TrunkSize
from cdt_fast.ops.kernels import ChunkKernels, LayerKernels, Pass, Use


class LayerOps(FusedOps):
    """On a GPU: a kernel for each layer, where the size allows."""

    kernels: LayerKernels

    def splits(self, size: TrunkSize) -> int:
        return self.kernels.splits(size)

    def runs_whole(self, size: TrunkSize) -> bool:
        return self.splits(size) > 0

    def trunk(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Trunk,
        heads: int,
        read: Read,
        dropout: Dropout,
    ) -> Tensor:
        k, embedding = self.kernels, weights.embedding
        tokens = self._embedded(batch, len(actions), embedding)
        k.embed_forward(batch, actions, embedding, None, dropout, tokens, None)
        sequences, length, width = tokens.stream.shape
        out = k.empty(sequences, length // read.stride, width)
        saved = k.layers_forward(
            tokens.stream, weights, read, dropout, out, torch.is_grad_enabled()
        )
        if saved is None:
            return out
        if self.relu_outputs is not None:
            *earlier, last = saved.hidden.unflatten(1, (sequences, length))
            self.relu_outputs += [*earlier, last[:, read.first :: read.stride]]
        wants_d_actions = actions[0].requires_grad

        def backward(d_out: Tensor) -> tuple[Tensor | None]:
            d_stream, factors = k.layers_backward(saved, weights, read, dropout, d_out.contiguous())
            d_raw = k.empty(*d_stream.shape)
            d_actions = k.empty(*batch.actions.shape) if wants_d_actions else None
            k.embed_backward(
                tokens, embedding.norm, None, dropout, d_stream, None, d_raw,
                action_rows(batch, embedding), d_actions,
            )  # fmt: skip
            if weights.trained:
                k.weight_gradients(batch, weights, tokens, d_raw, factors)
            return (d_actions,)

        return attach(backward, (out,), actions[:1], weights)[0]


class ChunkOps(FusedOps):
    """On a CPU: each thread takes a few sequences at a time through the whole trunk."""

    kernels: ChunkKernels

    def runs_whole(self, size: TrunkSize) -> bool:
        return True

    def prepared(self, weights: Trunk, heads: int) -> Trunk:
        return weights._replace(packed=self.kernels.pack(weights, heads, Use.ACTING))

    def trunk(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Trunk,
        heads: int,
        read: Read,
        dropout: Dropout,
    ) -> Tensor:
        k, use = self.kernels, Use.TRAINING if torch.is_grad_enabled() else Use.ONE_PASS
        if use == Use.ONE_PASS and weights.packed is not None and not dropout.rate:
            use = Use.ACTING
        else:
            weights = weights._replace(packed=k.pack(weights, heads, use))
        this = Pass(batch, actions, weights, heads, read, dropout, use)
        out, saved = k.trunk_forward(this)
        if saved is None:
            return out
        if self.relu_outputs is not None:
            self.relu_outputs += k.saved_hidden(this, saved)

        def backward(d_out: Tensor) -> tuple[Tensor | None]:
            d_actions = k.empty(*batch.actions.shape) if actions[0].requires_grad else None
            k.trunk_backward(this, saved, d_out.contiguous(), d_actions)
            return (d_actions,)

        read_again = batch.returns_to_go, batch.observations, batch.first_steps, *actions
        return attach(backward, (out,), actions[:1], weights, read_again)[0]

    def perceptron(self, x: Tensor, blocks: tuple[Residual, ...]) -> Tensor:
        k, x = self.kernels, x.contiguous()
        out, saved = k.perceptron_forward(x, blocks, torch.is_grad_enabled())
        if saved is None:
            return out
        if self.relu_outputs is not None:
            self.relu_outputs += k.perceptron_hidden(blocks, saved)

        def backward(d_out: Tensor) -> tuple[Tensor | None]:
            d_x = k.empty(*x.shape) if x.requires_grad else None
            k.perceptron_backward(x, blocks, saved, d_out.contiguous(), d_x)
            return (d_x,)

        return attach(backward, (out,), (x,), blocks, (x,))[0]
