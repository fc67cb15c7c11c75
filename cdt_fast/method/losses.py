"""Eq. 1, 2 and 4 of the paper. docs/paper.md states each reading taken.

`hidden` is what a network's head reads, for B windows of K steps: [B, K, W]. A mean over the
batch's real steps comes as *shares* [B], one for each window, which add up to it.

The fast back ends run a kernel of the same name in place of each function marked `@fused`, and
check at start-up that the two agree. To change an equation, take its mark off.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from cdt_fast.ops.interface import Batch, Dual, Head, Ops, Schedule
from cdt_fast.ops.reference import adam_direction, rates_now

_Function = TypeVar("_Function", bound=Callable[..., Any])
FUSED: dict[str, Callable[..., Any]] = {}


def fused(function: _Function) -> _Function:
    FUSED[function.__name__] = function
    return function


def fastest(function: _Function, ops: Ops) -> _Function:
    return getattr(ops, function.__name__, function) if function.__name__ in FUSED else function


def mean(per_step: Tensor, batch: Batch) -> Tensor:
    """[B, K] -> shares."""
    real = torch.arange(per_step.shape[-1], device=per_step.device) < batch.lengths[:, None]
    return torch.where(real, per_step, 0).sum(-1) / batch.lengths.sum().clamp(min=1)


def proposed_actions(hidden: Tensor, head: Head) -> Tensor:
    """â = π_φ(R, s, a): [B, K, A]. For a choice, it has the probabilities of the options."""
    amounts, *choices = _by_kind(
        functional.linear(hidden, head.weight.value, head.bias.value), head
    )
    parts = [amounts.tanh()] * bool(amounts.shape[-1]) + [x.softmax(-1) for x in choices]
    return torch.cat(parts, -1) if choices else parts[0]


def _by_kind(x: Tensor, head: Head) -> tuple[Tensor, ...]:
    """[..., A] -> the amounts, and then each choice's options."""
    return x.split([x.shape[-1] - sum(head.choices), *head.choices], -1) if head.choices else (x,)


def estimated_rewards(hidden: Tensor, head: Head) -> Tensor:
    """r̂_θ(s, a): [B, K]. Not a matrix product, which TF32 would round enough to flip the hinge."""
    return (hidden * head.weight.value).sum(-1) + head.bias.value


@fused
def reward_loss(hidden: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Tensor]:
    """Eq. 1's two terms: mean (r̂(s, a) − r)², and the hinge, mean max(0, r̂(s, â) − r̂(s, a)).

    `hidden` has the windows with the logged actions, and then, for a hinge, with the proposed ones.
    """
    logged, *proposed = estimated_rewards(hidden, head).split(len(batch.rewards))
    hinge = (proposed[0] - logged).relu() if proposed else torch.zeros_like(logged)
    return mean((logged - batch.rewards).square(), batch), mean(hinge, batch)


@fused
def action_error(hidden: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Tensor]:
    """â, and the term of Eq. 2 that α weighs: mean ‖â − a‖², and for each choice −a · log â."""
    proposed = proposed_actions(hidden, head)
    error = _by_kind(proposed - batch.actions, head)[0].square().sum(-1)
    if head.choices:  # from the logits, since a small probability rounds to 0
        logits = functional.linear(hidden, head.weight.value, head.bias.value)
        for z, a in zip(_by_kind(logits, head)[1:], _by_kind(batch.actions, head)[1:], strict=True):
            error = error - (a * z.log_softmax(-1)).sum(-1)
    return proposed, mean(error, batch)


@fused
def mean_reward(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    """The term of Eq. 2 that the policy maximises: mean r̂(s, â)."""
    return mean(estimated_rewards(hidden, head), batch)


def update_alpha(error: Tensor, dual: Dual, schedule: Schedule) -> None:
    """Eq. 4: Adam descends log α · (e_a − error) in log α, between its bounds."""
    alpha, log_alpha, *moments = dual.state
    direction = adam_direction(dual.threshold - error.sum(), moments, rates_now(schedule))
    log_alpha.sub_(dual.learning_rate * direction).clamp_(dual.log_min, dual.log_max)
    alpha.copy_(log_alpha.exp())


@fused
def finish_step(
    metrics: tuple[Tensor, ...],
    totals: Tensor,
    constraint: tuple[Tensor, Dual] | None,
    schedule: Schedule,
) -> None:
    """Eq. 4, in one launch with the counts: `totals` has each metric's sum, then the steps."""
    if constraint is not None:
        update_alpha(*constraint, schedule)
    for total, shares in zip(totals, metrics, strict=False):
        total.add_(shares.sum())
    totals[-1].add_(1)
    schedule.clock[1].add_(1)
