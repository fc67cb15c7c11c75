"""The default callbacks: the listeners that every run has, in the order in which they hear."""

import contextlib
import dataclasses
import shlex
import threading
from dataclasses import dataclass
from typing import Any

from cdt_fast.acting import policy_file
from cdt_fast.acting.policy import Policy
from cdt_fast.config.record import INIT, NAME
from cdt_fast.engine.engine import Engine, Snapshot, steps_in
from cdt_fast.errors import InputError
from cdt_fast.evaluation.rollout import describe_scores, evaluate
from cdt_fast.evaluation.validation import Validation, describe_validation, validate
from cdt_fast.evaluation.verdict import verdict
from cdt_fast.reporter import Reporter
from cdt_fast.runs.checkpoint import save_checkpoint, saved_choices
from cdt_fast.runs.folder import BEST, Row, RunFolder, read_record
from cdt_fast.runs.plots import plot_curves, plot_estimates
from cdt_fast.runs.summary import best_row, summarize
from cdt_fast.training.interrupts import Interrupted, Interrupts
from cdt_fast.training.listeners import Listener, Report
from cdt_fast.training.plan import Plan
from cdt_fast.training.policies import Policies

_PLOTTING = threading.Lock()  # Matplotlib's text layout is not safe for two runs at once


@dataclass(frozen=True)
class Run:
    plan: Plan
    engine: Engine
    policies: Policies
    folder: RunFolder
    reporter: Reporter
    interrupts: Interrupts


def default_callbacks(run: Run) -> list[Listener]:
    evaluation = Evaluation(run)
    ending = Verdict(run), Summary(run), Plots(evaluation)
    return [Progress(run), evaluation, Log(run), Checkpoints(run), *ending]


class _Callback(Listener):
    def __init__(self, run: Run) -> None:
        self.run, self.plan, self.settings = run, run.plan, run.plan.settings

    def _policy(self, state: Snapshot) -> Policy:
        return Policy(self.run.policies.deployable(state), self.run.policies.runtime)


class Progress(_Callback):
    def on_step(self, step: int) -> None:
        self.run.reporter.progress("training", step, self.settings.steps)


class Evaluation(_Callback):
    """Adds the scores to a line before it is logged."""

    validation: Validation | None = None
    _unfinished: Snapshot | None = None

    def wants_state(self, step: int) -> bool:
        return step >= self.settings.steps or step % self.settings.eval_every == 0

    def on_log(self, row: Report) -> None:
        if row.state is not None and self.wants_state(row["step"]):
            try:
                row |= self._scores(row.state, is_last=row["step"] >= self.settings.steps)
            except Interrupted:
                self._unfinished = row.state | (row.untaken or {})
                raise

    def on_interrupt(self) -> None:
        # A resumed run can make up for its first step's line alone.
        if self._unfinished is not None:
            self.run.engine.restore(self._unfinished)

    def on_end(self, summary: dict[str, Any]) -> None:
        if self.run.engine.steps_done < self.settings.steps:  # a listener has ended the run
            self.run.folder.amend(self._scores(self.run.policies.sound_state(), is_last=True))

    def _scores(self, state: Snapshot, is_last: bool) -> Row:
        run, plan, settings, scores = self.run, self.plan, self.settings, {}
        with run.interrupts.at_once():
            policy = self._policy(state)
            if plan.task is not None and plan.simulator is not None:
                count = (not is_last and settings.interim_episodes) or settings.eval_episodes
                scores = evaluate(
                    policy, plan.task, count, settings.seed, check=run.interrupts.check
                )
                run.reporter.line(f"step {steps_in(state):,}: {describe_scores(scores)}")
            if plan.data.held_out:
                self.validation = validate(policy.contents, plan.data, policy.runtime)
                scores |= self.validation.metrics
                run.reporter.line(f"step {steps_in(state):,}: {describe_validation(scores)}")
        return scores


class Log(_Callback):
    def on_log(self, row: Report) -> None:
        self.run.folder.log(dict(row))


class Checkpoints(_Callback):
    def on_start(self) -> None:
        run, path = self.run, self.run.folder.path
        if not run.folder.has_checkpoint:
            self._save_now()  # first, so that a folder with anything in it can be resumed
        elif saved_choices(path)["steps"] != self.settings.steps:  # an extension outlasts a kill
            self._checkpoint(run.engine.snapshot())
        if self.plan.init is not None and not (path / INIT).exists():
            policy_file.save_policy_file(path / INIT, self.plan.init.policy)
        if self._is_best(run.engine.steps_done):  # a kill may have come between the two files
            self._keep_best(run.engine.snapshot())

    def wants_state(self, step: int) -> bool:
        return step < self.settings.steps and step % self.settings.checkpoint_every == 0

    def on_log(self, row: Report) -> None:
        # The best goes with a checkpoint, so that no resume drops the line that it belongs to.
        step, state = row["step"], row.state
        if state and step < self.settings.steps and (self.wants_state(step) or self._is_best(step)):
            self._save(state)

    def on_interrupt(self) -> None:
        self._save_now()
        self.run.reporter.line(
            f"saved step {self.run.engine.steps_done:,}. To go on, repeat the command with "
            f"--out {shlex.quote(str(self.run.folder.path))} --resume"
        )

    def on_end(self, summary: dict[str, Any]) -> None:
        self._save_now()

    def _save_now(self) -> None:
        self._save(self.run.policies.sound_state())

    def _save(self, state: Snapshot) -> None:
        self._checkpoint(state)
        if self._is_best(steps_in(state)):
            self._keep_best(state)
        if steps_in(state):  # an untrained policy must not pass for a result
            path = self.run.folder.path / policy_file.NAME
            policy_file.save_policy_file(path, self.run.policies.deployable(state))

    def _checkpoint(self, state: Snapshot) -> None:
        save_checkpoint(self.run.folder, state, self.plan.recipe(), self.plan.setup())

    def _is_best(self, step: int) -> bool:
        return best_row(self.run.folder.rows).get("step") == step

    def _keep_best(self, state: Snapshot) -> None:
        path, step = self.run.folder.path / BEST, steps_in(state)
        with contextlib.suppress(InputError):  # none yet, or a damaged one
            if policy_file.load_policy_file(path).steps_trained == step:
                return  # as it was evaluated: an extension would refit its reward model
        contents = dataclasses.replace(self.run.policies.deployable(state), steps_planned=step)
        policy_file.save_policy_file(path, contents)


class Verdict(_Callback):
    """Where no simulator scores the policy, the held-out steps judge it."""

    def on_end(self, summary: dict[str, Any]) -> None:
        run, plan = self.run, self.plan
        if plan.simulator is None:
            with run.interrupts.at_once():
                policy = self._policy(run.engine.snapshot())
                summary |= verdict(policy, plan.log, plan.data, check=run.interrupts.check)


class Summary(_Callback):
    """Writes config.json, and fills and writes the summary."""

    def _place(self) -> dict[str, Any]:
        return {"sampler": self.run.engine.feed.description, "out": str(self.run.folder.path)}

    def on_start(self) -> None:
        folder, now = self.run.folder, self.plan.record() | self._place()
        if not (folder.path / NAME).exists():
            folder.write_json(NAME, now)
        elif self.run.engine.steps_done < self.settings.steps:
            (folder.path / "summary.json").unlink(missing_ok=True)  # it marks a finished run
            config = read_record(folder.path) | {name: now[name] for name in ("steps", "restarts")}
            if config.get("runtime") != now["runtime"]:
                config["resumed_with"] = now["runtime"]
            folder.write_json(NAME, config)

    def on_end(self, summary: dict[str, Any]) -> None:
        summary |= {"steps": self.run.engine.steps_done, "variant": self.plan.variant.name}
        summary |= self.plan.provenance() | self._place()
        summary |= summarize(self.run.folder.rows, self.settings)
        summary["data_return_mean"] = float(self.plan.log.episode_returns.mean())
        self.run.folder.write_json("summary.json", summary)


class Plots(_Callback):
    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__(evaluation.run)
        self._evaluation = evaluation

    def on_end(self, summary: dict[str, Any]) -> None:
        plan, folder, policies = self.plan, self.run.folder, self.run.policies
        levels = {"return_mean": ("data's mean", summary["data_return_mean"])}
        if plan.variant.constrained:
            levels["action_error"] = ("threshold", self.settings.action_error_threshold)
        references = None if plan.task is None else plan.task.reference_returns
        title = f"{plan.name}, preset {plan.preset}\n{plan.data.source}"
        validation = self._evaluation.validation
        if plan.data.held_out and validation is None:  # a finished run, resumed
            contents = policies.deployable(self.run.engine.snapshot())
            validation = validate(contents, plan.data, policies.runtime)
        with _PLOTTING:
            curves = folder.path / "curves.png"
            plot_curves(curves, folder.rows, title, plan.variant.metrics, levels, references)
            if validation is not None and validation.estimates:
                plot_estimates(
                    folder.path / "heldout.png", validation.returns, validation.estimates, title
                )
