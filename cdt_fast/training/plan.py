"""From a `TrainConfig` to all that a run has decided before its first step."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from cdt_fast.config import Settings, TrainConfig
from cdt_fast.config.merge import CHOICES
from cdt_fast.config.record import DERIVED, STRETCH
from cdt_fast.config.settings import CADENCES
from cdt_fast.data.holdout import default_share, hold_out, stretch_steps
from cdt_fast.data.kinds import find_spec
from cdt_fast.data.sources import load_dataset, source_name
from cdt_fast.data.spec import Space, Spec
from cdt_fast.data.store import Dataset
from cdt_fast.engine import host, memory
from cdt_fast.envs.simulators import simulator_name
from cdt_fast.envs.tasks import Task, function_name, task_from_flag
from cdt_fast.errors import InputError
from cdt_fast.method.networks import Architecture
from cdt_fast.method.variant_check import check_variant
from cdt_fast.method.variants import find_variant, settings_for
from cdt_fast.ops.interface import TrunkSize
from cdt_fast.reporter import Reporter
from cdt_fast.training import earlier_run, trial
from cdt_fast.training.init import find_init
from cdt_fast.training.init_normalisation import kept_normalisation
from cdt_fast.training.normalisation import check_action_units, fit_normalisation
from cdt_fast.training.notes import data_notes, normalisation_notes
from cdt_fast.training.task_choice import match_task

PACKAGES = ("cdt-fast", "torch", "triton", "numpy", "envpool", "gymnasium", "mujoco")


def package_versions(names: tuple[str, ...] = PACKAGES) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return {"python": platform.python_version(), **found}


def load_data(config: TrainConfig, reporter: Reporter) -> Dataset:
    env = None if callable(config.env) else config.env
    return load_dataset(config.dataset, env, config.dataset_steps, reporter, **config.layout())


class Plan:
    def __init__(
        self,
        config: TrainConfig,
        reporter: Reporter,
        saved: Mapping[str, Any],
        before_data: Callable[..., None] = lambda *_: None,
    ) -> None:
        """Checks the settings first, since the data may take minutes to record.

        `saved` has the choices of the run that this one resumes, if any.
        """
        self._saved, self._repeated = saved, getattr(config, "record", {})
        self._earlier = saved or self._repeated
        config = self._choose_variant(config)
        self._choose_runtime(config)
        named = None if config.env is None else task_from_flag(config.env)
        config, remark = trial.with_data_named(config, self.preset, resumes=bool(saved))
        self.config, settings = config, settings_for(config, self.preset)
        trunk = TrunkSize(settings.width, settings.heads, settings.layers, 3 * settings.context)
        self.kernels, self._kernel_notes = self.runtime.kernels_for(trunk)
        if named and settings.eval_episodes:
            simulator_name(named)
        least = Spec(Space(1), Space(1))
        self._sized(settings, least, time_steps=1, episodes=0)  # too large for any data

        source = source_name(config.dataset, named.name if named else None) + remark
        reporter.line(f"{self._runtime_line} | preset {self.preset} | data {source}")
        before_data(self.runtime, settings, named)
        self._split(load_data(config, reporter), named)
        data, task = self.log, self.task
        self.simulator = simulator_name(task) if task and settings.eval_episodes else None

        if task is not None and not saved:
            check_action_units(data, task)
        spec = self.init.spec(data, task) if self.init else find_spec(data, task)
        spec = Spec.from_facts(spec.facts() | saved.get("choices", {}))
        normalisation = fit_normalisation(data, task, spec)
        self.normalisation = (
            kept_normalisation(normalisation, data, task, self.init.policy)
            if self.init
            else normalisation
        )
        if config.action_error_threshold is None:
            threshold = normalisation.action_error_threshold
            settings = dataclasses.replace(settings, action_error_threshold=threshold)
        self.settings = settings
        self.target_return = config.target_return
        if self.target_return is None and self.variant.takes("target_return"):
            self.target_return = normalisation.target_return

        episodes = max(settings.eval_episodes, settings.interim_episodes or 0)
        episodes = episodes if self.simulator else 0
        time_steps = 1 if self.variant.timeless else normalisation.time_steps
        self.size, self.bytes_needed = self._sized(settings, spec, time_steps, episodes)
        sources = data.origin["dataset"]
        subject = (
            task.name if task else Path(sources if isinstance(sources, str) else sources[0]).stem
        )
        self.name = f"{subject}-{settings.variant}-seed{settings.seed}"

    def _choose_variant(self, config: TrainConfig) -> TrainConfig:
        """Returns the flags, and under them what a checkpoint and then `--init` settle."""
        self.init = find_init(config, self._saved)
        config = earlier_run.resumed_config(config, self._saved) if self._saved else config
        config = self.init.settings(config) if self.init else config
        self.variant = check_variant(find_variant(config.variant or Settings.variant))
        if config.target_return is None or self.variant.takes("target_return"):
            return config
        if config.target_return != self._earlier.get("target_return"):
            raise InputError(
                f"--target-return: a {self.variant} policy reads no return, so it takes none."
            )
        return dataclasses.replace(config, target_return=None)  # it was another variant's

    def _choose_runtime(self, config: TrainConfig) -> None:
        resumes = bool(self._saved)
        self.runtime, self.threads = earlier_run.kept_runtime(config, self._earlier, resumes)
        on_gpu = self.runtime.device.type == "cuda"
        self.preset = config.preset_on(on_gpu)
        with host.own_modes(self.threads):
            self._runtime_line = self.runtime.describe()
            self._cpu_threads = None if on_gpu else torch.get_num_threads()

    def _split(self, data: Dataset, named: Task | None) -> None:
        """Finds the data's task, and holds some of the data out."""
        config, earlier = self.config, self._earlier
        data = self.init.aligned(data) if self.init else data
        # A resumed run's task is in its settings, whatever its data names by now.
        has_none = self._saved and named is None
        task, self._task_notes = (None, []) if has_none else match_task(config.env, named, data)
        data = data if task is None else data.within(task.horizon)
        self.task, self.env_id = task, None if task is None or task.make else task.env_id
        self.holdout = config.holdout
        if self.holdout is None:
            self.holdout = default_share(data) if task is None else 0.0
        self._stretch = stretch_steps(data, self.holdout)
        if (earlier.get("fingerprint"), earlier.get("holdout")) == (data.fingerprint, self.holdout):
            self._stretch = earlier.get(STRETCH)
        # Training draws from `data`, whose long episodes may be cut. `log` has the real ones.
        self.log, self.data = data, hold_out(data, self.holdout, self._stretch)

    def _sized(
        self, settings: Settings, spec: Spec, time_steps: int, episodes: int
    ) -> tuple[Architecture, int]:
        """The networks' size and the run's memory, if there is that much."""
        shape = settings.context, settings.width, settings.layers, settings.heads
        size = Architecture.of(spec, shape, time_steps)
        settings.check_indexable(size.features)
        needed = memory.training_bytes(size, settings, self.runtime)
        needed += memory.acting_bytes(size, episodes, self.runtime)
        memory.check_fits(needed, self.runtime.device)
        return size, needed

    def recipe(self) -> dict[str, Any]:
        """All that decides the policy."""
        recipe = {name: x for name, x in vars(self.settings).items() if name not in CADENCES}
        extra: dict[str, Any] = {"env": self.env_id, "target_return": self.target_return}
        extra |= {"holdout": self.holdout, STRETCH: self._stretch}
        if self.task is not None and self.task.make:  # its bounds are all that training takes of it
            low, high = list(self.task.action_low), list(self.task.action_high)
            extra["env"] = f"a function whose actions run from {low} to {high}"
        extra["init_fingerprint"] = self.init and self.init.fingerprint
        extra |= self.variant.preparation().recipe(self.log)
        return recipe | extra | {"variant": self.variant.name, "fingerprint": self.data.fingerprint}

    def setup(self) -> dict[str, Any]:
        """What a resumed run takes over, beside the recipe."""
        chosen: dict[str, Any] = {"preset": self.preset, "dataset_steps": self.config.dataset_steps}
        chosen |= {name: getattr(self.settings, name) for name in CADENCES}
        facts = self.normalisation.scaling.spec.facts()
        chosen["choices"] = {f"{role}_choices": facts[f"{role}_choices"] for role in Spec._fields}
        return chosen | self._arithmetic()

    def _arithmetic(self) -> dict[str, Any]:
        facts = {name: getattr(self.runtime, name) for name in (*CHOICES, "simd")}
        device = self.runtime.device.type
        return facts | {"device": device, "kernels": self.kernels, "threads": self._cpu_threads}

    @property
    def refits_rewards(self) -> bool:
        """On its own tasks the paper lowers the return-to-go by the conservative estimate."""
        is_papers = self.task is not None and self.task.is_papers
        return self.variant.conservative and "reward" in self.variant.networks and not is_papers

    def provenance(self) -> dict[str, Any]:
        """What the run used."""
        return {
            **self.data.origin,
            "dataset_steps": len(self.data.rewards),
            "heldout_episodes": len(self.data.held_out),
            "preset": self.preset,
            **self._arithmetic(),
            "device": str(self.runtime.device),
            "runtime": self._runtime_line,
            "simulator": self.simulator,
        }

    def record(self) -> dict[str, Any]:
        """config.json, which `config/record.py` reads back."""
        config, recipe, inherited = self.config, self.recipe(), self._repeated.get("derived", {})
        was_open = [x for x in DERIVED if getattr(config, x) in (None, inherited.get(x))]
        extras = {
            "versions": package_versions(),
            "init": config.init and os.fspath(config.init),
            "builtin_steps": config.dataset_steps,  # among several sources, the total does not tell
            "directory": str(Path.cwd()),
            "derived": {name: recipe[name] for name in was_open},
        }
        if self.task and self.task.make:
            extras |= {"env": None, "env_function": function_name(self.task.make)}
        return vars(self.settings) | recipe | self.provenance() | extras

    def notes(self) -> list[str]:
        """What the user should know about the data and the evaluation."""
        notes = data_notes(self.log, self.data, self.holdout) + self._task_notes
        if self.init is not None:
            notes.append(
                f"the run starts from the {self.init.policy.variant} policy {self.init.path}"
            )
        notes += normalisation_notes(self.normalisation, self.target_return)
        if self.task is not None and self.simulator is not None:
            notes.append(
                f"evaluating in {self.task.env_id} with {self.simulator}: "
                f"{self.settings.eval_episodes} episodes"
            )
        now = self.recipe() | self._arithmetic()
        if self._saved:
            notes += earlier_run.resume_notes(now, self._saved)
        elif self._repeated:
            versions = {name: importlib.metadata.version(name) for name in ("cdt-fast", "torch")}
            notes += earlier_run.repeat_notes(now | versions, self._repeated)
        return notes + self._kernel_notes
