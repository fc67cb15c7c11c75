"""Score against time: cdt-v beside d3rlpy's IQL and CQL, which come with the `peer` extra.

    python -m bench.peers [ENV ...]

All train on one thread, on the same medium-replay set, and are scored from the same 20 starts. The
clock is the process's own, which on an idle machine is the wall's. It stops during evaluations.
"""

import contextlib
import io
import sys
import time

import numpy as np
import torch

from cdt_fast import TrainConfig, Trainer, evaluate, load_dataset
from cdt_fast.envs.simulators import open_simulator
from cdt_fast.envs.tasks import PAPER_TASKS
from cdt_fast.evaluation.rollout import first_seed

SEED, EPISODES = 0, 20
MULTIPLES = (1, 2.5, 5)  # of our time


def ours(env, data):
    start = time.process_time()
    trainer = Trainer(TrainConfig(env, data, variant="cdt-v", seed=SEED, device="cpu"))
    for _ in range(trainer.settings.steps):
        trainer.step()
    seconds = time.process_time() - start
    return seconds, evaluate(trainer.policy(), env, EPISODES, SEED)["normalized_score"]


def peer_configs(d3rlpy):
    """With the settings of each method's paper for these tasks."""
    scalers = d3rlpy.preprocessing
    shared = {"batch_size": 256, "critic_learning_rate": 3e-4}
    deep = d3rlpy.models.VectorEncoderFactory([256, 256, 256])
    return {
        "IQL": d3rlpy.algos.IQLConfig(
            actor_learning_rate=3e-4,
            expectile=0.7,
            weight_temp=3.0,
            observation_scaler=scalers.StandardObservationScaler(),
            reward_scaler=scalers.ReturnBasedRewardScaler(multiplier=1000.0),
            **shared,
        ),
        "CQL": d3rlpy.algos.CQLConfig(
            actor_learning_rate=1e-4,
            alpha_learning_rate=0.0,
            conservative_weight=5.0,
            actor_encoder_factory=deep,
            critic_encoder_factory=deep,
            observation_scaler=scalers.StandardObservationScaler(),
            **shared,
        ),
    }


def peer_buffer(data, action_space):
    import d3rlpy

    terminals, timeouts = np.zeros((2, len(data.rewards)), bool)
    last = data.episode_starts[1:] - 1
    terminals[last], timeouts[last] = data.terminated, ~data.terminated
    arrays = (np.array(x) for x in (data.observations, data.actions, data.rewards))
    return d3rlpy.dataset.MDPDataset(
        *arrays, terminals=terminals, timeouts=timeouts, action_space=action_space
    )


def peer_curve(name, task, data, our_seconds):
    """(seconds, updates, score) at each of `MULTIPLES`."""
    import d3rlpy
    from d3rlpy.algos.utility import build_scalers_with_transition_picker

    d3rlpy.seed(SEED)
    with contextlib.redirect_stdout(io.StringIO()):
        buffer = peer_buffer(data, d3rlpy.ActionSpace.CONTINUOUS)
        algorithm = peer_configs(d3rlpy)[name].create(device="cpu:0")
        build_scalers_with_transition_picker(algorithm, buffer)
        algorithm.build_with_dataset(buffer)
    spent, updates = 0.0, 0  # its set-up is not counted against it
    for multiple in MULTIPLES:
        start = time.process_time() - spent
        while (spent := time.process_time() - start) < multiple * our_seconds:
            algorithm.update(buffer.sample_transition_batch(algorithm.batch_size))
            updates += 1
        yield spent, updates, _score(algorithm, task)


def _score(algorithm, task):
    running, earned = np.arange(EPISODES), 0.0
    with open_simulator(task, EPISODES, first_seed(SEED)) as simulator:
        observations = simulator.reset(running)
        while len(running):
            observations, rewards, done = simulator.step(algorithm.predict(observations), running)
            running, observations = running[~done], observations[~done]
            earned += rewards.sum()
    return task.normalized_score(earned / EPISODES)


def main(envs):
    torch.set_num_threads(1)
    print("| task | method | seconds | updates | score |\n|---|---|---:|---:|---:|")
    for env in envs or PAPER_TASKS:
        data = load_dataset("builtin:medium-replay", env)
        our_seconds, score = ours(env, data)
        print(f"| {env} | cdt-v | {our_seconds:.0f} | | {score:.1f} |", flush=True)
        for name in ("IQL", "CQL"):
            for seconds, updates, score in peer_curve(name, PAPER_TASKS[env], data, our_seconds):
                print(f"| {env} | {name} | {seconds:.0f} | {updates:,} | {score:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
