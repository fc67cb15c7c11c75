"""cdt-v's arithmetic, against definitions that are written out naively."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional

from cdt_fast import TrainConfig, load_dataset
from cdt_fast.config import Settings
from cdt_fast.data import stretches
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.data.termination import Cause
from cdt_fast.engine.parity import relative_error
from cdt_fast.method.cdt_v import targets
from cdt_fast.method.variants import settings_for
from cdt_fast.training.normalisation import fit_normalisation
from tests.helpers import BACKENDS, episodes, runtime_for, shape_for
from tests.method.test_algorithm import small_learner


def log(lengths, rewards, terminated=False):
    data = load_dataset(episodes(lengths) | {"rewards": rewards}, keep_extremes=True)
    cause = Cause.TERMINATED if terminated else Cause.TIMEOUT
    return dataclasses.replace(data, end_causes=np.full(len(lengths), cause))


def test_backups_are_the_sum_that_defines_v_trace():
    rng = np.random.default_rng(0)
    rewards, now = rng.standard_normal((2, 9, 20), np.float32)
    is_better, goes_on = rng.random((2, 9, 20)) < [[[0.5]], [[0.8]]]
    goes_on[-1] = False
    worth, excess = targets.v_trace(rewards, now, is_better, goes_on, Settings())
    weights = np.where(is_better, 1.3, 0.7)
    errors = rewards + 0.99 * goes_on * np.roll(now, -1, 0) - now
    for start, run in np.ndindex(9, 20):
        total, trace, step = errors[start, run], 1.0, start
        while goes_on[step, run]:
            step += 1
            trace *= 0.99 * 0.97 * min(weights[step, run], 1)
            total += trace * errors[step, run]
        assert excess[start, run] == pytest.approx(total, abs=1e-5)
        expected = now[start, run] + weights[start, run] * total
        assert worth[start, run] == pytest.approx(expected, abs=1e-5)


def test_a_fall_forfeits_the_longest_episode_but_a_goal_does_not():
    lengths = [600, 150, 300, 600]
    alive = log(lengths, np.full(1650, 2.0))
    assert targets.end_value(alive, 2.0, 0.99) == pytest.approx(-2 * 599)
    # Each episode covers the same distance, however long it takes.
    progress = log(lengths, np.repeat(10 / np.array(lengths), lengths))
    assert targets.end_value(progress, 40 / 1650, 0.99) == pytest.approx(-99 * 40 / 1650, rel=1e-3)
    assert targets.end_value(log(lengths, np.full(1650, -1.0)), -1.0, 0.99) == pytest.approx(99)


def test_the_stride_grows_with_the_noise_and_shrinks_where_falls_are_few():
    lengths, rewards = [600, 150, 300, 600], np.full(1650, 2.0)
    strides = [
        targets.step_lengths(log(lengths, rewards), share, Settings()) for share in (0, 0.1, 0.6, 1)
    ]
    np.testing.assert_allclose(strides, [(0, 0), (2 / 9, 4 / 3), (1.2, 2.5), (6.25, 2.5)])
    assert targets.step_lengths(log(lengths, rewards, True), 0.6, Settings()) == pytest.approx(
        (0.36, 0.75)
    )
    assert targets.step_lengths(log(lengths, -rewards, True), 0.6, Settings()) == (
        1.2,
        2.5,
    )  # these are goals


def test_better_episodes_are_favoured_but_not_for_a_lucky_start():
    skill, luck = np.arange(200) % 4 == 0, np.random.default_rng(0).standard_normal(200)
    data = log([5] * 200, np.repeat(skill + 3 * luck, 5))
    weights = targets.weighted(data, luck).sampling_weights.astype(float)
    assert weights[skill].min() > 2 * weights[~skill].max()
    assert weights.sum() ** 2 / (weights**2).sum() == pytest.approx(100, rel=0.01)  # a small log


@pytest.mark.parametrize("reward", [-0.1, 0.0, 7.0])
def test_a_cut_makes_an_episode_neither_better_nor_worse(reward):
    data = log([9, 3, 5, 7], np.full(24, reward))
    weights = targets.weighted(data, np.zeros(4)).sampling_weights
    assert weights.min() > 0.99 * weights.max()


def test_windows_are_drawn_by_the_chances_of_stretches_and_keep_their_time():
    whole = log([2, 9, 3], np.arange(14.0), terminated=True)
    data = stretches.cut(whole, stretches.even_cuts(whole, longer_than=5, steps=4))
    assert data.episode_starts.tolist() == [0, 2, 6, 11, 14]
    assert data.terminated.tolist() == [True, False, True, True]
    assert data.episode_returns.tolist() == [1, 14, 40, 36]
    data = dataclasses.replace(data, sampling_weights=np.array([1, 9, 5, 2]), held_out=(1,))
    scaling, counts = fit_normalisation(whole, None).scaling, np.zeros(14)
    sampler = HostSampler(
        data, scaling, empty_batch(scaling.spec, Settings(batch_size=3_300, context=4))
    )
    for step in range(10):
        sampler.fill(0, step)
        rows = scaling.user_rewards(sampler.batch.rewards[:, 0].numpy()).round().astype(int)
        counts += np.bincount(rows, minlength=14)
        assert (sampler.batch.first_steps.numpy() == np.r_[:2, :9, :3][rows]).all()
    expected = 1_000 * np.repeat([1, 0, 5, 2], [2, 4, 5, 3])
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def naive_advantage(w, x):
    stream = 0
    for i in range(2):
        hidden = (x @ w[f"{i}.up"].T + w[f"{i}.up_bias"]).relu()
        stream = stream + hidden @ w[f"{i}.down"].T + w[f"{i}.down_bias"]
        x = functional.layer_norm(stream, stream.shape[-1:], *w[f"{i}.norm"])
    return x @ w["head.weight"].T


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_policy_descends_toward_actions_moved_uphill_within_the_bound(backend, monkeypatch):
    flags = {"variant": "cdt-v", "layers": 1, "dropout": 0.0} | shape_for(backend)
    learner, batch = small_learner(runtime_for(backend, monkeypatch), **flags)
    tensors, noise = learner.critic.tensors, batch.actions.new_tensor([0.1, 0.5, 0.0])
    tensors["advantage.head.weight"].copy_(torch.linspace(-1, 1, 64))
    own = {name.removeprefix("advantage."): x for name, x in tensors.items()}

    plain, _ = small_learner(runtime_for("reference", monkeypatch), **flags)
    batch_here = type(batch)(*(x.cpu() for x in batch))
    proposed = plain["policy"].outputs(plain["policy"](batch_here)).tanh().to(noise.device)
    worth = naive_advantage(own, torch.cat([batch.observations, proposed], -1))
    slope = 2 * noise * torch.autograd.grad(worth.sum(), proposed, retain_graph=True)[0]
    lengths = slope.norm(dim=-1, keepdim=True)
    bound = lengths.median()  # so that some steps are cut back, and some are not
    aims = batch.actions + noise * slope * (bound / lengths).clamp(max=1)
    plain.descend("policy", plain.mean((proposed - aims).square().sum(-1).cpu(), batch_here))

    for name, value in {"noise": noise, "gain": 2, "bound": bound}.items():
        tensors[name][...] = value
    learner.step(batch)
    got, expected = (x.state() for x in (learner, plain))
    for name in (x for x in got if x.startswith("mean.")):  # Adam's, which is the gradient
        assert relative_error(got[name].cpu(), expected[name]) < 1e-3, name
    error = plain.mean((proposed - batch.actions).square().sum(-1).cpu(), batch_here)
    assert learner.take_metrics()["action_error"] == pytest.approx(error.total().item(), rel=1e-4)


def test_flags_override_a_variants_own_preset():
    own = settings_for(TrainConfig(variant="cdt-v"), "quick")
    assert (own.steps, own.warmup_steps, own.learning_rate) == (4_000, 400, 3e-3)
    asked = settings_for(TrainConfig(variant="cdt-v", steps=2_000, learning_rate=1e-3), "quick")
    assert (asked.steps, asked.warmup_steps, asked.learning_rate) == (2_000, 200, 1e-3)
    assert settings_for(TrainConfig(variant="cdt-v"), "paper") == Settings(variant="cdt-v")
