"""Writes a CSV like a machine's log: a pendulum, swung up by controllers of mixed skill.

python examples/pendulum_logs.py logs.csv
"""

import csv
import sys
from pathlib import Path

import gymnasium
import numpy as np

EPISODES = 500


def torque(cos: float, sin: float, speed: float) -> float:
    """Pumps in energy until the pendulum is near the top, then holds it there."""
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    return np.sign(speed) * missing_energy


def main(path: Path) -> None:
    env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(0)
    with path.open("w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["batch", "cos", "sin", "speed", "torque", "score"])
        for batch in range(EPISODES):
            observation, _ = env.reset(seed=1_000_000 + batch)
            noise, done = rng.uniform(0.1, 1.5), False
            while not done:
                action = np.clip(np.clip(torque(*observation), -2, 2) + rng.normal(0, noise), -2, 2)
                following, reward, _, done, _ = env.step(np.array([action], np.float32))
                log.writerow([batch, *observation, f"{action:.5f}", f"{reward:.5f}"])
                observation = following


if __name__ == "__main__":
    main(Path(sys.argv[1]))
