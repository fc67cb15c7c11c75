import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from cdt_fast.cli.outputs import output_path
from cdt_fast.config import RewardSource, within_limits
from cdt_fast.errors import InputError


@dataclass(frozen=True)
class Options:
    """Run a trained policy in its task."""

    run: tyro.conf.Positional[str]
    """A run's folder, or a policy.safetensors file."""
    env: str | None = None
    """Another task than the run's."""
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


def run(options: Options) -> None:
    from cdt_fast.acting.policy import Policy
    from cdt_fast.engine import memory
    from cdt_fast.envs.simulators import simulator_name
    from cdt_fast.evaluation.rollout import describe_scores, evaluate
    from cdt_fast.evaluation.video import record_video
    from cdt_fast.runs.plots import plot_targets
    from cdt_fast.training.matching import task_of_policy

    episodes, seed = (within_limits(name, getattr(options, name)) for name in ("episodes", "seed"))
    policy = Policy.load(options.run, options.device, reward_source=options.reward_source)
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
    if note := policy.contents.training_note():
        say(note)
    results = []
    for target in targets:
        results.append(evaluate(policy, task, episodes, seed, target))
        asked = "" if target is None else f"target return {target:.6g}, "
        say(f"{asked}{episodes} episodes: {describe_scores(results[-1])}")
    facts = {"env": task.env_id, "simulator": simulator, "runtime": runtime, "episodes": episodes}
    facts |= {"reward_source": policy.reward_source, **results[0], "targets": results}
    facts |= {"steps_trained": policy.steps_trained, "steps_planned": policy.steps_planned}
    if plot:
        plot_targets(plot, results, f"{task.env_id}, reward source {policy.reward_source}")
        facts["plot"] = str(plot)
        say(f"The plot is {plot}.")
    if video:
        earned = record_video(policy, task, seed, targets[0], video)
        facts |= {"video": str(video), "video_return": earned}
        say(f"The video is {video}: one episode in Gymnasium, with a return of {earned:.5g}.")
    if options.json:
        print(json.dumps(facts))


def _targets(options: Options) -> list[float]:
    if options.target_return is not None and options.target_returns:
        raise InputError("give --target-return or --target-returns, not both.")
    asked = options.target_returns if options.target_return is None else [options.target_return]
    return [within_limits("target_return", target, whole=False) for target in asked]
