"""A variant's networks, optimisers and multiplier, and the moves that its `step` is made of."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.errors import InputError
from cdt_fast.method import losses
from cdt_fast.method.cdt_v.critic import Critic
from cdt_fast.method.modules import BUFFERS, adopt, initial_modules
from cdt_fast.method.networks import Architecture, Transformer, in_shards, initial_weights
from cdt_fast.method.optimizer import FlatAdamW, make_schedule
from cdt_fast.method.terms import Loss, Term
from cdt_fast.method.variants import find_variant
from cdt_fast.ops import stream
from cdt_fast.ops.interface import Batch, Dropout, Dual, Head, Ops


class Learner:
    """φ, θ and α, and all else that a step changes. No step reads anything back to the host."""

    def __init__(
        self, size: Architecture, settings: Settings, ops: Ops, device: torch.device
    ) -> None:
        self.size, self.settings, self.ops = size, settings, ops
        self.variant = variant = find_variant(settings.variant)
        self.schedule = make_schedule(settings, device)
        self.totals = self.schedule.table.new_zeros(len(variant.metrics) + 1)
        self.dual = _initial_dual(settings, device) if variant.constrained else None
        self._constants = dict(zip((1.0, -1.0), self.totals.new_tensor([1, -1]), strict=True))
        self._draws = 0
        self._constraint: tuple[Tensor, Dual] | None = None

        generator = torch.Generator().manual_seed(settings.seed)
        initial = {
            role: initial_weights(size, x, generator) for role, x in variant.networks.items()
        }
        splits = dict.fromkeys(initial, ops.splits(size.trunk))
        sharded = {r: {x for x in initial[r] if in_shards(x, splits[r] > 0)} for r in initial}
        self.modules = initial_modules(variant, size, settings.seed, initial)
        self.optimizers = {
            role: FlatAdamW(
                weights, sharded.get(role, set()), splits.get(role, 0), settings, self.schedule, ops
            )
            for role, weights in initial.items()
        }
        self._buffers = adopt(self.modules, self.optimizers, device)
        self.fitted = {name: x.to(device) for name, x in variant.preparation().blank(size).items()}
        self._buffers |= {f"{BUFFERS}{name}": x for name, x in self.fitted.items()}

    def step(self, batch: Batch) -> None:
        self._draws, self._constraint = 0, None
        metrics = self.variant.step(self, batch) or {}
        if missing := [name for name in self.variant.metrics if name not in metrics]:
            raise InputError(f"variant {self.variant}: its step did not return {missing[0]!r}.")
        shares = tuple(Loss.of(metrics[name]).shares() for name in self.variant.metrics)
        finish_step = losses.fastest(losses.finish_step, self.ops)
        finish_step(shares, self.totals, self._constraint, self.schedule)

    # What a variant's step calls.

    def __getitem__(self, name: str) -> Any:
        """A network or a module, by its declared name."""
        if name in self.variant.networks:
            return self._transformer(name, self.optimizers[name].weights)
        return self.modules[name]

    def frozen(self, name: str) -> Transformer:
        """The same network, for a pass that gives its weights no gradient."""
        return self._transformer(name, self.optimizers[name].frozen())

    def action_error(self, hidden: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Loss]:
        proposed, error = losses.fastest(losses.action_error, self.ops)(hidden, head, batch)
        return proposed, _loss(error)

    def reward_loss(self, hidden: Tensor, head: Head, batch: Batch) -> tuple[Loss, Loss]:
        squared, hinge = losses.fastest(losses.reward_loss, self.ops)(hidden, head, batch)
        return _loss(squared), _loss(hinge)

    def mean_reward(self, hidden: Tensor, head: Head, batch: Batch) -> Loss:
        return _loss(losses.fastest(losses.mean_reward, self.ops)(hidden, head, batch))

    def mean(self, per_step: Tensor, batch: Batch) -> Loss:
        """Of [B, K], over the steps that are not padding."""
        if per_step.shape != batch.rewards.shape:
            shapes = tuple(per_step.shape), tuple(batch.rewards.shape)
            raise InputError("learner.mean got shape {}, for a batch of {}.".format(*shapes))
        return _loss(losses.mean(per_step, batch))

    def descend(self, names: str | tuple[str, ...], loss: Loss | Tensor) -> None:
        """One clipped AdamW step of these networks or modules, and of no others."""
        optimizers = [self.optimizers[x] for x in ((names,) if isinstance(names, str) else names)]
        terms = [term for term in Loss.of(loss).terms if term.shares.requires_grad]
        if not terms:
            raise InputError(f"variant {self.variant}: the loss of {names!r} has no gradient.")
        grad_outputs = [self._as_tensor(weight).expand_as(shares) for weight, shares in terms]
        FlatAdamW.descend(optimizers, [term.shares for term in terms], grad_outputs)

    @property
    def alpha(self) -> Tensor:
        return self._declared_dual().state[0]

    def update_alpha(self, error: Loss | Tensor) -> None:
        """Eq. 4. α moves as the step ends."""
        self._constraint = Loss.of(error).shares(), self._declared_dual()

    @property
    def critic(self) -> Critic:
        if not self.variant.valued:
            raise InputError(f"variant {self.variant} uses a critic, so it must set valued = True.")
        return Critic(self.fitted, self.ops, self.size.choices)

    @property
    def steps_done(self) -> Tensor:
        return self.schedule.clock[1]

    def random(self, *shape: int) -> Tensor:
        """Uniform in (0, 1): new on each step and call, and the same again after a resume."""
        return stream.uniform(self._next_dropout(), shape)

    def _next_dropout(self) -> Dropout:
        self._draws += 1
        return Dropout(self.settings.dropout, self.schedule.clock, self._draws * stream.PASS_SITES)

    def _transformer(self, name: str, weights: Mapping[str, Any]) -> Transformer:
        network = self.variant.networks[name]
        return Transformer(self.size, network, weights, self.ops, self._next_dropout)

    def _as_tensor(self, weight: float | Tensor) -> Tensor:
        if isinstance(weight, Tensor):
            return weight
        return (
            self._constants[weight]
            if weight in self._constants
            else self.totals.new_full((), weight)
        )

    def _declared_dual(self) -> Dual:
        if self.dual is None:
            raise InputError(f"variant {self.variant} uses α, so it must set constrained = True.")
        return self.dual

    # What the trainer calls.

    def take_metrics(self) -> dict[str, float]:
        """Their means since the last call, and α now. Waits for the device."""
        *sums, steps = self.totals.tolist()
        self.totals.zero_()
        if not steps:
            return {}
        metrics = {name: x / steps for name, x in zip(self.variant.metrics, sums, strict=True)}
        return metrics if self.dual is None else metrics | {"alpha": self.alpha.item()}

    def weights(self) -> dict[str, Tensor]:
        """Live views of all weights, as `role.name`."""
        return self._named("values", prefix="")

    def untaken(self) -> dict[str, Tensor]:
        """Live views of the sums that `take_metrics` would take."""
        names = *self.variant.metrics, "steps"
        return {f"totals.{name}": x for name, x in zip(names, self.totals, strict=True)}

    def state(self) -> dict[str, Tensor]:
        """Live views of everything that one step hands to the next, under stable names."""
        state = self.weights() | self._named("mean", "mean.") | self._named("variance", "variance.")
        state |= self._buffers | self.untaken() | {"clock": self.schedule.clock}
        return state if self.dual is None else state | {"dual": self.dual.state}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """In place, so that a captured graph sees it."""
        for optimizer in self.optimizers.values():
            for buffer in (optimizer.state.values, optimizer.state.mean, optimizer.state.variance):
                buffer.zero_()  # a step that diverged leaves NaN in the gaps between weights
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    def _named(self, buffer: str, prefix: str) -> dict[str, Tensor]:
        return {
            f"{prefix}{role}.{name}": view
            for role, optimizer in self.optimizers.items()
            for name, view in optimizer.named(getattr(optimizer.state, buffer)).items()
        }


def _loss(shares: Tensor) -> Loss:
    return Loss(Term(1.0, shares))


def _initial_dual(settings: Settings, device: torch.device) -> Dual:
    alpha = min(max(1.0, settings.alpha_min), settings.alpha_max)
    return Dual(
        torch.tensor([alpha, math.log(alpha), 0, 0], dtype=torch.float32, device=device),
        settings.action_error_threshold,
        settings.alpha_learning_rate,
        math.log(max(settings.alpha_min, 1e-30)),  # as good as 0, and finite in a kernel
        math.log(settings.alpha_max),
    )
