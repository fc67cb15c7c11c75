"""Holds the verdict against the truth, for policies of all qualities. See docs/verdict.md.

    python -m bench.verdict [process tank pendulum]
    python -m bench.verdict builtin   # what it says of a clone, on each built-in set

Each policy is trained without the log's held-out steps, judged on those, and played in the task.
"""

import argparse
import json
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

from cdt_fast import TrainConfig, Trainer, evaluate, load_dataset
from cdt_fast.data.builtin import SETS
from cdt_fast.data.holdout import default_share, hold_out, stretch_steps
from cdt_fast.data.stretches import cut, even_cuts
from cdt_fast.envs.process import Process
from cdt_fast.envs.tasks import PAPER_TASKS
from cdt_fast.evaluation.verdict import verdict
from examples import plant_export

SMALL = {"width": 32, "layers": 1, "context": 5, "batch_size": 32, "learning_rate": 3e-3}
# A name, the variant, the quantiles of the episodes' rewards that it trains on, the rewards' sign,
# its size, and the steps at which a policy is taken.
RUNS = [
    ("cdt-v", "cdt-v", (0, 1), 1, {}, (30, 2_000)),
    ("small cdt-v", "cdt-v", (0, 1), 1, SMALL, (5, 10, 20, 40, 80, 160, 600)),
    ("cdt-v, negated", "cdt-v", (0, 1), -1, SMALL, (40, 600)),
    ("cdt", "cdt", (0, 1), 1, SMALL, (100, 250, 600)),
    ("cdt, negated", "cdt", (0, 1), -1, SMALL, (600,)),
    ("dt", "dt", (0, 1), 1, SMALL, (600,)),
    ("bc", "bc", (0, 1), 1, SMALL, (50, 600)),
    ("bc, best quarter", "bc", (0.75, 1), 1, SMALL, (50, 200, 600)),
    ("bc, worst quarter", "bc", (0, 0.25), 1, SMALL, (600,)),
]
TRUE_EPISODES, TRUE_STEPS, PIECE_STEPS = 60, 1_000, 200


def second_half(name):
    """The verdict's settings were chosen on the first, which is the usual built-in set."""
    data = load_dataset(f"builtin:{name}", steps=200_000)
    arrays = {x: getattr(data, x)[100_000:] for x in ("observations", "actions", "rewards")}
    return load_dataset(arrays, episode_steps=min(data.episode_starts[1].item(), 100_000))


def tank(seed):
    with tempfile.TemporaryDirectory() as folder:
        plant_export.write(path := Path(folder, "plant.csv"), plant_export.export(43_200, seed))
        return load_dataset(
            path,
            time_column="timestamp",
            cost_column="cost",
            missing="hold",
            observation_columns=("tank temp", "feed *"),
            action_columns=("steam valve", "booster"),
        )


def task(name, seed):
    """The log, its simulator, and the steps by which a return there is divided."""
    if name == "pendulum":
        return second_half(name), "Pendulum-v1", 200
    log, kind = (tank(seed), plant_export.Tank) if name == "tank" else (second_half(name), Process)
    return log, lambda: gymnasium.wrappers.TimeLimit(kind(), TRUE_STEPS), TRUE_STEPS


def training_log(split, quantiles, sign):
    """In short episodes, so that they differ in their returns."""
    pieces = cut(split, even_cuts(split, TRUE_STEPS, PIECE_STEPS))
    episodes = list(pieces.episodes())
    episodes = [episodes[i] for i in pieces.training_episodes]
    terminated = pieces.terminated[pieces.training_episodes]
    means = np.array([x.rewards.mean() for x in episodes])
    low, high = np.quantile(means, quantiles)
    return [
        {"observations": x.observations, "actions": x.actions, "rewards": sign * x.rewards}
        | {"terminations": fell, "truncations": not fell}
        for x, mean, fell in zip(episodes, means, terminated, strict=True)
        if low <= mean <= high
    ]


def policies(split, seed):
    for i, (name, variant, quantiles, sign, size, taken) in enumerate(RUNS):
        data = training_log(split, quantiles, sign)
        flags = {"variant": variant, "steps": taken[-1], "seed": 100 * seed + i, "holdout": 0}
        trainer = Trainer(TrainConfig(dataset=data, preset="quick", **flags, **size))
        for step in range(1, taken[-1] + 1):
            trainer.step()
            if step in taken:
                yield f"{name}, step {step}", trainer.policy()


def measure(name, seed):
    log, env, steps = task(name, seed)
    share = default_share(log)
    split = hold_out(log, share, stretch_steps(log, share))
    for label, policy in policies(split, seed):
        scores = evaluate(policy, env, TRUE_EPISODES * (3 if name == "pendulum" else 1), seed)
        row = {"task": name, "policy": label, "true": scores["return_mean"] / steps}
        yield row | verdict(policy, log, split)


def survey():
    sets = [(quality, env) for quality in SETS for env in PAPER_TASKS]
    for name, env in (*sets, ("maze", None), ("dosing", None)):
        flags = {"variant": "bc", "steps": 100, "eval_episodes": 0, "holdout": 0.1}
        trainer = Trainer(TrainConfig(dataset=f"builtin:{name}", env=env, **flags, **SMALL))
        for _ in range(100):
            trainer.step()
        facts = verdict(trainer.policy(), trainer.plan.log, trainer.plan.data)
        print(name, env or "", facts["verdict"], facts["verdict_reason"], flush=True)


def summary(rows):
    judged = [x for x in rows if x["verdict"] != "none"]
    true, logged = (np.array([x[key] for x in judged]) for key in ("true", "logged_reward_mean"))
    estimates = np.array([x["estimated_reward_mean"] for x in judged])
    low, high = np.reshape([x["estimated_reward_interval"] for x in judged], (-1, 2)).T
    words = np.array([x["verdict"] for x in judged], object)
    ranks = [x.argsort().argsort() for x in (true, estimates)]
    return {
        "policies": len(rows),
        "refused": len(rows) - len(judged),
        "rank correlation": round(np.corrcoef(ranks)[0, 1].item(), 3) if judged[2:] else None,
        "interval holds the truth": int(((low <= true) & (true <= high)).sum()),
        **{word: int((words == word).sum()) for word in ("better", "worse", "unclear")},
        "wrongly better": int(((words == "better") & (true < logged)).sum()),
        "wrongly worse": int(((words == "worse") & (true > logged)).sum()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=["process", "tank", "pendulum"])
    parser.add_argument("--seed", type=int, default=4, help="0 to 3 chose the settings")
    args = parser.parse_args()
    for name in args.tasks:
        if name == "builtin":
            survey()
            continue
        rows = []
        for row in measure(name, args.seed):
            rows.append(row)
            print(json.dumps(row), flush=True)
        print(json.dumps({"task": name} | summary(rows)), flush=True)
