"""`--init` on a short log of a changed plant, beside the old policy and a fresh one.

    python -m bench.next_month [SEED ...]

Each seed has logs of its own. Prints the mean cost of a step in the changed tank.
"""

import sys
import tempfile
from pathlib import Path

import gymnasium

from cdt_fast import Policy, TrainConfig, Trainer, evaluate
from examples import plant_export

OLD_ROWS, NEW_ROWS, NEW_STEPS = 43_200, 3_000, 300
LAYOUT = {
    "time_column": "timestamp",
    "cost_column": "cost",
    "missing": "hold",
    "observation_columns": ("tank temp", "feed *"),
    "action_columns": ("steam valve", "booster"),
}


def cost(policy):
    def changed():
        return gymnasium.wrappers.TimeLimit(plant_export.Tank(changed=True), 1_000)

    scores = evaluate(policy, changed, episodes=20)
    return -scores["return_mean"] / scores["length_mean"]


def compare(seed, folder):
    def trained(name, log, **flags):
        flags |= {"variant": "cdt-v", "seed": seed, "out": folder / name, "device": "cpu"}
        Trainer(TrainConfig(dataset=folder / log, **flags, **LAYOUT)).fit()
        return cost(Policy.load(folder / name))

    plant_export.write(folder / "old.csv", plant_export.export(OLD_ROWS, 2 * seed))
    plant_export.write(folder / "new.csv", plant_export.export(NEW_ROWS, 2 * seed + 1, True))
    return (
        trained("old", "old.csv"),
        trained("fresh", "new.csv", steps=NEW_STEPS),
        trained("init", "new.csv", steps=NEW_STEPS, init=folder / "old"),
    )


if __name__ == "__main__":
    print("| seed | the old policy | a fresh one | with --init |\n|---:|---:|---:|---:|")
    for seed in map(int, sys.argv[1:] or "012"):
        with tempfile.TemporaryDirectory() as folder:
            costs = " | ".join(f"{x:.3f}" for x in compare(seed, Path(folder)))
        print(f"| {seed} | {costs} |", flush=True)
