from dataclasses import dataclass
from pathlib import Path

import tyro

from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.cli.flags import given_flags
from cdt_fast.cli.imports import import_torch, skip_envpools_other_tasks
from cdt_fast.config import Layout, TrainConfig
from cdt_fast.config.run import Critic, Essentials, Machine, Model, Monitoring, Optimiser, Start
from cdt_fast.method.declaration import reward_sources
from cdt_fast.method.variants import VariantName


@dataclass(frozen=True)
class _Named(Essentials):
    variant: VariantName | None = None
    """cdt by default, or that of --init. cdt-v improves on the log."""


@dataclass(frozen=True)
class _Config(_Named, TrainConfig):
    """What a file may hold, when no Python is there to give a variant of its own."""


@dataclass(frozen=True)
class _Start(Start):
    """What a run starts from."""

    config: str | None = None
    """A TOML file of these flags, or a run's config.json to repeat it. Flags override it."""


@dataclass(frozen=True, kw_only=True)
class Options(_Named):
    """Train a policy. Most runs need only the first five flags."""

    start: _Start
    data: Layout
    model: Model
    optimiser: Optimiser
    critic: Critic
    monitoring: Monitoring
    machine: Machine


def parse(args: list[str], prog: str) -> TrainConfig:
    """A switch also has its --no- form here, which overrides a file."""
    options = tyro.cli(Options, args=args, prog=prog, config=(tyro.conf.OmitArgPrefixes,))
    given = given_flags(options, args)
    file = given.pop("config", None)
    return TrainConfig(**given) if file is None else _Config.from_file(file, **given)


def run(config: TrainConfig) -> None:
    import_torch()
    skip_envpools_other_tasks(config.env)
    from cdt_fast.evaluation.verdict import describe_verdict
    from cdt_fast.runs.folder import BEST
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
    if (best := Path(out, BEST)).exists() and summary["best_step"] != summary["steps"]:
        print(
            f"The best evaluation was {summary['best_return_mean']:.5g}, at step "
            f"{summary['best_step']:,}. That policy is {best}; the last one is the result."
        )
    plots = "curves.png and heldout.png" if "heldout_reward_error" in summary else "curves.png"
    print(f"Done: {summary['steps']:,} steps. {out} has policy.safetensors, {plots}. To act:\n")
    print("    from cdt_fast import Policy")
    print(f"    policy = Policy.load({out!r})")
    print("    policy.reset()")
    print("    action = policy.act(observation)")
    if reward_sources(trainer.plan.variant.networks)[0] == "true":
        print("    policy.observe(reward)")
    if "verdict" in summary:
        print(f"\n{describe_verdict(summary)}")
