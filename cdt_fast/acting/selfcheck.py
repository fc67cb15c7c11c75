"""The self-check's part for acting, which has kernels and a graph of its own."""

import numpy as np

from cdt_fast.acting.actor import Actor
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.engine.selfcheck import fail, shake, tolerance
from cdt_fast.method.declaration import acting_networks
from cdt_fast.method.learner import Learner

EPISODES = 16
ANSWERS = {"policy": "actions", "reward": "rewards"}


def check_acting(engine: Engine) -> None:
    """While the window fills, once it is full, and replayed on new windows with fewer episodes."""
    size, runtime, plain = engine.learner.size, engine.runtime, choose_runtime("cpu", "reference")
    learner = Learner(size, engine.learner.settings, plain.ops, plain.device)
    shake(learner)
    networks = acting_networks(learner.variant.networks)
    actors = [Actor(size, networks, learner.weights(), where) for where in (runtime, plain)]
    rng, row = np.random.default_rng(0), 1 + size.observation_dim + size.action_dim
    for count, steps in ((EPISODES, 1), (EPISODES, size.context), (EPISODES - 1, size.context)):
        window = rng.standard_normal((count, size.context, row), np.float32)
        first_step = int(rng.integers(size.time_steps))
        for role in networks:
            got, wanted = (actor(role, window, steps, first_step) for actor in actors)
            # Both are scaled to about 1, though a few of them may happen to lie near 0.
            error = np.sqrt(np.mean(np.square(got - wanted)) / max(np.mean(np.square(wanted)), 1))
            if not error <= tolerance(size, runtime.precision):
                fail("acting", f"its {ANSWERS[role]} are off by {error:.1e} from the reference")
