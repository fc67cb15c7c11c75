"""Acting with paper-size networks, both included, once the window is full."""

import dataclasses
from functools import partial

import numpy as np

from bench import peer
from bench.common import (
    ACTIONS,
    CPU,
    OBSERVATIONS,
    need,
    within,
)
from bench.plain import PlainPolicy
from cdt_fast.acting.policy import Policy
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.envs.tasks import PAPER_TASKS, old_versions_allowed
from cdt_fast.evaluation.rollout import evaluate
from cdt_fast.method.learner import Learner
from cdt_fast.method.variants import CDT
from cdt_fast.training.units import fit_units

EPISODES = 100
# HalfCheetah never falls, so every policy takes the same number of steps.
TASK = dataclasses.replace(PAPER_TASKS["halfcheetah"], horizon=40)


def _task(rig):
    return (dataclasses.replace(TASK, horizon=2), 1) if rig.rehearsal else (TASK, EPISODES)


def _ours(rig):
    runtime, size = rig.runtime(), rig.architecture(rig.settings())
    weights = Learner(size, rig.settings(), runtime.ops, rig.device).weights()
    scaling = fit_units(rig.data(), None).scaling
    return Policy(PolicyFile("cdt", CDT.networks, None, 10.0, size, scaling, weights), runtime)


def _plain(rig):
    rig.runtime()
    return PlainPolicy(rig.settings(), OBSERVATIONS, ACTIONS, rig.device)


def _act(make, rig):
    policy, observation = make(rig), np.random.default_rng(0).normal(size=OBSERVATIONS)
    for _ in range(rig.settings().context):
        policy.act(observation)
    return lambda: policy.act(observation)


def _plain_evaluation(rig):
    need("mujoco")
    import gymnasium

    policy, (task, episodes) = _plain(rig), _task(rig)
    with old_versions_allowed():
        env = gymnasium.make(task.env_id, max_episode_steps=task.horizon)

    def run():
        for seed in range(episodes):
            observation, done = env.reset(seed=seed)[0], False
            policy.reset()
            while not done:
                observation, _, terminated, truncated, _ = env.step(policy.act(observation))
                done = terminated or truncated

    return within(rig.runtime(), run)


def _our_evaluation(rig):
    need("mujoco")
    return partial(evaluate, _ours(rig), *_task(rig), seed=0)


def groups(rig):
    act = {"plain eager": partial(_act, _plain, rig)}
    act |= {"d3rlpy, policy alone": peer.act} if rig == CPU else {}
    return {
        "one action": act | {"Policy.act": partial(_act, _ours, rig)},
        f"{EPISODES} episodes of {TASK.horizon} steps": {
            "plain loop": partial(_plain_evaluation, rig),
            "side by side": partial(_our_evaluation, rig),
        },
    }
