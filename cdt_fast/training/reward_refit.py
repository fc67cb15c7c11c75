"""Refits the reward model that a deployed policy lowers its return-to-go by.

The hinge of Eq. 1 lowers the reward model's output on purpose. That serves Eq. 2, but a
return-to-go that falls by it leads the policy past its target. So a policy gets a copy of the model
that is fitted again, to the logged rewards alone. The copy follows from the weights, the seed and
the training episodes, and training never sees it.
"""

import dataclasses

import torch

from cdt_fast.acting.actor import Actor
from cdt_fast.acting.logged import logged_windows
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.config import Settings
from cdt_fast.data.store import Dataset
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.runtime import Runtime
from cdt_fast.method.variants import RewardFit

TUNING_BATCH, TUNING_RATE = 16, 3e-3
RIDGE = 1e-5  # for each logged step, towards the trained head


def with_unbiased_rewards(
    contents: PolicyFile, data: Dataset, settings: Settings, runtime: Runtime
) -> PolicyFile:
    """A new head removes the bias on logged actions, but not on the policy's own.

    The hinge has taught the layers below to tell the two apart, and undoing that takes training.
    """
    done = contents.steps_trained
    steps, sample = min(max(done // 50, 200), 2_000), 30_000
    if done < contents.steps_planned:  # this is repeated at each save and evaluation
        steps, sample = 100, 5_000
    tuned = _tuned(contents, data, settings, runtime, min(steps, done // 2))
    (tuned, tuned_error), (untuned, error) = (
        _with_fitted_head(x, data, runtime, sample) for x in (tuned, contents)
    )
    return tuned if tuned_error <= error else untuned  # a short run can undo a long one's work


def _with_fitted_head(
    contents: PolicyFile, data: Dataset, runtime: Runtime, sample: int
) -> tuple[PolicyFile, float]:
    """By least squares, on about `sample` steps. Also gives the squared error that is left."""
    actor = Actor(contents.size, contents.networks, contents.weights, runtime)
    weight, bias = (contents.weights[f"reward.head.{part}"] for part in ("weight", "bias"))
    head = torch.cat([weight[0], bias]).cpu().double()
    episodes = data.training_episodes

    sums = head.new_zeros(len(head) + 1, len(head) + 1)
    for windows in logged_windows(contents, data, episodes, sample):
        real = torch.from_numpy(windows.real)
        hidden = actor.reward_features(windows.batch)[real].double()
        features = torch.nn.functional.pad(hidden, (0, 1), value=1)
        table = torch.column_stack([features, windows.batch.rewards[real] - features @ head])
        sums += table.T @ table
    gram, moments, squares = sums[:-1, :-1], sums[:-1, -1], sums[-1, -1]
    gram.diagonal()[:-1] += RIDGE * gram[-1, -1]
    change = torch.linalg.solve_ex(gram, moments).result  # NaN, not an error, if tuning diverged
    head = (head + change).to(weight)
    fitted = {"reward.head.weight": head[None, :-1], "reward.head.bias": head[-1:]}
    error = float(squares - change @ moments)
    return dataclasses.replace(contents, weights=contents.weights | fitted), error


def tuning_settings(settings: Settings, steps: int) -> Settings:
    return dataclasses.replace(
        settings,
        variant=RewardFit(),
        steps=steps,
        batch_size=min(settings.batch_size, TUNING_BATCH),
        learning_rate=TUNING_RATE * min(64 / settings.width, 1),
        warmup_steps=steps // 10,
        decay="cosine",
        restarts=(),
    )


def _tuned(
    contents: PolicyFile, data: Dataset, settings: Settings, runtime: Runtime, steps: int
) -> PolicyFile:
    """The reward model after a short run with no hinge, from these weights."""
    settings = tuning_settings(settings, steps)
    with runtime.active():
        engine = Engine(data, contents.scaling, contents.size, settings, runtime)
    weights = engine.learner.weights()
    for name, weight in weights.items():
        weight.copy_(contents.weights[name])
    for _ in range(steps):
        engine.step()
    tuned = {name: x.clone() for name, x in weights.items()}
    return dataclasses.replace(contents, weights=contents.weights | tuned)
