"""Choose the snapshots of `train_behaviour.py` that ship, and pack them into one file a task.

    python scripts/pack_behaviour.py --env walker2d --snapshots snapshots/walker2d

`medium` is the early snapshot whose return, noise included, is nearest to that of D4RL's medium
set. `replay0` to `replay5` lead up to it at even spacing. `expert` is the best of the late ones.
"""

import json
from pathlib import Path

import numpy as np
import tyro
from cdt_fast.data.builtin.record import record
from safetensors.numpy import load_file, save_file

from cdt_fast.data import builtin
from cdt_fast.data.builtin.behaviour import Behaviour
from cdt_fast.envs.tasks import PAPER_TASKS

D4RL_MEDIUM_RETURNS = {"hopper": 1422, "halfcheetah": 4770, "walker2d": 2852}
REPLAY_SNAPSHOTS = 6


def halved(path: Path) -> dict[str, np.ndarray]:
    """Matrices in float16, which halves the package and is far below the policy's own noise."""
    return {k: v.astype(np.float16) if v.ndim == 2 else v for k, v in load_file(path).items()}


def mean_return(env: str, path: Path, steps: int) -> float:
    episodes = record(PAPER_TASKS[env], Behaviour(halved(path)), steps)
    return float(np.mean([episode.rewards.sum() for episode in episodes if episode.ends[-1]]))


def main(env: str, snapshots: Path) -> None:
    paths, goal = sorted(snapshots.glob("*.safetensors")), D4RL_MEDIUM_RETURNS[env]
    crossing = next(i for i, path in enumerate(paths) if mean_return(env, path, 8_000) > goal)
    near = range(max(crossing - 2, 0), crossing + 3)
    medium = min(near, key=lambda i: abs(mean_return(env, paths[i], 50_000) - goal))
    late = paths[: len(paths) // 2 : -8]
    chosen = {f"replay{i}": paths[i * medium // REPLAY_SNAPSHOTS] for i in range(REPLAY_SNAPSHOTS)}
    chosen["medium"] = paths[medium]
    chosen["expert"] = max(late, key=lambda path: mean_return(env, path, 20_000))

    arrays, facts = {}, {}
    for name, path in chosen.items():
        arrays |= {f"{name}.{key}": array for key, array in halved(path).items()}
        facts[name] = {"ppo_steps": int(path.stem), "return": round(mean_return(env, path, 30_000))}
        print(name, facts[name])
    out = Path(builtin.__file__).with_name(f"{env}.safetensors")
    save_file(arrays, out, metadata={"snapshots": json.dumps(facts)})


if __name__ == "__main__":
    tyro.cli(main)
