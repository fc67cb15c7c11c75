from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.config import TrainConfig

Options = TrainConfig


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
    if summary["variant"] == "dt":
        print("    policy.observe(reward)")
