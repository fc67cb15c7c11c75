"""The loop: step, log, evaluate, save."""

import contextlib
import math
import shlex
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cdt_fast.acting import policy_file
from cdt_fast.acting.policy import Policy
from cdt_fast.config import TrainConfig
from cdt_fast.data.store import Dataset
from cdt_fast.engine import host, memory
from cdt_fast.engine.engine import Engine, Snapshot, steps_in
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.engine.selfcheck import self_check
from cdt_fast.errors import TrainingError
from cdt_fast.evaluation.evidence import Evidence, describe_evidence, gather_evidence, overflows
from cdt_fast.evaluation.rollout import describe_scores, evaluate
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import folder
from cdt_fast.runs.plots import plot_curves, plot_estimates
from cdt_fast.runs.summary import summarize
from cdt_fast.training import resuming
from cdt_fast.training.backlog import Backlog
from cdt_fast.training.interrupts import Interrupted, Interrupts
from cdt_fast.training.plan import Plan, package_versions
from cdt_fast.training.readout import with_unbiased_rewards

_PLOTTING = threading.Lock()  # Matplotlib's text layout is not safe for two runs at once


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
        self._acting = choose_runtime("cpu") if self.runtime.simulated else self.runtime
        # On a CPU, an evaluation would only take the cores from training.
        self._overlaps = self.runtime.graphed
        self._unevaluated: Snapshot | None = None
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
        with host.own_modes(self._threads):
            self.engine.step()

    def metrics(self) -> dict[str, float]:
        """Mean losses since the last call, and α. Raises TrainingError if one is not finite."""
        metrics = self.engine.learner.take_metrics()
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self._diverged(f"{name} became {value}")
        return metrics

    def policy(self, reward_source: str | None = None) -> Policy:
        """A policy on a copy of the weights as they are now."""
        return Policy(self._policy_file(self.engine.snapshot()), self._acting, reward_source)

    def fit(self, interrupts: Interrupts | None = None) -> dict[str, Any]:
        """Train to the last step, write the run's folder, and return its summary.

        In a thread, it hears of signals through the main thread's `interrupts`.
        """
        listening = Interrupts() if interrupts is None else contextlib.nullcontext(interrupts)
        overflow = memory.refusing_overflow(self.plan.bytes_needed, self.runtime.device)
        with host.own_modes(self._threads), overflow, listening as interrupts:
            return self._fit(interrupts)

    def _fit(self, interrupts: Interrupts) -> dict[str, Any]:
        plan, engine, settings = self.plan, self.engine, self.settings
        if self.out is None:
            self.out = folder.new_folder(plan.name)
        used = plan.provenance() | {"sampler": engine.feed.description, "out": str(self.out)}
        with folder.locked(self.out) as run:
            if self.config.resume and (run.path / folder.CHECKPOINT).is_file():
                engine.restore(run.load_checkpoint(engine.learner.state(), plan.recipe()))
                self.reporter.line(f"resuming from step {engine.steps_done:,}")
            else:
                folder.check_unused(run.path)
                # First, so that a folder with anything in it can be resumed.
                self._save(run, self._sound_snapshot())
            if not (run.path / "config.json").exists():
                versions = {"versions": package_versions()}
                run.write_json("config.json", vars(settings) | plan.recipe() | used | versions)
            try:
                with Backlog(self.runtime.device, self._overlaps) as backlog:
                    self._train(run, backlog, interrupts)
            except Interrupted:
                if self._unevaluated is not None:  # a resumed run can make up for this step alone
                    engine.restore(self._unevaluated)
                    self._unevaluated = None
                self._save(run, self._sound_snapshot())
                self.reporter.line(
                    f"saved step {engine.steps_done:,}. To go on, repeat the command with "
                    f"--out {shlex.quote(str(run.path))} --resume"
                )
                raise
            self._save(run, self._sound_snapshot())

            data_return = float(plan.data.episode_returns.mean())
            summary = {"steps": engine.steps_done, "variant": settings.variant, **used}
            summary |= summarize(run.rows, settings) | {"data_return_mean": data_return}
            run.write_json("summary.json", summary)
            with _PLOTTING:
                self._plot(run, data_return)
            interrupts.check()  # the run is whole, but the caller's program must still stop
        return summary

    def _train(self, run: folder.RunFolder, backlog: Backlog, interrupts: Interrupts) -> None:
        settings = self.settings
        since, started = self.engine.steps_done, time.perf_counter()
        # A run that was stopped in an evaluation still owes that step's row.
        owed = since > (run.rows[-1]["step"] if run.rows else 0)
        for step in range(since + (not owed), max(settings.steps, since) + 1):
            if step > since:
                interrupts.check()
                backlog.check()
                self.engine.step()
                self.reporter.progress("training", step, settings.steps)
            last = step >= settings.steps
            evaluates = last or step % settings.eval_every == 0
            saves = not last and step % settings.checkpoint_every == 0
            if not (evaluates or saves or step % settings.log_every == 0):
                continue

            factor = self.engine.learner.schedule.table[min(step, settings.steps) - 1, 0].item()
            rate = (step - since) / (time.perf_counter() - started)  # `item` awaited the device
            rates = {
                "steps_per_second": rate or None,
                "learning_rate": settings.learning_rate * factor,
            }
            state = self.engine.snapshot() if evaluates else None  # with its losses still untaken
            row = {"step": step, **self.metrics(), **rates}
            if evaluates:
                self._check_weights()
            backlog.add(partial(self._log, run, row, state, interrupts), holds_snapshot=evaluates)
            if saves:
                backlog.add(partial(self._save, run, self._sound_snapshot()), holds_snapshot=True)
            since, started = step, time.perf_counter()

    def _log(
        self, run: folder.RunFolder, row: folder.Row, state: Snapshot | None, interrupts: Interrupts
    ) -> None:
        """With the scores of `state`, if there is one."""
        if state is not None:
            try:
                with host.own_modes(self._threads), interrupts.at_once():
                    row |= self._evaluate(state, interrupts.check)
            except Interrupted:
                self._unevaluated = state
                raise
        run.log(row)

    def _evaluate(self, state: Snapshot, check: Callable[[], None]) -> folder.Row:
        policy, step = Policy(self._policy_file(state), self._acting), steps_in(state)
        plan, settings, scores = self.plan, self.settings, {}
        if plan.task is not None and plan.simulator is not None:
            count = (step < settings.steps and settings.interim_episodes) or settings.eval_episodes
            scores = evaluate(policy, plan.task, count, settings.seed, check=check)
            self.reporter.line(f"step {step:,}: {describe_scores(scores)}")
        if plan.data.held_out:
            self._evidence = gather_evidence(policy.contents, plan.data, self._acting)
            scores |= self._evidence.metrics
            self.reporter.line(f"step {step:,}: {describe_evidence(scores)}")
        return scores

    def _save(self, run: folder.RunFolder, state: Snapshot) -> None:
        run.save_checkpoint(state, self.plan.recipe(), self.plan.setup())
        if steps_in(state):  # an untrained policy must not pass for a result
            policy_file.save_policy_file(run.path / policy_file.NAME, self._policy_file(state))

    def _sound_snapshot(self) -> Snapshot:
        self._check_weights()
        return self.engine.snapshot()

    def _check_weights(self) -> None:
        """A loss shows a bad update only one step later."""
        for role, optimizer in self.engine.learner.optimizers.items():
            if not optimizer.state.values.square().sum().isfinite():
                raise self._diverged(f"the {role} network's weights overflowed")
        live = self._as_trained(self.engine.learner.state())
        if live.steps_trained and overflows(live, self.plan.data, self._acting):
            raise self._diverged("the networks' outputs overflowed")

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"training diverged: {what} by step {self.engine.steps_done:,}. The last checkpoint "
            "is intact. Start a run with a lower --learning-rate."
        )

    def _as_trained(self, state: Snapshot) -> policy_file.PolicyFile:
        plan, done = self.plan, steps_in(state)
        weights = {name: state[name] for name in self.engine.learner.weights()}
        facts = self.settings.variant, plan.env_id, plan.target_return
        fields = plan.data.fields("observation"), plan.data.fields("action")
        of_task = (plan.task.horizon, plan.task.reference_returns) if plan.task else (0, None)
        counts = plan.data.describe()["length_max"], done, self.settings.steps
        return policy_file.PolicyFile(
            *facts, plan.size, plan.units.scaling, weights, *fields, *of_task, *counts
        )

    def _policy_file(self, state: Snapshot) -> policy_file.PolicyFile:
        plan, contents, refitted = self.plan, self._as_trained(state), self._refitted
        if not (plan.unbiased_books and contents.steps_trained):
            return contents
        if refitted is None or refitted.steps_trained != contents.steps_trained:
            with host.own_modes(self._threads):
                refitted = with_unbiased_rewards(contents, plan.data, self.settings, self._acting)
            self._refitted = refitted
        return refitted

    def _plot(self, run: folder.RunFolder, data_return: float) -> None:
        plan, levels = self.plan, {"Return": ("data's mean", data_return)}
        if self.settings.variant == "cdt":
            levels["Action error"] = ("threshold", self.settings.action_error_threshold)
        references = None if plan.task is None else plan.task.reference_returns
        title = f"{plan.name}, preset {plan.preset}\n{plan.data.source}"
        plot_curves(run.path / "curves.png", run.rows, title, levels, references)
        if plan.data.held_out and self.settings.variant != "dt":
            evidence = self._evidence or gather_evidence(
                self.policy().contents, plan.data, self._acting
            )
            plot_estimates(run.path / "heldout.png", evidence.returns, evidence.estimates, title)
