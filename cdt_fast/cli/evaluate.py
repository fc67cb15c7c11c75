import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.cli.flags import given_flags
from cdt_fast.cli.imports import import_torch, skip_envpools_other_tasks
from cdt_fast.cli.outputs import output_path
from cdt_fast.config import Layout, RewardSource, flag, within_limits
from cdt_fast.errors import InputError

if TYPE_CHECKING:
    from cdt_fast.acting.policy import Policy

NEED_A_TASK = ("episodes", "seed", "plot", "video")


@dataclass(frozen=True)
class Options:
    """Run a trained policy in its task, or judge it from logs."""

    run: tyro.conf.Positional[str]
    """A run's folder, or a policy.safetensors file."""
    layout: Annotated[Layout, tyro.conf.OmitArgPrefixes]
    dataset: tuple[str, ...] = ()
    """Logs that judge the policy, with no simulator. The run's own column flags are the default."""
    env: str | None = None
    """Another task than the run's. With --dataset, the policy is also played in it."""
    episodes: int = 100
    """How many for each target, side by side."""
    target_return: float | None = None
    """Another target than the run's."""
    target_returns: tuple[float, ...] = ()
    """Several targets, each from the same starts. Plots earned against asked."""
    reward_source: RewardSource | None = None
    """What the return-to-go falls by. By default the reward model; for dt, the true reward."""
    plot: str | None = None
    """The .png file for that plot. With several targets, targets.png beside the policy."""
    video: str | None = None
    """An .mp4 or .gif file, for one episode at the first target."""
    seed: int = 0
    """Decides the episodes' starts."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    json: bool = False
    """Print one JSON object."""


def parse(args: list[str], prog: str) -> tuple[Options, dict[str, Any]]:
    """Also gives the column flags that were typed: even a default overrides the run's own."""
    options = tyro.cli(Options, args=args, prog=prog)
    given = given_flags(options, args)
    layout = {name: given[name] for name in options.layout.layout() if name in given}
    if not options.dataset and (layout or "dataset" in given):
        raise InputError("name the logs with --dataset, which the column flags are for.")
    if options.dataset and options.target_returns:
        raise InputError("--dataset judges one target at a time. Give --target-return.")
    if options.dataset and not options.env and (idle := [x for x in NEED_A_TASK if x in given]):
        raise InputError(f"{flag(idle[0])} is for a simulator. With --dataset, it needs --env.")
    return options, layout


def run(parsed: tuple[Options, dict[str, Any]]) -> None:
    options, layout = parsed
    import_torch()
    skip_envpools_other_tasks(options.env)
    from cdt_fast.acting.policy import Policy

    for name in ("episodes", "seed"):
        within_limits(name, getattr(options, name))
    policy = Policy.load(options.run, options.device, reward_source=options.reward_source)
    facts: dict[str, Any] = {
        "runtime": policy.runtime.describe(),
        "reward_source": policy.reward_source,
    }
    facts |= {"steps_trained": policy.steps_trained, "steps_planned": policy.steps_planned}
    if not options.json and (note := policy.contents.training_note()):
        print(note)
    if options.env or not options.dataset:
        facts |= _played(options, policy)
    if options.dataset:
        facts |= _judged(options, layout, policy)
    if options.json:
        print(json.dumps(facts))


def _judged(options: Options, layout: dict[str, Any], policy: "Policy") -> dict[str, Any]:
    from cdt_fast.evaluation.verdict import describe_verdict
    from cdt_fast.training.judging import judge_on

    run, target = Path(options.run), next(iter(_targets(options)), None)
    with ConsoleReporter(stdout_is_json=options.json) as reporter:
        facts = judge_on(policy, run, options.dataset, layout, target, options.env, reporter)
    if not options.json:
        print(describe_verdict(facts))
    return facts


def _played(options: Options, policy: "Policy") -> dict[str, Any]:
    from cdt_fast.engine import memory
    from cdt_fast.envs.simulators import simulator_name
    from cdt_fast.evaluation.rollout import describe_scores, evaluate
    from cdt_fast.evaluation.video import record_video
    from cdt_fast.runs.plots import plot_targets
    from cdt_fast.training.task_choice import task_of_policy

    episodes, seed = options.episodes, options.seed
    task = task_of_policy(options.run, policy.contents, options.env)
    needed = memory.acting_bytes(policy.contents.size, episodes, policy.runtime)
    memory.check_fits(needed, policy.runtime.device, "Lower --episodes.")
    targets: list[float | None] = [*_targets(options)] or [policy.target_return]
    video = options.video and output_path("--video", options.video, ".mp4", ".gif")
    plot = options.plot and output_path("--plot", options.plot, ".png")
    if plot and policy.target_return is None:
        raise InputError(
            f"--plot draws earned against asked, and a {policy.variant} policy takes no target."
        )
    if not plot and len(targets) > 1:
        home = Path(options.run).expanduser()
        plot = (home if home.is_dir() else home.parent) / "targets.png"

    def say(text: str) -> None:
        if not options.json:
            print(text, flush=True)

    simulator, runtime = simulator_name(task), policy.runtime.describe()
    say(f"{runtime} | {task.env_id} with {simulator} | reward source {policy.reward_source}")
    results = []
    for target in targets:
        results.append(evaluate(policy, task, episodes, seed, target))
        asked = "" if target is None else f"target return {target:.6g}, "
        say(f"{asked}{episodes} episodes: {describe_scores(results[-1])}")
    facts: dict[str, Any] = {"env": task.env_id, "simulator": simulator, "episodes": episodes}
    facts |= {**results[0], "targets": results}
    if plot:
        plot_targets(plot, results, f"{task.env_id}, reward source {policy.reward_source}")
        facts["plot"] = str(plot)
        say(f"The plot is {plot}.")
    if video:
        earned = record_video(policy, task, seed, targets[0], video)
        facts |= {"video": str(video), "video_return": earned}
        say(f"The video is {video}: one episode in Gymnasium, with a return of {earned:.5g}.")
    return facts


def _targets(options: Options) -> list[float]:
    if options.target_return is not None and options.target_returns:
        raise InputError("give --target-return or --target-returns, not both.")
    asked = options.target_returns if options.target_return is None else [options.target_return]
    return [within_limits("target_return", target, whole=False) for target in asked]
