from dataclasses import dataclass

from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.config import TrainConfig
from cdt_fast.method.declaration import reward_sources
from cdt_fast.method.variants import VariantName


@dataclass(frozen=True)
class Options(TrainConfig):
    """Train a policy. A setting left at None comes from the preset, the task or the data."""

    variant: VariantName = TrainConfig.variant
    """The method, or a baseline."""


def run(config: TrainConfig) -> None:
    from cdt_fast.training.trainer import Trainer

    with ConsoleReporter() as reporter:
        trainer = Trainer(config, reporter)
        summary = trainer.fit()

    out = summary["out"]
    if summary["threshold_met"] is False:
        print(
            f"The action error never fell to its threshold of "
            f"{trainer.settings.action_error_threshold:.3g}, so α only rose and the policy mostly "
            "imitates. Train longer, or raise --action-error-threshold."
        )
    plots = "curves.png and heldout.png" if "heldout_reward_error" in summary else "curves.png"
    print(f"Done: {summary['steps']:,} steps. {out} has policy.safetensors, {plots}. To act:\n")
    print("    from cdt_fast import Policy")
    print(f"    policy = Policy.load({out!r})")
    print("    policy.reset()")
    print("    action = policy.act(observation)")
    if reward_sources(trainer.plan.variant.networks)[0] == "true":
        print("    policy.observe(reward)")
