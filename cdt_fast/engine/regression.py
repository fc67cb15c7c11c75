"""A perceptron's least-squares fit, with its step replayed from a CUDA graph or a tape."""

from collections.abc import Callable

import numpy as np
import torch

from cdt_fast.config import Settings
from cdt_fast.engine import replay
from cdt_fast.engine.runtime import Runtime
from cdt_fast.method import losses, perceptron
from cdt_fast.method.optimizer import FlatAdamW, make_schedule
from cdt_fast.ops.interface import Batch

BATCH = (16, 16)  # the heads' kernels take rows in windows
ROWS = BATCH[0] * BATCH[1]
RATE, CLIP = 2e-3, 1.0
WEIGHT_DECAY = 0.4  # with little, V learns each logged fall by heart
ROWS_A_PASS = {"cpu": 1_024, "cuda": 65_536}  # on a CPU, as many as stay in the cache


class Regression:
    """Fits one number, or with `actions` that many under a tanh. Use it in `runtime.active()`."""

    def __init__(
        self, inputs: int, actions: int, steps: int, generator: torch.Generator, runtime: Runtime
    ) -> None:
        ops, device = runtime.ops, runtime.device
        settings = Settings(
            steps=steps,
            learning_rate=RATE,
            warmup_steps=0,
            decay="cosine",
            weight_decay=WEIGHT_DECAY,
            gradient_clip=CLIP,
        )
        schedule = make_schedule(settings, device)
        initial = perceptron.initial_weights(inputs, actions or 1, generator)
        sharded = {name for name in initial if not name.endswith(("up", "down"))}
        self.optimizer = optimizer = FlatAdamW(initial, sharded, 0, settings, schedule, ops)
        self.network = network = perceptron.Perceptron(optimizer.weights, ops)

        # One buffer, so that one copy brings a step its inputs and its targets.
        self._rows = schedule.table.new_zeros(ROWS * (inputs + (actions or 1)))
        x, y = (part.view(*BATCH, -1) for part in self._rows.tensor_split([ROWS * inputs]))
        lengths = torch.full(BATCH[:1], BATCH[1], dtype=torch.int32, device=device)
        numbers = x.new_zeros(BATCH) if actions else y[..., 0]
        batch = Batch(numbers, x, y, numbers, lengths, lengths)
        pull, totals = x.new_ones(BATCH[0]), x.new_zeros(2)
        error = losses.fastest(losses.action_error if actions else losses.reward_loss, ops)
        finish_step = losses.fastest(losses.finish_step, ops)

        def step() -> None:
            shares = error(network(x), network.head, batch)[bool(actions)]
            FlatAdamW.descend([optimizer], [shares], [pull])
            finish_step((shares.detach(),), totals, None, schedule)

        self.step: Callable[[], None] = step
        if runtime.replays:
            state = optimizer.state
            changed = state.values, state.mean, state.variance, schedule.clock
            untrained = [x.clone() for x in changed]  # recording runs the step, and must not train
            self.step = replay.record(step, runtime, lambda: None)
            for tensor, before in zip(changed, untrained, strict=True):
                tensor.copy_(before)
        self._keep = step  # its tensors must outlive the recording

    def fit(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """A step for each `ROWS` rows, in their order."""
        parts = [x.reshape(len(x) // ROWS, -1) for x in (inputs, targets)]
        table = torch.from_numpy(np.concatenate(parts, 1, dtype=np.float32))
        for rows in table.to(self._rows.device):
            self._rows.copy_(rows)
            self.step()

    @torch.no_grad()
    def rescale(self, factor: float, shift: float = 0.0) -> None:
        """From now on, its answers are times `factor`, plus `shift`."""
        self.network.head.weight.value.mul_(factor)
        self.network.head.bias.value.mul_(factor).add_(shift)


@torch.no_grad()
def answers(network: perceptron.Perceptron, inputs: np.ndarray) -> np.ndarray:
    """Of the linear head: [..., inputs] -> [..., outputs]."""
    weight, bias = (x.value for x in network.head)
    rows = torch.from_numpy(inputs).to(weight.device).view(-1, 1, inputs.shape[-1])
    passes = rows.split(ROWS_A_PASS[weight.device.type])
    outputs = torch.cat([torch.nn.functional.linear(network(x), weight, bias) for x in passes])
    return outputs.cpu().numpy().reshape(*inputs.shape[:-1], -1)
