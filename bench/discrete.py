"""Returns with discrete actions, beside d3rlpy's discrete CQL and DT from the `peer` extra.

    python -m bench.discrete [--logs cartpole cartpole-random] [--seeds 0 1 2] [--no-peers]

All train on one thread, and are scored from the same 20 starts. A peer gets five times as long as
cdt-v took, by the process's own clock. A `-random` log has no action that is not random.
"""

import argparse
import contextlib
import io
import time

import numpy as np
import torch

from bench.peers import EPISODES, MULTIPLES, peer_buffer
from bench.value import best_tenth, mean_and_deviation, trained
from cdt_fast import evaluate, load_dataset
from cdt_fast.data.builtin.exploration import explore
from cdt_fast.data.cache import temporary_store
from cdt_fast.envs.simulators import open_simulator
from cdt_fast.envs.tasks import find_task
from cdt_fast.evaluation.rollout import first_seed

TASKS = {"cartpole": "CartPole-v1", "acrobot": "Acrobot-v1"}
LOGS = [*TASKS, *(f"{name}-random" for name in TASKS)]
OURS, PEERS = ("cdt-v", "cdt", "bc"), ("CQL", "DT")


def load(log):
    name, _, is_random = log.partition("-")
    data = load_dataset(f"builtin:{name}")
    if is_random:
        chunks = explore(TASKS[name], None, len(data.rewards), epsilon=1)
        data = temporary_store(log, chunks, {}, None)
    return data, find_task(TASKS[name])


def ours(variant, data, task, seed):
    """Its return, and the seconds that it trained for."""
    start = time.process_time()
    trainer = trained(dataset=data, env=task.env_id, variant=variant, seed=seed)
    seconds = time.process_time() - start
    return evaluate(trainer.policy(), None, EPISODES, seed)["return_mean"], seconds


def peer(name, data, task, seed, seconds):
    """d3rlpy's defaults, but with our scaling, and for DT with `quick`'s sizes and rate."""
    import d3rlpy

    d3rlpy.seed(seed)
    algos, scaler = d3rlpy.algos, d3rlpy.preprocessing.StandardObservationScaler()
    with contextlib.redirect_stdout(io.StringIO()):
        buffer = peer_buffer(data, d3rlpy.ActionSpace.DISCRETE)
        if name == "CQL":
            config = algos.DiscreteCQLConfig(
                batch_size=256, learning_rate=3e-4, target_update_interval=100,
                observation_scaler=scaler,
            )  # fmt: skip
            algorithm = config.create(device="cpu:0")
            algos.utility.build_scalers_with_transition_picker(algorithm, buffer)
        else:
            config = algos.DiscreteDecisionTransformerConfig(
                batch_size=64, context_size=10, num_heads=1, num_layers=2, learning_rate=1e-3,
                max_timestep=task.horizon, observation_scaler=scaler,
                reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(0.01),
                position_encoding_type=d3rlpy.PositionEncodingType.SIMPLE,
            )  # fmt: skip
            algorithm = config.create(device="cpu:0")
            algos.utility.build_scalers_with_trajectory_slicer(algorithm, buffer)
        algorithm.build_with_dataset(buffer)
    end = time.process_time() + seconds  # its set-up is not counted against it
    while time.process_time() < end:
        if name == "CQL":
            algorithm.update(buffer.sample_transition_batch(config.batch_size))
        else:
            algorithm.update(buffer.sample_trajectory_batch(config.batch_size, config.context_size))
    return _peer_return(algorithm, name, task, seed, data.episode_returns.max())


def _peer_return(algorithm, name, task, seed, target):
    """DT is asked for the log's best return, as ours are, and gives its likeliest action."""
    import d3rlpy

    earned = 0.0
    with open_simulator(task, EPISODES, first_seed(seed)) as simulator:
        for copy in np.arange(EPISODES)[:, None]:
            observations, rewards, done = simulator.reset(copy).astype(np.float32), [0.0], [False]
            if name == "DT":
                greedy = d3rlpy.algos.GreedyTransformerActionSampler()
                actor = algorithm.as_stateful_wrapper(float(target), greedy)
            while not done[0]:
                if name == "DT":
                    actions = np.array([actor.predict(observations[0], float(rewards[0]))])
                else:
                    actions = algorithm.predict(observations)
                observations, rewards, done = simulator.step(actions, copy)
                earned += rewards[0]
    return earned / EPISODES


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", nargs="+", default=LOGS, choices=LOGS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    peers = () if args.no_peers else PEERS
    titles = "log", "its mean", "its best tenth", *OURS, *peers, "cdt-v's seconds"
    print(f"| {' | '.join(titles)} |\n|---|{'---:|' * (len(titles) - 1)}")
    for log in args.logs:
        data, task = load(log)
        runs = np.array([[ours(x, data, task, seed) for seed in args.seeds] for x in OURS])
        seconds, returns = runs[0, :, 1].mean(), list(runs[..., 0])
        for name in peers:
            returns.append([peer(name, data, task, x, MULTIPLES[-1] * seconds) for x in args.seeds])
        best = np.mean([x["rewards"].sum() for x in best_tenth(data)])
        cells = f"{data.episode_returns.mean():.0f}", f"{best:.0f}"
        cells += (*(mean_and_deviation(x, 0) for x in returns), f"{seconds:.0f}")
        print(f"| {log} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
