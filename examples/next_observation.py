"""A variant of your own: CDT whose policy also learns to predict the next observation.

python examples/next_observation.py [DATASET]
"""

import sys

from torch import nn

from cdt_fast import CDT, TrainConfig, Trainer


class NextObservation(CDT):
    name = "cdt-next"
    metrics = CDT.metrics | {"next_error": "Next observation"}

    def modules(self, size):
        # Under "policy.", so that it moves with the policy's optimiser.
        layers = nn.Linear(size.width, 64), nn.GELU(), nn.Linear(64, size.observation_dim)
        return {"policy.next": nn.Sequential(*layers)}

    def step(self, learner, batch):
        policy, reward, fixed = learner["policy"], learner["reward"], learner.frozen("reward")
        hidden = policy(batch)  # [windows, steps, width], from the fast trunk
        proposed, error = learner.action_error(hidden, policy.head, batch)

        both = reward(batch, batch.actions, proposed.detach())
        squared, hinge = learner.reward_loss(both, reward.head, batch)
        learner.descend("reward", squared + hinge)

        # The new head and its loss, in ordinary PyTorch. A window's last step has no next one.
        guess = learner["policy.next"](hidden)
        miss = (guess - batch.observations.roll(-1, 1)).square().mean(-1)
        next_error = learner.mean(miss, batch._replace(lengths=batch.lengths - 1))

        estimate = learner.mean_reward(fixed(batch, proposed), fixed.head, batch)
        learner.descend("policy", learner.alpha * error - estimate + 0.5 * next_error)
        learner.update_alpha(error)
        return {
            "action_error": error,
            "reward_loss": squared,
            "hinge": hinge,
            "next_error": next_error,
        }


if __name__ == "__main__":
    dataset = sys.argv[1] if sys.argv[1:] else "builtin:dosing"
    summary = Trainer(TrainConfig(dataset=dataset, variant=NextObservation(), steps=300)).fit()
    print(f"next_error {summary['next_error']:.3g}; the run is in {summary['out']}")
