"""Fits the critic to the training episodes, before the policy's first step.

Each round draws a fresh sample, so the cost does not grow with the log.
"""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cdt_fast.config import Settings
from cdt_fast.data import stretches
from cdt_fast.data.draws import Draws, scaled_rows
from cdt_fast.data.holdout import LONG_EPISODE
from cdt_fast.data.store import Dataset
from cdt_fast.method.cdt_v import targets
from cdt_fast.method.cdt_v.critic import Critic, blank_critic
from cdt_fast.method.cdt_v.least_squares import ROWS, LeastSquares, verify
from cdt_fast.method.losses import proposed_actions
from cdt_fast.method.networks import Architecture
from cdt_fast.method.preparation import Compute, Context, Preparation, Tensors

ROUND_STEPS, RUN_STEPS = 50, 32
FEWEST_STEPS, STRETCH_STEPS = 4_000, 200


class CriticPreparation(Preparation):
    def blank(self, size: Architecture) -> Tensors:
        return blank_critic(size)

    def fit(self, context: Context, stored: Tensors | None) -> tuple[Tensors, Dataset]:
        fit = CriticFit(context)
        tensors = stored or fit.values()
        data = fit.weighted(tensors)
        return stored or tensors | fit.step_size(tensors, data), data

    def rehearse(self, size: Architecture, settings: Settings, compute: Compute) -> None:
        seen, done = size.observation_dim, size.action_dim
        for inputs, actions, choices in (
            (seen, 0, ()),
            (seen + done, 0, ()),
            (seen, done, size.choices),
        ):
            LeastSquares(inputs, actions, 1, settings, torch.Generator(), compute, choices).step()

    def recipe(self, log: Dataset) -> dict[str, Any]:
        if len(log.terminated) == len(log.rewards):  # one step teaches alike, however it ends
            return {}
        return {"ends_checksum": zlib.crc32(log.terminated.tobytes())}


class CriticFit:
    def __init__(self, context: Context) -> None:
        self.data, self.scaling, self.settings, self.compute, self.reporter = context
        # A small log would be learned by heart, but values need some rounds to spread.
        steps = min(self.settings.critic_steps, max(len(self.data.rewards), FEWEST_STEPS))
        self.rounds = math.ceil(steps / ROUND_STEPS)
        self.steps = steps // self.rounds  # in each round
        self.observation_dim, self.action_dim = (space.dim for space in self.scaling.spec)
        self._generator = torch.Generator().manual_seed(self.settings.seed)
        self._draws = Draws(self.settings.seed)

    def values(self) -> Tensors:
        """V and A, by fitted iteration. They work in units that follow their targets' spread."""
        data, settings, seen = self.data, self.settings, self.observation_dim
        verify(seen + self.action_dim, 0, self.compute)
        value, advantage = (self._fit(x, 0, self.rounds) for x in (seen, seen + self.action_dim))
        mean_reward = float(data.statistic("rewards", "mean")[0])
        end = targets.end_value(data, mean_reward, settings.discount)
        unit = max(float(data.spread("rewards")[0]), abs(end) / 1_000, 1e-30)
        mean, spread, advantage_spread = 0.0, 1.0, 1.0
        payouts = data.payout_rows  # what follows one is worth the mean, so it is no prize
        with _side_by_side(self.compute.workers) as together:
            for done in range(self.rounds):
                self.reporter.progress("fitting the critic", done, self.rounds, "rounds")
                runs = math.ceil(self.steps * ROWS / RUN_STEPS)
                rows, goes_on, terminated = self._draws.runs(data, RUN_STEPS, runs)
                if not (tells := goes_on | terminated | np.isin(rows, payouts)).any():
                    continue
                observations, both = self._inputs(rows)
                now, excess = together(
                    (value.network.answers, observations), (advantage.network.answers, both)
                )
                now = now[..., 0] * spread + mean
                rewards = (data.rewards[rows] - mean_reward + end * terminated) / unit
                rewards = np.where(tells, rewards.astype(np.float32), now)
                backups = targets.v_trace(rewards, now, excess[..., 0] > 0, goes_on, settings)
                picks = np.resize(self._draws.shuffled(np.flatnonzero(tells)), self.steps * ROWS)
                worth, excess = (x.ravel()[picks] for x in backups)

                before = mean, spread, advantage_spread
                mean, spread = float(worth.mean()), float(worth.std()) + 1e-6
                advantage_spread = float(np.sqrt(np.square(excess).mean())) + 1e-6
                if done:
                    value.rescale(before[1] / spread, (before[0] - mean) / spread)
                    advantage.rescale(before[2] / advantage_spread)
                both = both.reshape(rows.size, -1).take(picks, 0)
                together(
                    (value.fit, both[:, :seen], (worth - mean) / spread),
                    (advantage.fit, both, excess / advantage_spread),
                )
        self.reporter.progress("fitting the critic", self.rounds, self.rounds, "rounds")
        return {
            f"critic.{role}.{name}": weight.value.detach()
            for role, fit in (("value", value), ("advantage", advantage))
            for name, weight in fit.optimizer.weights.items()
        }

    def weighted(self, tensors: Tensors) -> Dataset:
        """For return-weighted sampling. A process with no end is judged in stretches."""
        data = stretches.cut(self.data, stretches.even_cuts(self.data, LONG_EPISODE, STRETCH_STEPS))
        value = Critic(tensors, self.compute.ops).network("value")
        parts = np.array_split(data.episode_starts[:-1], len(data.episode_starts) // 50_000 + 1)
        starts = (scaled_rows(data, self.scaling, "observations", rows) for rows in parts)
        return targets.weighted(data, np.concatenate([value.answers(x)[:, 0] for x in starts]))

    def step_size(self, tensors: Tensors, weighted: Dataset) -> Tensors:
        """How far the policy may go, from what a clone of the better episodes cannot explain."""
        seen, rounds, device = self.observation_dim, math.ceil(self.rounds / 6), self.compute.device
        verify(seen, self.action_dim, self.compute)
        clone = self._fit(seen, self.action_dim, rounds)
        for _ in range(rounds):
            observations, both = self._inputs(self._draws.rows(weighted, self.steps * ROWS))
            clone.fit(observations, both[:, seen:])

        observations, both = self._inputs(self._draws.rows(weighted, self.steps * ROWS))
        x, logged = (
            torch.from_numpy(y[:, None]).to(device) for y in (observations, both[:, seen:])
        )
        with torch.no_grad():
            cloned = proposed_actions(clone.network(x), clone.network.head)
        spread = logged.flatten(0, 1).var(0, correction=0)
        noise = (cloned - logged).square().mean((0, 1)).minimum(spread)
        count = len(self.scaling.spec.action.amounts)
        steps = {"critic.noise": functional.pad(noise[:count].sqrt(), (0, len(noise) - count))}
        critic = Critic(tensors | steps, self.compute.ops, self.scaling.spec.action.sizes)

        def lengths(part: slice, effect: str) -> tuple[float, float]:
            unexplained = float(noise[part].sum() / spread[part].sum().clamp(min=1e-30))
            typical, longest = targets.step_lengths(self.data, unexplained, self.settings)
            if len(noise[part]):
                self.reporter.line(
                    f"{unexplained:.0%} of the variance of the better episodes' "
                    + effect.format(longest, math.exp(longest))
                )
            return typical, longest

        moving = (
            "actions is noise, so the critic may move an action by up to {0:.2g} times that noise"
        )
        typical, longest = lengths(slice(count), moving)
        advantage, slope = critic.judge(x, critic.with_logged(cloned, logged))
        steepness = slope().square().sum(-1).mean().sqrt().clamp(min=1e-12)
        steps |= {"critic.gain": typical / steepness, "critic.bound": noise.new_tensor(longest)}
        if count < self.action_dim:
            weighing = "choices is chance, so the critic may weigh a choice up to {1:.2g} times"
            typical, longest = lengths(slice(count, None), weighing)
            deviation = float(advantage().std(correction=0)) + 1e-12
            steps["critic.sharpness"] = noise.new_tensor(typical / deviation)
            steps["critic.most_weight"] = noise.new_tensor(math.exp(longest))
        return steps

    def _fit(self, inputs: int, actions: int, rounds: int) -> LeastSquares:
        steps = rounds * self.steps
        choices = self.scaling.spec.action.sizes if actions else ()
        settings, generator = self.settings, self._generator
        return LeastSquares(inputs, actions, steps, settings, generator, self.compute, choices)

    def _inputs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of V, and those of A."""
        parts = [scaled_rows(self.data, self.scaling, x, rows) for x in ("observations", "actions")]
        return parts[0], np.concatenate(parts, -1)


@contextlib.contextmanager
def _side_by_side(workers: int) -> Iterator[Callable[..., tuple[Any, Any]]]:
    """Yields what makes two calls, each a function with its arguments, and gives their results."""

    def together(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, Any]:
        if workers == 1:
            return first[0](*first[1:]), second[0](*second[1:])
        later = pool.submit(*second)
        return first[0](*first[1:]), later.result()

    with ThreadPoolExecutor(1) as pool:
        yield together
