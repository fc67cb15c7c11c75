"""Finds a run's Triton kernels by a dry run, and compiles them while the data loads."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch

from cdt_fast.acting.actor import Actor
from cdt_fast.acting.selfcheck import EPISODES
from cdt_fast.config import Settings
from cdt_fast.engine import parity
from cdt_fast.engine.runtime import Runtime
from cdt_fast.envs.tasks import Task
from cdt_fast.method.declaration import acting_networks
from cdt_fast.method.learner import Learner
from cdt_fast.method.networks import LAST_STEP, Architecture
from cdt_fast.method.preparation import Compute
from cdt_fast.method.variants import find_variant
from cdt_fast.ops.fused import FusedOps
from cdt_fast.ops.interface import Batch, Ops
from cdt_fast.reporter import Reporter
from cdt_fast.training.plan import Plan
from cdt_fast.training.reward_refit import tuning_settings

if TYPE_CHECKING:
    from cdt_fast.ops.triton.ahead import Launches


class Precompiler(contextlib.ExitStack):
    """Leaving it waits for the kernels. Until then, other threads wait for `Runtime.active`."""

    _start: Callable[["Launches"], None] | None = None

    def before_data(self, runtime: Runtime, settings: Settings, task: Task | None) -> None:
        """Two guesses differ in each size that the data decides. What they share is sure."""
        if runtime.backend != "triton" or runtime.interpreted:
            return
        from cdt_fast.ops.triton.ahead import side_by_side

        self.enter_context(runtime.active())
        self._start = self.enter_context(side_by_side())
        # A variant may not work at a guessed size. `after_data` tells of a true failure.
        with contextlib.suppress(Exception):
            first, second = (launches(runtime, _guess(settings, task, x), settings) for x in (2, 3))
            self._start({key: x for key, x in first.items() if key in second})

    def after_data(self, plan: Plan, reporter: Reporter) -> None:
        if self._start is None:
            return
        reporter.line("compiling the kernels")
        try:
            found = launches(plan.runtime, plan.size, plan.settings, plan.refits_rewards)
        except Exception as error:  # if the step is at fault, its first real call says so
            reporter.line(f"they compile one by one, since a dry run of the step failed: {error}")
        else:
            self._start(found)


def _guess(settings: Settings, task: Task | None, unknown: int) -> Architecture:
    is_known = task and task.action_form == "box" and not task.categorical  # no log adds options
    dims = (task.observation_dim, task.action_dim) if task and is_known else (unknown, unknown)
    time_steps = task.horizon if task and task.is_papers else unknown
    shape = settings.context, settings.width, settings.layers, settings.heads
    return Architecture(*dims, *shape, 1 if find_variant(settings.variant).timeless else time_steps)


def launches(
    runtime: Runtime, size: Architecture, settings: Settings, refits: bool = False
) -> "Launches":
    """Of the step and its self-check, acting, the preparation and the reward model's refit."""
    from cdt_fast.ops.triton.ahead import noting

    assert isinstance(runtime.ops, FusedOps)
    found: Launches = {}
    ops = noting(runtime.ops, found)
    dry = dataclasses.replace(runtime, device=torch.device("meta"), ops=ops)

    recorder = parity.Recorder(ops)
    learner = _stepped(size, settings, cast(Ops, recorder))
    for call in parity.distinct(recorder.calls):
        if call.op != "adamw":  # no new launch, and meta arithmetic imports PyTorch's compiler
            parity.results(call, ops)
    actor = Actor(size, acting_networks(learner.variant.networks), learner.weights(), dry)
    for network, steps in itertools.product(actor.networks.values(), (1, size.context)):
        batch = _batch(size, EPISODES, steps)
        with torch.no_grad():
            network.hidden(batch, (batch.actions,), LAST_STEP)
    learner.variant.preparation().rehearse(size, settings, Compute(ops, dry.device))
    if refits:
        _stepped(size, tuning_settings(settings, steps=1), ops)
    return found


def _stepped(size: Architecture, settings: Settings, ops: Ops) -> Learner:
    # Copies, so that the user's variant and modules keep no meta tensors.
    variant: Any = copy.deepcopy(find_variant(settings.variant))
    modules = variant.modules
    variant.modules = lambda size: copy.deepcopy(modules(size))
    settings = dataclasses.replace(settings, variant=variant)
    learner = Learner(size, settings, ops, torch.device("meta"))
    learner.step(_batch(size, settings.batch_size, size.context))
    return learner


def _batch(size: Architecture, windows: int, steps: int) -> Batch:
    ends = (), (size.observation_dim,), (size.action_dim,), ()
    fields = [torch.empty(windows, steps, *x, dtype=torch.float32, device="meta") for x in ends]
    counts = torch.empty(windows, dtype=torch.int32, device="meta")
    return Batch._make([*fields, counts, counts])
