"""Fits a critic to the training episodes, before the policy's first step.

Each round draws a fresh sample, so the cost does not grow with the log.
"""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cdt_fast.acting.logged import scaled_rows
from cdt_fast.data import stretches
from cdt_fast.data.draws import Draws
from cdt_fast.data.holdout import LONG_EPISODE
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import Dataset
from cdt_fast.engine.regression import ROWS, Regression, answers
from cdt_fast.engine.runtime import Runtime
from cdt_fast.engine.selfcheck import check_regression
from cdt_fast.method import values
from cdt_fast.method.critic import PREFIX, Critic, blank_critic
from cdt_fast.reporter import Reporter
from cdt_fast.runs import checkpoint
from cdt_fast.training.plan import Plan

MOST_STEPS, STEPS_A_POLICY_STEP = 10_000, 15  # only a very short run gets fewer
ROUND_STEPS, RUN_STEPS = 50, 32
STRETCH_STEPS = 200


def critic_for(plan: Plan, resumed: Path | None, reporter: Reporter) -> Critic:
    """A resumed run's own, or else a new one."""
    settings, runtime = plan.settings, plan.runtime
    if resumed is not None:
        like = {name: x.to(runtime.device) for name, x in blank_critic(plan.size).items()}
        return Critic(checkpoint.load_part(resumed, PREFIX, like, plan.recipe()), runtime.ops)
    if runtime.graphed:
        check_regression(runtime, plan.size.observation_dim + plan.size.action_dim, 0)
        check_regression(runtime, plan.size.observation_dim, plan.size.action_dim)
    valuation = Valuation(plan.data, plan.units.scaling, settings.seed, runtime, reporter)
    return Critic(valuation.fitted(settings.first_leg), runtime.ops)


def favoured(data: Dataset, scaling: Scaling, critic: Critic) -> Dataset:
    """The data as the policy draws from it. A process with no end is judged in stretches."""
    data = stretches.cut(data, stretches.even_cuts(data, LONG_EPISODE, STRETCH_STEPS))
    parts = np.array_split(data.episode_starts[:-1], len(data.episode_starts) // 50_000 + 1)
    starts = (scaled_rows(data, scaling, "observations", rows) for rows in parts)
    start_values = [answers(critic.network("value"), x)[:, 0] for x in starts]
    return values.favoured(data, np.concatenate(start_values))


class Valuation:
    """Use it inside `runtime.active()`."""

    def __init__(
        self, data: Dataset, scaling: Scaling, seed: int, runtime: Runtime, reporter: Reporter
    ) -> None:
        self.data, self.scaling, self.runtime, self.reporter = data, scaling, runtime, reporter
        self._generator = torch.Generator().manual_seed(seed)
        self._draws = Draws(seed)

    def fitted(self, policy_steps: int) -> dict[str, Tensor]:
        steps = min(STEPS_A_POLICY_STEP * policy_steps, MOST_STEPS)
        rounds = math.ceil(steps / ROUND_STEPS)
        tensors = self._values(rounds, steps // rounds)
        critic = Critic(tensors, self.runtime.ops)
        return tensors | self._stride(critic, math.ceil(rounds / 6), steps // rounds)

    def _values(self, rounds: int, steps: int) -> dict[str, Tensor]:
        """Fitted iteration. The networks work in units that follow their targets' spread."""
        data, senses = self.data, self.data.observations.shape[1]
        value, advantage = (
            Regression(inputs, 0, rounds * steps, self._generator, self.runtime)
            for inputs in (senses, senses + data.actions.shape[1])
        )
        mean_reward = float(data.statistic("rewards", "mean")[0])
        end = values.end_value(data, mean_reward)
        unit = max(float(data.spread("rewards")[0]), abs(end) / 1_000, 1e-30)
        middle, spread, reach = 0.0, 1.0, 1.0
        payouts = data.payout_rows  # what follows one is worth the mean, so it is no prize
        for done in range(rounds):
            self.reporter.progress("fitting the critic", done, rounds, "rounds")
            runs = math.ceil(steps * ROWS / RUN_STEPS)
            rows, goes_on, truly_ends = self._draws.runs(data, RUN_STEPS, runs)
            observations, both = self._inputs(rows)
            now = answers(value.network, observations)[..., 0] * spread + middle
            is_better = answers(advantage.network, both)[..., 0] > 0
            rewards = ((data.rewards[rows] - mean_reward + end * truly_ends) / unit).astype("f4")
            tells = goes_on | truly_ends | np.isin(rows, payouts)
            if not tells.any():
                continue
            targets = values.backups(np.where(tells, rewards, now), now, is_better, goes_on)
            picks = np.resize(self._draws.shuffled(np.flatnonzero(tells)), steps * ROWS)
            worth, excess = (x.ravel()[picks] for x in targets)

            before = middle, spread, reach
            middle, spread = float(worth.mean()), float(worth.std()) + 1e-6
            reach = float(np.sqrt(np.square(excess).mean())) + 1e-6
            if done:
                value.rescale(before[1] / spread, (before[0] - middle) / spread)
                advantage.rescale(before[2] / reach)
            both = both.reshape(rows.size, -1)[picks]
            value.fit(both[:, :senses], (worth - middle) / spread)
            advantage.fit(both, excess / reach)
        self.reporter.progress("fitting the critic", rounds, rounds, "rounds")
        return {
            f"{role}.{name}": weight.value.detach()
            for role, fit in (("value", value), ("advantage", advantage))
            for name, weight in fit.optimizer.weights.items()
        }

    def _stride(self, critic: Critic, rounds: int, steps: int) -> dict[str, Tensor]:
        """How far the policy may go, from what a clone of the favoured episodes cannot explain."""
        data, device = favoured(self.data, self.scaling, critic), self.runtime.device
        senses, motors = data.observations.shape[1], data.actions.shape[1]
        clone = Regression(senses, motors, rounds * steps, self._generator, self.runtime)
        for _ in range(rounds):
            observations, both = self._inputs(self._draws.rows(data, steps * ROWS))
            clone.fit(observations, both[:, senses:])

        observations, both = self._inputs(self._draws.rows(data, steps * ROWS))
        cloned, logged = np.tanh(answers(clone.network, observations)), both[:, senses:]
        variances = np.minimum(np.square(cloned - logged).mean(0), logged.var(0))
        unexplained = variances.sum() / max(logged.var(0).sum(), 1e-30)
        typical, longest = values.stride(self.data, unexplained)
        self.reporter.line(
            f"{unexplained:.0%} of the variance of the better episodes' actions is noise, so the "
            f"critic may move an action by up to {longest:.2g} times that noise"
        )
        noise = {"noise": torch.from_numpy(np.sqrt(variances)).to(device)}
        slope = Critic({**critic.tensors, **noise}, self.runtime.ops).slope(
            *(torch.from_numpy(x[:, None]).to(device) for x in (observations, cloned))
        )
        steepness = slope.square().sum(-1).mean().sqrt().clamp(min=1e-12)
        return noise | {"gain": typical / steepness, "bound": steepness.new_tensor(longest)}

    def _inputs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of V, and those of A."""
        parts = [scaled_rows(self.data, self.scaling, x, rows) for x in ("observations", "actions")]
        return parts[0], np.concatenate(parts, -1)
