"""Acting with both networks, once the window is full. They are paper-size unless a group says."""

import dataclasses
from functools import partial
from pathlib import Path

import numpy as np

from bench import peer
from bench.common import (
    ACTIONS,
    CPU,
    OBSERVATIONS,
    need,
    scratch,
    within,
)
from bench.plain import PlainPolicy
from cdt_fast.acting.policy import Policy
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.envs.tasks import PAPER_TASKS, old_versions_allowed
from cdt_fast.evaluation.rollout import evaluate
from cdt_fast.method.learner import Learner
from cdt_fast.method.variants import CDT
from cdt_fast.training.normalisation import fit_normalisation

EPISODES = 100
# HalfCheetah never falls, so every policy takes the same number of steps.
TASK = dataclasses.replace(PAPER_TASKS["halfcheetah"], horizon=40)


def _task(rig):
    return (dataclasses.replace(TASK, horizon=2), 1) if rig.rehearsal else (TASK, EPISODES)


def _ours(rig, preset="paper", backend="auto"):
    settings = rig.settings(preset)
    runtime, size = rig.runtime(backend), rig.architecture(settings)
    weights = Learner(size, settings, runtime.ops, rig.device).weights()
    normalisation = fit_normalisation(rig.data(), None)
    facts = size, normalisation.scaling, weights, size.time_steps, normalisation.observation_ranges
    return Policy(PolicyFile("cdt", CDT.networks, None, 10.0, *facts), runtime)


def _plain(rig):
    rig.runtime()
    return PlainPolicy(rig.settings(), OBSERVATIONS, ACTIONS, rig.device)


def _act(make, rig, *episodes):
    policy, observation = make(rig), np.random.default_rng(0).normal(size=(*episodes, OBSERVATIONS))
    for _ in range(rig.settings().context):
        policy.act(observation)
    return lambda: policy.act(observation)


def _exported(preset):
    need("onnxruntime")
    import onnxruntime

    from cdt_fast.acting.export import export_onnx

    export_onnx(_ours(CPU, preset).contents, path := Path(scratch().name, f"{preset}.onnx"))
    session = onnxruntime.InferenceSession(path)
    feed = {
        x.name: np.zeros(x.shape, np.float64 if x.name == "state" else np.float32)
        for x in session.get_inputs()
    }
    feed["observation"][:] = np.random.default_rng(0).normal(size=OBSERVATIONS)

    def act():
        _, feed["state"] = session.run(["action", "next_state"], feed)

    return act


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


PRESET_GROUPS = {
    f"`Policy.act`, by preset: {preset}": {
        "its export in onnxruntime": partial(_exported, preset),
        "default": partial(_act, partial(_ours, preset=preset), CPU),
    }
    for preset in ("quick", "paper")
} | {
    f"the same for 1,000 observations: {preset}": {
        name: partial(_act, partial(_ours, preset=preset, backend=backend), CPU, 1_000)
        for name, backend in (("the reference back end", "reference"), ("default", "auto"))
    }
    for preset in ("quick", "paper")
}
