"""The critic of `cdt-v`: a step of its regression, beside a plain twin, and its whole fit."""

from functools import partial

import numpy as np
import torch
from torch import nn

from bench.common import ACTIONS, OBSERVATIONS, dataset, within
from cdt_fast.engine.regression import CLIP, RATE, ROWS, WEIGHT_DECAY, Regression
from cdt_fast.method.perceptron import HIDDEN, WIDTH
from cdt_fast.reporter import SILENT
from cdt_fast.training.units import fit_units
from cdt_fast.training.valuation import Valuation

STEPS, INPUTS = 50, OBSERVATIONS + ACTIONS
POLICY_STEPS = 200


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
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=WEIGHT_DECAY, fused=True)
    inputs, targets = (torch.from_numpy(x).to(rig.device).split(ROWS) for x in _rows())

    def fit():
        for x, y in zip(inputs, targets, strict=True):
            optimizer.zero_grad()
            (network(x) - y).square().mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), CLIP, foreach=True)
            optimizer.step()

    return within(runtime, fit)


def ours(rig):
    runtime, rows = rig.runtime(), _rows()
    with runtime.active():
        regression = Regression(INPUTS, 0, 100_000, torch.Generator().manual_seed(0), runtime)
    return within(runtime, lambda: regression.fit(*rows))


def whole(rig, steps):
    runtime, data = rig.runtime(), dataset(steps)
    scaling = fit_units(data, None).scaling
    return within(
        runtime, lambda: Valuation(data, scaling, 0, runtime, SILENT).fitted(POLICY_STEPS)
    )


def groups(rig):
    twins = {"plain eager": partial(plain, rig), "default": partial(ours, rig)}
    return {f"{STEPS} steps of the critic's regression": twins} | {
        f"the critic for a run of {POLICY_STEPS} steps, by logged steps: {steps:,}": {
            "default": partial(whole, rig, steps)
        }
        for steps in (100_000, 1_000_000)
    }
