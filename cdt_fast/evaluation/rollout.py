"""Evaluation: one episode in each copy of the task, through the `Policy` that users load."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cdt_fast import _C
from cdt_fast.acting.policy import Policy
from cdt_fast.config import LIMITS
from cdt_fast.envs.simulators import EnvPoolSimulator, Simulator, open_simulator
from cdt_fast.envs.tasks import Task


@dataclass(frozen=True)
class Episodes:
    returns: np.ndarray
    lengths: np.ndarray
    estimated_returns: np.ndarray | None


def rollout(
    policy: Policy,
    simulator: Simulator,
    count: int,
    target_return: float | None = None,
    check: Callable[[], None] | None = None,
) -> Episodes:
    """`check` is called before each step, and may raise to stop: no signal reaches a thread."""
    returns, estimates, lengths = np.zeros(count), np.zeros(count), np.zeros(count, int)
    running = np.arange(count)
    observations = simulator.reset(running)
    policy.reset(target_return)
    shares_cores = policy.runtime.taped and isinstance(simulator, EnvPoolSimulator)
    while len(running):
        if check is not None:
            check()
        step = partial(simulator.step, policy.act(observations), running)
        observations, rewards, done = _C.with_threads_asleep(step) if shares_cores else step()
        returns[running] += rewards
        lengths[running] += 1
        policy.observe(rewards)
        if policy.reward_source == "model":
            estimates[running] = policy.estimated_return
        if done.any():
            running, observations = running[~done], observations[~done]
            policy.keep(~done)
    return Episodes(returns, lengths, estimates if policy.reward_source == "model" else None)


def first_seed(seed: int) -> int:
    """Copy i gets this + i, so runs' seeds are spread out, or they would share most starts."""
    return seed % 2_000_000 * int(LIMITS["eval_episodes"][1])


def evaluate(
    policy: Policy,
    task: Task,
    count: int,
    seed: int,
    target_return: float | None = None,
    check: Callable[[], None] | None = None,
) -> dict[str, float | None]:
    with open_simulator(task, count, first_seed(seed)) as simulator:
        episodes = rollout(policy, simulator, count, target_return, check)
        success_rate = simulator.success_rate()
    mean, estimates = float(episodes.returns.mean()), episodes.estimated_returns
    scores = {
        "return_mean": mean,
        "return_std": float(episodes.returns.std()),
        "normalized_score": task.normalized_score(mean),
        "success_rate": success_rate,
        "estimated_return_mean": None if estimates is None else float(estimates.mean()),
        "length_mean": float(episodes.lengths.mean()),
    }
    if target_return is not None:
        miss = float(np.abs(episodes.returns - target_return).mean())
        scores |= {"target_return": target_return, "miss_mean": miss}
    return scores


def describe_scores(scores: dict[str, Any]) -> str:
    text = f"return {scores['return_mean']:.5g} ± {scores['return_std']:.4g}"
    if scores["normalized_score"] is not None:
        text += f", normalised score {scores['normalized_score']:.1f}"
    if scores["success_rate"] is not None:
        text += f", success rate {scores['success_rate']:.0%}"
    if scores["estimated_return_mean"] is not None:
        text += f", estimated return {scores['estimated_return_mean']:.5g}"
    return text
