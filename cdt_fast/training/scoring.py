"""A stored policy's scores in a task, from Python."""

import copy

from cdt_fast.acting.policy import Policy
from cdt_fast.config import Env, within_limits
from cdt_fast.config.limits import checked
from cdt_fast.engine import memory
from cdt_fast.evaluation import rollout
from cdt_fast.training.task_choice import task_of_policy


def evaluate(
    policy: Policy,
    env: Env | None = None,
    episodes: int = 100,
    seed: int = 0,
    target_return: float | None = None,
) -> dict[str, float | None]:
    """As `cdt-fast evaluate` does. `env` may also be a function that makes an environment."""
    episodes, seed = within_limits("episodes", episodes), within_limits("seed", seed)
    task = task_of_policy("the policy", policy.contents, checked("env", str | None, env))
    needed = memory.acting_bytes(policy.contents.size, episodes, policy.runtime)
    memory.check_fits(needed, policy.runtime.device, "Lower episodes.")
    return rollout.evaluate(copy.copy(policy), task, episodes, seed, target_return)
