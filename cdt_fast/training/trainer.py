"""The loop: it steps, and tells listeners. `callbacks.py` has those that log, evaluate and save."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdt_fast.acting.policy import Policy
from cdt_fast.acting.selfcheck import check_acting
from cdt_fast.config import TrainConfig
from cdt_fast.engine import host, memory
from cdt_fast.engine.engine import Engine
from cdt_fast.engine.preparing import compute_on
from cdt_fast.engine.selfcheck import check_equations, check_variant_replays, self_check
from cdt_fast.errors import InputError
from cdt_fast.method.modules import BUFFERS
from cdt_fast.method.preparation import Context
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import checkpoint, folder
from cdt_fast.training.backlog import Backlog
from cdt_fast.training.callbacks import Run, default_callbacks
from cdt_fast.training.interrupts import Interrupted, Interrupts
from cdt_fast.training.listeners import Listener, OnLog, Report
from cdt_fast.training.plan import Plan
from cdt_fast.training.policies import Policies
from cdt_fast.training.precompile import Precompiler


class Trainer:
    @host.own_modes()
    def __init__(self, config: TrainConfig, reporter: Reporter = SILENT) -> None:
        """Loads the data and readies the step. Only `fit` writes files."""
        self.config, self.reporter = config, reporter
        self.out = None if config.out is None else Path(config.out).expanduser()
        if self.out is not None:
            (folder.check_resumable if config.resume else folder.check_unused)(self.out)
        saved = checkpoint.saved_choices(self.out) if self.out and config.resume else {}
        with Precompiler() as precompiler:
            self.plan = plan = Plan(config, reporter, saved, precompiler.before_data)
            for note in plan.notes():
                reporter.line(note)
            precompiler.after_data(plan, reporter)
        self.runtime, self.settings = plan.runtime, plan.settings
        with (
            self.runtime.active(),
            memory.refusing_overflow(plan.bytes_needed, self.runtime.device),
        ):
            check_equations(self.runtime)
            if self.runtime.graphed:
                reporter.line("checking the kernels against plain PyTorch")
            self.engine = self._new_engine(resumed=self.out if saved else None)
            check_variant_replays(self.engine)
            if self.runtime.graphed:
                self_check(self.engine)
                check_acting(self.engine)
            if plan.init is not None:
                plan.init.copy_into(self.engine.learner.weights(), plan.normalisation.scaling)
        reporter.line(f"windows come from the {self.engine.feed.description}")
        self._policies = Policies(plan, self.engine)
        self._overlaps = self.runtime.graphed  # on a CPU it would only take training's cores
        self._listeners: list[Listener] = []
        self._stopping = False

    def _new_engine(self, resumed: Path | None) -> Engine:
        plan, runtime, preparation = self.plan, self.runtime, self.plan.variant.preparation()
        blank = {name: x.to(runtime.device) for name, x in preparation.blank(plan.size).items()}
        stored = checkpoint.load_part(resumed, BUFFERS, blank, plan.recipe()) if resumed else None
        scaling, compute = plan.normalisation.scaling, compute_on(runtime)
        with host.own_modes(1 if runtime.taped else plan.threads):
            context = Context(plan.data, scaling, plan.settings, compute, self.reporter)
            fitted, data = preparation.fit(context, stored)
        engine = Engine(data, scaling, plan.size, plan.settings, runtime)
        for name, tensor in engine.learner.fitted.items():
            tensor.copy_(fitted[name])
        return engine

    def step(self) -> None:
        """One step of Algorithm 1, sampling included. On a GPU it is queued, not awaited."""
        with host.own_modes(self.plan.threads):
            self.engine.step()

    def metrics(self) -> dict[str, float]:
        """Mean losses since the last call, and α. Raises TrainingError if one is not finite."""
        metrics = self.engine.learner.take_metrics()
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self._policies.diverged(f"{name} became {value}")
        return metrics

    def policy(self, reward_source: str | None = None) -> Policy:
        """A policy on a copy of the weights as they are now."""
        contents = self._policies.deployable(self.engine.snapshot())
        return Policy(contents, self._policies.runtime, reward_source)

    def fit(
        self,
        listeners: Iterable[Listener | Callable[[Report], Any]] = (),
        interrupts: Interrupts | None = None,
    ) -> dict[str, Any]:
        """Train to the last step, write the run's folder, and return its summary.

        A function among `listeners` gets each line of metrics. In a thread, a run hears of signals
        through the main thread's `interrupts`.
        """
        plan, own = self.plan, [_as_listener(listener) for listener in listeners]
        summary: dict[str, Any] = {}
        self.out = self.out or folder.new_folder(plan.name)
        with (
            host.own_modes(plan.threads),
            memory.refusing_overflow(plan.bytes_needed, self.runtime.device),
            folder.locked(self.out) as files,
            contextlib.nullcontext(interrupts) if interrupts else Interrupts() as signals,
        ):
            self._open(files)
            run = Run(plan, self.engine, self._policies, files, self.reporter, signals)
            self._listeners, self._stopping = [*default_callbacks(run), *own], False
            self._tell("on_start")
            try:
                with Backlog(self.runtime.device, self._overlaps) as backlog:
                    self._train(run, backlog)
                self._tell("on_end", summary)
            except Interrupted:
                self._tell("on_interrupt")
                raise
            signals.check()  # the run is whole, but the caller's program must still stop
        return summary

    def _open(self, files: folder.RunFolder) -> None:
        if self.config.resume and files.has_checkpoint:
            like = self.engine.learner.state()
            self.engine.restore(checkpoint.load_checkpoint(files, like, self.plan.recipe()))
            self.reporter.line(f"resuming from step {self.engine.steps_done:,}")
        else:
            folder.check_unused(files.path)

    def _train(self, run: Run, backlog: Backlog) -> None:
        since, started = self.engine.steps_done, time.perf_counter()
        # A run that was stopped in an evaluation still owes that step's line.
        owed = since > (run.folder.rows[-1]["step"] if run.folder.rows else 0)
        for step in range(since + (not owed), max(self.settings.steps, since) + 1):
            if step > since:
                run.interrupts.check()
                backlog.check()
                self.engine.step()
                self._tell("on_step", step)
            stopping = self._stopping  # another thread may set it at any time
            wanted = any(listener.wants_state(step) for listener in self._listeners)
            if wanted or stopping or step % self.settings.log_every == 0:
                row = self._report(step, wanted, step - since, started)
                backlog.add(partial(self._log, row), holds_snapshot=wanted)
                since, started = step, time.perf_counter()
                if self._stopping:
                    break

    def _report(self, step: int, with_state: bool, steps: int, started: float) -> Report:
        learner, settings = self.engine.learner, self.settings
        factor = learner.schedule.table[min(step, settings.steps) - 1, 0].item()
        rate = steps / (time.perf_counter() - started)  # `item` awaited the device
        untaken = {name: x.clone() for name, x in learner.untaken().items() if with_state}
        row = Report(step=step, **self.metrics(), steps_per_second=rate or None)
        row["learning_rate"] = settings.learning_rate * factor
        if with_state:
            row.state, row.untaken = self._policies.sound_state(), untaken
        return row

    def _log(self, row: Report) -> None:
        with host.own_modes(self.plan.threads):  # this may be a thread of its own
            self._tell("on_log", row)

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in self._listeners:
            answer = getattr(listener, event)(*arguments)
            if answer is True or answer is np.True_:
                self._stopping = True


def _as_listener(listener: Any) -> Listener:
    if isinstance(listener, Listener):
        return listener
    if isinstance(listener, type) or not callable(listener):
        raise InputError(f"a listener is a function or a cdt_fast.Listener, not {listener!r}.")
    return OnLog(listener)
