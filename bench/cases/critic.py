"""The critic of `cdt-v`: a step of its regression, beside a plain twin, and its whole fit."""

from functools import partial

import numpy as np
import torch
from torch import nn

from bench.common import ACTIONS, OBSERVATIONS, dataset, within
from cdt_fast.config import Settings
from cdt_fast.engine import host
from cdt_fast.engine.preparing import compute_on
from cdt_fast.method.cdt_v.fitting import CriticPreparation
from cdt_fast.method.cdt_v.least_squares import CLIP, ROWS, LeastSquares
from cdt_fast.method.cdt_v.perceptron import HIDDEN, WIDTH
from cdt_fast.method.preparation import Context
from cdt_fast.training.normalisation import fit_normalisation

STEPS, INPUTS = 50, OBSERVATIONS + ACTIONS


class PlainPerceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(size, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))
            for size in (INPUTS, WIDTH)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))

    def forward(self, x):
        stream = self.first(x)
        return self.head(stream + self.second(self.norm(stream)))[:, 0]


def _rows():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((STEPS * ROWS, INPUTS), np.float32)
    return inputs, rng.standard_normal(STEPS * ROWS, np.float32)


def plain(rig):
    runtime, network = rig.runtime(), PlainPerceptron().to(rig.device)
    rates = {"lr": Settings.critic_learning_rate, "weight_decay": Settings.critic_weight_decay}
    optimizer = torch.optim.AdamW(network.parameters(), **rates, fused=True)
    inputs, targets = (torch.from_numpy(x).to(rig.device).split(ROWS) for x in _rows())

    def fit():
        for x, y in zip(inputs, targets, strict=True):
            optimizer.zero_grad()
            (network(x) - y).square().mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), CLIP, foreach=True)
            optimizer.step()

    return within(runtime, fit)


def ours(rig):
    """On a CPU it takes one thread, and leaves the other to the critic's other network."""
    runtime, rows = rig.runtime(preset="quick"), _rows()
    with runtime.active():
        generator = torch.Generator().manual_seed(0)
        fit = LeastSquares(INPUTS, 0, 100_000, Settings(), generator, compute_on(runtime))
    return host.own_modes(1)(within(runtime, lambda: fit.fit(*rows)))


def whole(rig, steps):
    runtime, data = rig.runtime(preset="quick"), dataset(steps)
    context = Context(data, fit_normalisation(data, None).scaling, Settings(), compute_on(runtime))
    return host.own_modes(1)(within(runtime, lambda: CriticPreparation().fit(context, None)))


def groups(rig):
    twins = {"plain eager": partial(plain, rig), "default": partial(ours, rig)}
    return {f"{STEPS} steps of the critic's regression": twins} | {
        f"the critic's whole fit, by logged steps: {steps:,}": {
            "default": partial(whole, rig, steps)
        }
        for steps in (100_000, 1_000_000)
    }
