"""Token embedding, its LayerNorm and dropout, and the first block's LayerNorm if asked for.

Each token's inputs go in their own columns of a row of features, with a 1 that selects its bias.
One product with one matrix then embeds all kinds of token, already interleaved.
"""

import triton
import triton.language as tl
from torch import Tensor

from cdt_fast.ops.interface import Batch, Dropout, Embedding, Weight, tokens_per_step
from cdt_fast.ops.kernels import Embedded
from cdt_fast.ops.triton.common import keep_factor, layer_norm, layer_norm_backward, store_shard
from cdt_fast.ops.triton.launcher import Launcher, dropout_args, shard_stride


@triton.jit(do_not_specialize=["site", "row_count", "windows", "steps"])
def embed_forward(
    returns: tl.tensor, observations: tl.tensor, actions: tl.tensor, second_actions: tl.tensor,
    first_steps: tl.tensor, matrix: tl.tensor, time: tl.tensor, inner: tl.tensor, norm: tl.tensor,
    features: tl.tensor, raw: tl.tensor, stream: tl.tensor, normed: tl.tensor,
    row_count: int, windows: int, steps: int, time_rows: int,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    KINDS: tl.constexpr, OBS: tl.constexpr, ACT: tl.constexpr, FEATURES: tl.constexpr,
    PRECISION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = tl.arange(0, COLS)
    exists = rows < row_count
    inside = exists & (cols[None, :] < WIDTH)
    kind = rows % KINDS
    in_second = rows // KINDS >= windows * steps
    step = rows // KINDS % (windows * steps)  # among the batch's B * K

    when = tl.load(first_steps + step // steps) + step % steps
    x = tl.load(time + tl.minimum(when, time_rows - 1) * WIDTH + cols[None, :], inside, 0.0)
    for start in range(0, FEATURES, 16):
        chunk = start + tl.arange(0, 16)
        sensor = chunk[None, :] - (KINDS - 2)
        motor = sensor - OBS
        is_sensor = (kind == KINDS - 2) & (sensor >= 0) & (sensor < OBS)
        is_motor = (kind == KINDS - 1) & (motor >= 0) & (motor < ACT)
        inputs = tl.where(motor - ACT == kind, 1.0, 0.0)
        if KINDS == 3:
            inputs += tl.where((kind == 0) & (sensor < 0), tl.load(returns + step), 0.0)
        inputs += tl.load(observations + step * OBS + sensor, is_sensor, 0.0)
        inputs += tl.load(actions + step * ACT + motor, is_motor & ~in_second, 0.0)
        if second_actions is not None:
            inputs += tl.load(second_actions + step * ACT + motor, is_motor & in_second, 0.0)
        known = chunk < FEATURES
        tl.store(features + rows * FEATURES + chunk[None, :], inputs, exists & known[None, :])
        cells = matrix + chunk[:, None] * WIDTH + cols[None, :]
        weights = tl.load(cells, known[:, None] & (cols[None, :] < WIDTH), 0.0)
        x = tl.dot(inputs, weights, x, input_precision=PRECISION)

    index = rows * WIDTH + cols[None, :]
    tl.store(raw + index, x, mask=inside)
    x = layer_norm(x, inner, cols, WIDTH) * keep_factor(index, clock, site, THRESHOLD, GAIN)
    tl.store(stream + index, x, mask=inside)
    if normed is not None:
        tl.store(normed + index, layer_norm(x, norm, cols, WIDTH), mask=inside)


@triton.jit(do_not_specialize=["site"])
def embed_backward(
    raw: tl.tensor, stream: tl.tensor, inner: tl.tensor, norm: tl.tensor,
    d_stream: tl.tensor, d_normed: tl.tensor, d_raw: tl.tensor,
    inner_grad: tl.tensor, norm_grad: tl.tensor, shard_stride: int, row_count: int,
    action_rows: tl.tensor, d_actions: tl.tensor,
    clock: tl.tensor, site: int, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    KINDS: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
    TURNS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.arange(0, COLS)
    d_gain = tl.zeros([COLS], tl.float32)
    d_shift = tl.zeros([COLS], tl.float32)
    d_inner_gain = tl.zeros([COLS], tl.float32)
    d_inner_shift = tl.zeros([COLS], tl.float32)
    for turn in range(TURNS):
        tile = turn * tl.num_programs(0) + tl.program_id(0)
        rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (rows < row_count) & (cols[None, :] < WIDTH)
        index = rows * WIDTH + cols[None, :]
        d_y = tl.load(d_stream + index, inside, 0.0)
        if d_normed is not None:
            x, d_x = tl.load(stream + index, inside, 0.0), tl.load(d_normed + index, inside, 0.0)
            d_x, gain_part, shift_part = layer_norm_backward(x, d_x, norm, cols, WIDTH)
            d_gain += gain_part
            d_shift += shift_part
            d_y += d_x
        d_y *= keep_factor(index, clock, site, THRESHOLD, GAIN)
        x = tl.load(raw + index, inside, 0.0)
        d_y, gain_part, shift_part = layer_norm_backward(x, d_y, inner, cols, WIDTH)
        d_inner_gain += gain_part
        d_inner_shift += shift_part
        tl.store(d_raw + index, d_y, mask=inside)
        if d_actions is not None:
            is_action = (rows < row_count) & (rows % KINDS == KINDS - 1)
            for start in range(0, ACT, 16):
                outputs = (start + tl.arange(0, 16))[None, :]
                known = (outputs < ACT) & (cols[:, None] < WIDTH)
                weights = tl.load(action_rows + outputs * WIDTH + cols[:, None], known, 0.0)
                d_inputs = tl.dot(d_y, weights, input_precision=PRECISION)
                cells = d_actions + rows // KINDS * ACT + outputs
                tl.store(cells, d_inputs, is_action & (outputs < ACT))
    if norm_grad is not None:
        store_shard(norm_grad, shard_stride, cols, d_gain, WIDTH)
        store_shard(norm_grad + WIDTH, shard_stride, cols, d_shift, WIDTH)
    if inner_grad is not None:
        store_shard(inner_grad, shard_stride, cols, d_inner_gain, WIDTH)
        store_shard(inner_grad + WIDTH, shard_stride, cols, d_inner_shift, WIDTH)


@triton.jit
def step_gradient(
    d_raw: tl.tensor, sequence: tl.tensor, step: tl.tensor, wanted: tl.tensor, cols: tl.tensor,
    STEPS: tl.constexpr, KINDS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, COLS]: for each pair of a sequence and a step, the sum over that step's tokens."""
    cells = d_raw + ((sequence * STEPS + step) * KINDS * WIDTH)[:, None] + cols[None, :]
    inside = wanted[:, None] & (cols[None, :] < WIDTH)
    gradient = tl.load(cells, inside, 0.0)
    for kind in tl.static_range(1, KINDS):
        gradient += tl.load(cells + kind * WIDTH, inside, 0.0)
    return gradient


@triton.jit
def time_backward(
    first_steps: tl.tensor, d_raw: tl.tensor, d_time: tl.tensor, windows: int,
    SEQUENCES: tl.constexpr, STEPS: tl.constexpr, KINDS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A program gathers one row of the table: a scatter would need atomics."""
    row = tl.program_id(0)
    cols = tl.arange(0, COLS)
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, SEQUENCES, ROWS):
        sequence = start + tl.arange(0, ROWS)
        exists = sequence < SEQUENCES
        step = row - tl.load(first_steps + sequence % windows)
        wanted = exists & (step >= 0) & (step < STEPS)
        sums += step_gradient(d_raw, sequence, step, wanted, cols, STEPS, KINDS, WIDTH)
        if row == tl.num_programs(0) - 1:  # the last row also serves all later steps
            for later in range(STEPS):
                wanted = exists & (later > step)
                sums += step_gradient(d_raw, sequence, later, wanted, cols, STEPS, KINDS, WIDTH)
    tl.store(d_time + row * WIDTH + cols, tl.sum(sums, 0), mask=cols < WIDTH)


class EmbedKernels(Launcher):
    def embed_forward(
        self,
        batch: Batch,
        actions: tuple[Tensor, ...],
        weights: Embedding,
        norm: Weight | None,
        dropout: Dropout,
        out: Embedded,
        normed: Tensor | None,
    ) -> None:
        rows, features = out.features.shape
        windows, steps, action_dim = batch.actions.shape
        tiles, sizes = self.row_tiles(rows, out.raw.shape[2], min_rows=16)
        self.launch(
            embed_forward, (tiles,),
            batch.returns_to_go, batch.observations, actions[0],
            actions[1] if len(actions) == 2 else None, batch.first_steps,
            weights.inputs.value, weights.time.value, weights.norm.value, norm and norm.value,
            *out, normed, rows, windows, steps, len(weights.time.value),
            **dropout_args(dropout), KINDS=tokens_per_step(batch, weights),
            OBS=batch.observations.shape[2], ACT=action_dim, FEATURES=features,
            PRECISION=self.dot_precision, **sizes,
        )  # fmt: skip

    def embed_backward(
        self,
        saved: Embedded,
        inner: Weight,
        norm: Weight | None,
        dropout: Dropout,
        d_stream: Tensor,
        d_normed: Tensor | None,
        d_raw: Tensor,
        action_rows: Tensor | None = None,
        d_actions: Tensor | None = None,
    ) -> None:
        rows = len(saved.features)
        tiles, sizes = self.row_tiles(rows, d_raw.shape[2])
        _, steps, action_dim = (0, d_raw.shape[1], 0) if d_actions is None else d_actions.shape
        self.launch(
            embed_backward, (self.shards,),
            saved.raw, saved.stream, inner.value, norm and norm.value, d_stream, d_normed, d_raw,
            inner.grad, norm and norm.grad, shard_stride(inner), rows, action_rows, d_actions,
            **dropout_args(dropout), KINDS=d_raw.shape[1] // steps, ACT=action_dim,
            PRECISION=self.dot_precision, TURNS=self.turns(tiles), **sizes,
        )  # fmt: skip

    def time_backward(self, batch: Batch, d_raw: Tensor, d_time: Tensor) -> None:
        sequences, tokens, width = d_raw.shape
        windows, steps = batch.rewards.shape
        self.launch(
            time_backward, (len(d_time),),
            batch.first_steps, d_raw, d_time, windows,
            SEQUENCES=sequences, STEPS=steps, KINDS=tokens // steps,
            **self.row_tiles(sequences, width)[1],
        )  # fmt: skip
