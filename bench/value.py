"""The scores in docs/value.md, at the `quick` preset, on one thread.

    python -m bench.value [--methods cdt-v bc bc-top] [--sets hopper:medium process] [--seeds 0 1 2]

`bc-top` clones the tenth of the episodes with the best returns.
"""

import argparse
import itertools
import time

import numpy as np
import torch

from cdt_fast import TrainConfig, Trainer, evaluate, load_dataset
from cdt_fast.data.builtin import SETS
from cdt_fast.data.builtin.process import OPERATORS
from cdt_fast.envs.process import Process
from cdt_fast.envs.tasks import PAPER_TASKS

NINE = [f"{env}:{quality}" for quality in SETS for env in PAPER_TASKS]
SMALL = {"pendulum": "return_mean", "maze": "success_rate", "process": None}
UNBROKEN_STEPS = 20_000


def best_tenth(data):
    best = np.argsort(-data.episode_returns)[: max(len(data.episode_returns) // 10, 1)]
    spans = (slice(*data.episode_starts[i : i + 2]) for i in np.sort(best))
    names = "observations", "actions", "rewards"
    return [{name: getattr(data, name)[span] for name in names} for span in spans]


def process_cost(act, seed):
    """The mean cost of a step, with no reset. One seed gives all controllers the same upsets."""
    env, cost = Process(), 0.0
    observation, _ = env.reset(seed=seed)
    for _ in range(UNBROKEN_STEPS):
        observation, reward, *_ = env.step(act(observation))
        cost -= reward
    return cost / UNBROKEN_STEPS


def trained(**flags):
    """With no evaluations on the way, and no files."""
    trainer = Trainer(TrainConfig(**flags, device="cpu"))
    for _ in range(trainer.settings.steps):
        trainer.step()
    return trainer


def mean_and_deviation(scores, digits=1):
    return (
        f"{np.mean(scores):.{digits}f} ± {np.std(scores, ddof=min(len(scores) - 1, 1)):.{digits}f}"
    )


def score(name, method, seed, precision="auto"):
    if method in OPERATORS:
        rng = np.random.default_rng(seed)
        return process_cost(lambda x: OPERATORS[method].act(x, rng), seed)
    env, _, quality = name.rpartition(":")
    data = load_dataset(f"builtin:{quality}", env or None)
    config = {"env": data.describe()["env"], "dataset": data, "variant": method}
    if method == "bc-top":
        config |= {"dataset": best_tenth(data), "variant": "bc"}
    trainer = trained(**config, seed=seed, precision=precision)
    if name == "process":
        return process_cost(trainer.policy().act, seed)
    episodes = 100 if name in SMALL else trainer.settings.eval_episodes
    return evaluate(trainer.policy(), None, episodes, seed)[SMALL.get(name, "normalized_score")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", default=["cdt-v", "cdt", "bc", "bc-top"])
    parser.add_argument("--sets", nargs="+", default=[*NINE, *SMALL], choices=[*NINE, *SMALL])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| set | method | mean ± deviation | seeds | seconds a run |\n|---|---|---:|---|---:|")
    for name in args.sets:
        for method in itertools.chain(args.methods, OPERATORS if name == "process" else ()):
            start = time.process_time()
            scores = [score(name, method, seed, args.precision) for seed in args.seeds]
            seconds = (time.process_time() - start) / len(scores)
            each = " ".join(f"{x:.4g}" for x in scores)
            cells = (
                name,
                method,
                mean_and_deviation(scores, 3 if name == "process" else 1),
                each,
                f"{seconds:.0f}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
