"""A perceptron's least-squares fit, with its step replayed from a CUDA graph or a tape."""

import numpy as np
import torch

from cdt_fast.config import Settings
from cdt_fast.method import losses
from cdt_fast.method.cdt_v import perceptron
from cdt_fast.method.optimizer import FlatAdamW, make_schedule
from cdt_fast.method.preparation import Compute, Step
from cdt_fast.ops.interface import Batch

BATCH = (16, 16)  # the heads' kernels take rows in windows
ROWS = BATCH[0] * BATCH[1]
CLIP = 1.0


class LeastSquares:
    """Fits one number, or with `actions` that many under a policy's head and its error."""

    def __init__(
        self,
        inputs: int,
        actions: int,
        steps: int,
        run: Settings,
        generator: torch.Generator,
        compute: Compute,
        choices: tuple[int, ...] = (),
    ) -> None:
        ops, device = compute.ops, compute.device
        settings = Settings(
            steps=steps,
            learning_rate=run.critic_learning_rate,
            warmup_steps=0,
            decay="cosine",
            weight_decay=run.critic_weight_decay,
            gradient_clip=CLIP,
        )
        schedule = make_schedule(settings, device)
        initial = perceptron.initial_weights(inputs, actions or 1, generator)
        sharded = {name for name in initial if not name.endswith(("up", "down"))}
        self.optimizer = optimizer = FlatAdamW(initial, sharded, 0, settings, schedule, ops)
        self.network = network = perceptron.Perceptron(optimizer.weights, ops, choices)

        # One buffer, so that one copy brings a step its inputs and its targets.
        self._rows = schedule.table.new_zeros(ROWS * (inputs + (actions or 1)))
        x, y = (part.view(*BATCH, -1) for part in self._rows.tensor_split([ROWS * inputs]))
        lengths = torch.full(BATCH[:1], BATCH[1], dtype=torch.int32, device=device)
        numbers = x.new_zeros(BATCH) if actions else y[..., 0]
        batch = Batch(numbers, x, y, numbers, lengths, lengths)
        ones, totals = x.new_ones(BATCH[0]), x.new_zeros(2)
        error = losses.fastest(losses.action_error if actions else losses.reward_loss, ops)
        finish_step = losses.fastest(losses.finish_step, ops)

        def step() -> None:
            shares = error(network(x), network.head, batch)[bool(actions)]
            FlatAdamW.descend([optimizer], [shares], [ones])
            finish_step((shares.detach(),), totals, None, schedule)

        self.step: Step = step
        if compute.record is not None:
            state = optimizer.state
            changed = state.values, state.mean, state.variance, schedule.clock
            untrained = [x.clone() for x in changed]
            self.step = compute.record(step)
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


def verify(inputs: int, actions: int, compute: Compute) -> None:
    """The self-check's part: two replayed steps, against plain PyTorch's on the CPU."""
    if compute.verify is None:
        return
    rng, gradients = np.random.default_rng(0), []
    x, y = (rng.standard_normal((2 * ROWS, n), np.float32) for n in (inputs, actions or 1))
    for each in (compute, Compute()):
        generator = torch.Generator().manual_seed(0)
        fit = LeastSquares(inputs, actions, 1_000, Settings(), generator, each)
        head = fit.network.head.weight.value.detach()  # at 0, it would hide the rest
        head.copy_(torch.randn(head.shape, generator=generator) / 8)
        fit.fit(x, y + 1)
        gradients.append(fit.optimizer.state.mean.cpu())
    compute.verify("the critic's fit", *gradients)
