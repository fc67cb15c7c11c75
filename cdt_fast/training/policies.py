"""From a run's state to a policy that is fit to be saved."""

from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.engine import host
from cdt_fast.engine.engine import Engine, Snapshot, steps_in
from cdt_fast.errors import TrainingError
from cdt_fast.evaluation.validation import overflows
from cdt_fast.method.declaration import acting_networks
from cdt_fast.method.networks import weight_shapes
from cdt_fast.training.plan import Plan
from cdt_fast.training.reward_refit import with_unbiased_rewards


class Policies:
    def __init__(self, plan: Plan, engine: Engine) -> None:
        self._plan, self._engine = plan, engine
        self.runtime = plan.runtime.for_evaluation()
        self._refitted: PolicyFile | None = None

    def sound_state(self) -> Snapshot:
        """The state now, unless it has diverged: a loss shows a bad update only one step later."""
        for role, optimizer in self._engine.learner.optimizers.items():
            if not optimizer.state.values.square().sum().isfinite():
                raise self.diverged(f"the {role} network's weights overflowed")
        state = self._engine.snapshot()
        if steps_in(state) and overflows(self._as_trained(state), self._plan.data, self.runtime):
            raise self.diverged("the networks' outputs overflowed")
        return state

    def diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"training diverged: {what} by step {self._engine.steps_done:,}. The last checkpoint "
            "is intact. Start a run with a lower --learning-rate."
        )

    def deployable(self, state: Snapshot) -> PolicyFile:
        plan, contents, refitted = self._plan, self._as_trained(state), self._refitted
        if not (plan.refits_rewards and contents.steps_trained):
            return contents
        if refitted is None or refitted.steps_trained != contents.steps_trained:
            with host.own_modes(plan.threads):
                refitted = with_unbiased_rewards(contents, plan.data, plan.settings, self.runtime)
            self._refitted = refitted
        return refitted

    def _as_trained(self, state: Snapshot) -> PolicyFile:
        plan, networks = self._plan, acting_networks(self._plan.variant.networks)
        names = [
            f"{role}.{x}" for role in networks for x in weight_shapes(plan.size, networks[role])
        ]
        return PolicyFile(
            plan.variant.name,
            networks,
            plan.env_id,
            plan.target_return,
            plan.size,
            plan.normalisation.scaling,
            {name: state[name] for name in names},
            horizon=plan.task.horizon if plan.task else 0,
            reference_returns=plan.task.reference_returns if plan.task else None,
            longest_episode=plan.log.describe()["length_max"],
            steps_trained=steps_in(state),
            steps_planned=plan.settings.steps,
            observation_ranges=plan.normalisation.observation_ranges,
        )
