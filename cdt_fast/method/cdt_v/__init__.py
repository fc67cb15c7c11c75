"""`cdt-v`: weighted cloning, with each action moved up a critic's advantage. See docs/value.md.

`fitting.py` fits the critic to `targets.py`, and `critic.py` is what the step asks of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cdt_fast.method.declaration import PLAIN_POLICY, POLICY_METRICS, Variant

if TYPE_CHECKING:
    from cdt_fast.method.learner import Learner
    from cdt_fast.method.terms import Metrics
    from cdt_fast.ops.interface import Batch


class CDTV(Variant):
    """CDT with a long-run value in place of the next reward. It needs no target and no clock."""

    name = "cdt-v"
    networks = {"policy": PLAIN_POLICY}
    metrics = POLICY_METRICS
    valued = timeless = True
    # A step has one pass to CDT's three, so twice the steps still take less time.
    presets = {"quick": {"steps": 4_000, "learning_rate": 3e-3, "eval_every": 1_000}}
    baselines = ("bc", "cdt")

    def step(self, learner: Learner, batch: Batch) -> Metrics:
        policy = learner["policy"]
        hidden = policy(batch)
        proposed, error = learner.action_error(hidden.detach(), policy.head, batch)
        targets = learner.critic.targets(batch, proposed)
        _, miss = learner.action_error(hidden, policy.head, batch._replace(actions=targets))
        learner.descend("policy", miss)
        return {"action_error": error}
