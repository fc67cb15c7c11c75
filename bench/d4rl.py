"""Scores on a folder of D4RL's files, or of parts of them, at the `quick` preset, on one thread.

    python -m bench.d4rl FOLDER [--variants bc dt cdt cdt-v] [--seeds 0 1 2]

A file's name begins with its task, as in walker2d-medium.npz or hopper_medium_replay-v2.hdf5.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch

from bench.value import mean_and_deviation, trained
from cdt_fast import evaluate, load_dataset
from cdt_fast.envs.tasks import PAPER_TASKS


def score(data, env, variant, seed, steps=None):
    trainer = trained(dataset=data, env=env, variant=variant, seed=seed, steps=steps)
    episodes = trainer.settings.eval_episodes
    return evaluate(trainer.policy(), env, episodes, seed)["normalized_score"]


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variants", nargs="+", default=["bc", "dt", "cdt", "cdt-v"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="by default each variant's own")
    args = parser.parse_args(args)
    tasks = {path: re.split("[-_.]", path.name)[0] for path in sorted(args.folder.glob("*.*"))}
    tasks = {path: env for path, env in tasks.items() if env in PAPER_TASKS}
    if not tasks:
        parser.error(f"no file in {args.folder} begins with {', '.join(PAPER_TASKS)}")

    def line(*cells):
        print(f"| {' | '.join(cells)} |", flush=True)

    line("file", "steps", "the data", *(f"`{name}`" for name in args.variants))
    line("---", *["---:"] * (2 + len(args.variants)))
    logged, scores = [], []
    for path, env in tasks.items():
        data = load_dataset(path)
        logged.append(PAPER_TASKS[env].normalized_score(data.episode_returns.mean()))
        scores.append(
            [[score(data, env, x, seed, args.steps) for seed in args.seeds] for x in args.variants]
        )
        cells = map(mean_and_deviation, scores[-1])
        line(path.stem, f"{len(data.rewards):,}", f"{logged[-1]:.1f}", *cells)
    line("mean", "", f"{np.mean(logged):.1f}", *map(mean_and_deviation, np.mean(scores, 0)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
