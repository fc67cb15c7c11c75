"""The loop: step, log, evaluate, save."""

import math
import shlex
import time
from pathlib import Path
from typing import Any

from cdt_fast import host, memory, resuming
from cdt_fast.config import TrainConfig
from cdt_fast.data.store import Dataset
from cdt_fast.engine import Engine
from cdt_fast.envs.rollout import describe_scores, evaluate
from cdt_fast.errors import TrainingError
from cdt_fast.evidence import Evidence, describe_evidence, gather_evidence
from cdt_fast.interrupts import Interrupted, Interrupts
from cdt_fast.ops.runtime import choose_runtime
from cdt_fast.plan import Plan, package_versions
from cdt_fast.policy import Policy
from cdt_fast.readout import with_unbiased_rewards
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import folder, policy_file
from cdt_fast.runs.plots import plot_curves, plot_estimates
from cdt_fast.runs.summary import summarize
from cdt_fast.selfcheck import self_check


class Trainer:
    @host.own_modes()
    def __init__(
        self, config: TrainConfig, reporter: Reporter = SILENT, data: Dataset | None = None
    ) -> None:
        """Readies the step, and loads the data unless it is given. Only `fit` writes files."""
        self.config, self.reporter = config, reporter
        self.out = None if config.out is None else Path(config.out).expanduser()
        if self.out is not None:
            (folder.check_resumable if config.resume else folder.check_unused)(self.out)
        saved = folder.saved_choices(self.out) if self.out and config.resume else {}
        # Sums are split by thread, so a resumed run keeps its count.
        self._threads = None if resuming.moves(config, saved) else saved.get("threads")
        with host.own_modes(self._threads):
            self.plan = plan = Plan(config, reporter, data, saved)
        self.runtime, self.settings = plan.runtime, plan.settings
        # The interpreter would take hours over an evaluation.
        self._acting = choose_runtime("cpu") if self.runtime.interpreted else self.runtime
        self._evidence: Evidence | None = None
        self._refitted: policy_file.PolicyFile | None = None
        for note in plan.notes():
            reporter.line(note)
        with (
            self.runtime.active(),
            memory.refusing_overflow(plan.bytes_needed, self.runtime.device),
        ):
            if self.runtime.graphed:
                reporter.line("compiling the kernels, then checking them against plain PyTorch")
            self.engine = Engine(
                plan.data, plan.units.scaling, plan.size, self.settings, self.runtime
            )
            if self.runtime.graphed:
                self_check(self.engine)
        reporter.line(f"windows come from the {self.engine.feed.description}")

    def step(self) -> None:
        """One step of Algorithm 1, sampling included. On a GPU it is queued, not awaited."""
        with host.own_modes(self._threads), self.runtime.active():
            self.engine.step()

    def metrics(self, keep: bool = False) -> dict[str, float]:
        """Mean losses since the last call, and α. Raises TrainingError if one is not finite.

        With `keep`, this call does not count as the last.
        """
        learner = self.engine.learner
        totals, metrics = learner.totals.clone(), learner.take_metrics()
        if keep:
            learner.totals.copy_(totals)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self._diverged(f"{name} became {value}")
        return metrics

    def policy(self, reward_source: str | None = None) -> Policy:
        """A policy on a copy of the weights as they are now."""
        return Policy(self._policy_file(), self._acting, reward_source)

    def fit(self) -> dict[str, Any]:
        """Train to the last step, write the run's folder, and return its summary."""
        overflow = memory.refusing_overflow(self.plan.bytes_needed, self.runtime.device)
        with host.own_modes(self._threads), overflow:
            return self._fit()

    def _fit(self) -> dict[str, Any]:
        plan, engine, settings = self.plan, self.engine, self.settings
        if self.out is None:
            self.out = folder.new_folder(plan.name)
        used = plan.provenance() | {"sampler": engine.feed.description, "out": str(self.out)}
        with folder.locked(self.out) as run, Interrupts() as interrupts:
            if self.config.resume and (run.path / folder.CHECKPOINT).is_file():
                engine.restore(run.load_checkpoint(engine.learner.state(), plan.recipe()))
                self.reporter.line(f"resuming from step {engine.steps_done:,}")
            else:
                folder.check_unused(run.path)
                self._save(run)  # first, so that a folder with anything in it can be resumed
            if not (run.path / "config.json").exists():
                versions = {"versions": package_versions()}
                run.write_json("config.json", vars(settings) | plan.recipe() | used | versions)
            try:
                self._train(run, interrupts)
            except Interrupted:
                self._save(run)
                self.reporter.line(
                    f"saved step {engine.steps_done:,}. To go on, repeat the command with "
                    f"--out {shlex.quote(str(run.path))} --resume"
                )
                raise
            self._save(run)

            data_return = float(plan.data.episode_returns.mean())
            summary = {"steps": engine.steps_done, "variant": settings.variant, **used}
            summary |= summarize(run.rows, settings) | {"data_return_mean": data_return}
            run.write_json("summary.json", summary)
            self._plot(run, data_return)
            interrupts.check()  # the run is whole, but the caller's program must still stop
        return summary

    def _train(self, run: folder.RunFolder, interrupts: Interrupts) -> None:
        settings = self.settings
        since, started = self.engine.steps_done, time.perf_counter()
        # A run that was stopped in an evaluation still owes that step's row.
        owed = since > (run.rows[-1]["step"] if run.rows else 0)
        for step in range(since + (not owed), max(settings.steps, since) + 1):
            if step > since:
                interrupts.check()
                self.step()
                self.reporter.progress("training", step, settings.steps)
            last = step >= settings.steps
            evaluates = last or step % settings.eval_every == 0
            saves = not last and step % settings.checkpoint_every == 0
            if not (evaluates or saves or step % settings.log_every == 0):
                continue

            factor = self.engine.learner.schedule.table[min(step, settings.steps) - 1, 0].item()
            rate = (step - since) / (time.perf_counter() - started)  # `item` awaited the device
            scores = {}
            if evaluates:
                self.metrics(keep=True)  # a run that diverged must say so, not fail as it acts
                with interrupts.at_once():
                    scores = self._evaluate()
            rates = {
                "steps_per_second": rate or None,
                "learning_rate": settings.learning_rate * factor,
            }
            run.log({"step": step, **self.metrics(), **rates, **scores})
            if saves:
                self._save(run)
            since, started = step, time.perf_counter()

    def _evaluate(self) -> folder.Row:
        self._check_weights()
        policy = self.policy()
        plan, settings, scores = self.plan, self.settings, {}
        if plan.task is not None and plan.simulator is not None:
            interim = self.engine.steps_done < settings.steps and settings.interim_episodes
            scores = evaluate(policy, plan.task, interim or settings.eval_episodes, settings.seed)
            self.reporter.line(f"step {self.engine.steps_done:,}: {describe_scores(scores)}")
        if plan.data.held_out:
            self._evidence = gather_evidence(policy.contents, plan.data, self._acting)
            scores |= self._evidence.metrics
            self.reporter.line(f"step {self.engine.steps_done:,}: {describe_evidence(scores)}")
        return scores

    def _save(self, run: folder.RunFolder) -> None:
        self._check_weights()
        run.save_checkpoint(self.engine.learner.state(), self.plan.recipe(), self.plan.setup())
        if self.engine.steps_done:  # an untrained policy must not pass for a result
            policy_file.save_policy_file(run.path / policy_file.NAME, self._policy_file())

    def _check_weights(self) -> None:
        """A loss shows a bad update only one step later."""
        for role, optimizer in self.engine.learner.optimizers.items():
            if not optimizer.state.values.square().sum().isfinite():
                raise self._diverged(f"the {role} network's weights overflowed")

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"training diverged: {what} by step {self.engine.steps_done:,}. The last checkpoint "
            "is intact. Start a run with a lower --learning-rate."
        )

    def _policy_file(self) -> policy_file.PolicyFile:
        plan, done = self.plan, self.engine.steps_done
        weights = {name: x.clone() for name, x in self.engine.learner.weights().items()}
        facts = self.settings.variant, plan.env_id, plan.target_return
        fields = plan.data.fields("observation"), plan.data.fields("action")
        of_task = (plan.task.horizon, plan.task.reference_returns) if plan.task else (0, None)
        counts = plan.data.describe()["length_max"], done, self.settings.steps
        contents = policy_file.PolicyFile(
            *facts, plan.size, plan.units.scaling, weights, *fields, *of_task, *counts
        )
        if not (plan.unbiased_books and done):
            return contents
        if self._refitted is None or self._refitted.steps_trained != done:
            with host.own_modes(self._threads):
                self._refitted = with_unbiased_rewards(
                    contents, plan.data, self.settings, self._acting
                )
        return self._refitted

    def _plot(self, run: folder.RunFolder, data_return: float) -> None:
        plan, levels = self.plan, {"Return": ("data's mean", data_return)}
        if self.settings.variant == "cdt":
            levels["Action error"] = ("threshold", self.settings.action_error_threshold)
        references = None if plan.task is None else plan.task.reference_returns
        title = f"{plan.name}, preset {plan.preset}\n{plan.data.source}"
        plot_curves(run.path / "curves.png", run.rows, title, levels, references)
        if plan.data.held_out and self.settings.variant != "dt":
            evidence = self._evidence or gather_evidence(
                self._policy_file(), plan.data, self._acting
            )
            plot_estimates(run.path / "heldout.png", evidence.returns, evidence.estimates, title)
