"""From a `TrainConfig` to all that a run has decided before its first step."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cdt_fast.config import Settings, TrainConfig
from cdt_fast.data.holdout import default_share, hold_out, stretch_steps
from cdt_fast.data.sources import load_dataset, source_name
from cdt_fast.data.store import Dataset
from cdt_fast.engine import host, memory
from cdt_fast.envs.simulators import simulator_name
from cdt_fast.envs.tasks import task_from_flag
from cdt_fast.errors import InputError
from cdt_fast.method.check import check_variant
from cdt_fast.method.declaration import takes_target
from cdt_fast.method.networks import Architecture
from cdt_fast.method.variants import find_variant, settings_for
from cdt_fast.ops.interface import TrunkSize
from cdt_fast.reporter import Reporter
from cdt_fast.training import repeating, resuming, trial
from cdt_fast.training.init import find_init
from cdt_fast.training.init_units import kept_units
from cdt_fast.training.matching import match_task, with_falls
from cdt_fast.training.notes import data_notes, unit_notes
from cdt_fast.training.units import check_action_units, fit_units

PACKAGES = ("cdt-fast", "torch", "triton", "numpy", "envpool", "gymnasium", "mujoco")
# These leave the weights alone.
CADENCES = ("eval_episodes", "interim_episodes", "eval_every", "log_every", "checkpoint_every")
STRETCH = "heldout_stretch_steps"  # null or missing where whole episodes are held out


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
        self.init, self._saved = find_init(config, saved), saved
        config = resuming.kept_settings(config, saved)
        self.config = config = self.init.settings(config) if self.init else config
        self.variant = check_variant(find_variant(config.variant or Settings.variant))
        self._takes_target = takes_target(self.variant.networks)
        if config.target_return is not None and not self._takes_target:
            raise InputError(
                f"--target-return: a {self.variant} policy reads no return, so it takes none."
            )
        setup = saved or repeating.usable_setup(config)
        # Sums are split by thread, so a resumed or repeated run keeps the count.
        self.threads = None if resuming.moves(config, setup) else setup.get("threads")
        with host.own_modes(self.threads):
            self.runtime = resuming.run_runtime(config, setup)
            self._runtime_line = self.runtime.describe()
            self._arithmetic = resuming.arithmetic(self.runtime)
        named = None if config.env is None else task_from_flag(config.env)
        self.preset: str = config.preset
        if self.preset == "auto":
            self.preset = "paper" if self.runtime.device.type == "cuda" else "quick"
        config, remark = trial.with_data_named(config, self.preset, saved)
        self.config, settings = config, settings_for(config, self.preset)
        trunk = TrunkSize(settings.width, settings.heads, settings.layers, 3 * settings.context)
        self.kernels, self._kernel_notes = self.runtime.kernels_for(trunk)
        if named and settings.eval_episodes:
            simulator_name(named)
        self._sized(settings, (1, 1), time_steps=1, episodes=0)  # too large for any data

        source = source_name(config.dataset, named.name if named else None) + remark
        reporter.line(f"{self._runtime_line} | preset {self.preset} | data {source}")
        before_data(self.runtime, settings, named)
        data = load_data(config, reporter)
        data = self.init.aligned(data) if self.init else data
        # A run that began with no task goes on with none, though its data may name one by now.
        taskless = bool(saved) and saved.get("env") is None and config.env is None
        task, self._task_notes = (None, []) if taskless else match_task(config.env, named, data)
        data = with_falls(data, task, config)
        self.task, self.env_id = task, None if task is None or task.make else task.env_id
        self.simulator = simulator_name(task) if task and settings.eval_episodes else None
        self.holdout = config.holdout
        if self.holdout is None:
            self.holdout = default_share(data) if task is None else 0.0
        earlier = saved or repeating.record_of_split(config, data.fingerprint, self.holdout)
        keeps_whole = bool(earlier) and earlier.get(STRETCH) is None
        self._stretch = None if keeps_whole else stretch_steps(data, self.holdout)
        # Training draws from `data`, whose long episodes may be cut. `log` has the real ones.
        self.log, self.data = data, hold_out(data, self.holdout, self._stretch)

        if task is not None and not saved:
            check_action_units(data, task)
        units = fit_units(data, task)
        self.units = kept_units(units, data, task, self.init.policy) if self.init else units
        if config.action_error_threshold is None:
            threshold = units.action_error_threshold
            settings = dataclasses.replace(settings, action_error_threshold=threshold)
        self.settings = settings
        self.target_return = config.target_return
        if self.target_return is None and self._takes_target:
            self.target_return = units.target_return

        dims = self.data.observations.shape[1], self.data.actions.shape[1]
        episodes = max(settings.eval_episodes, settings.interim_episodes or 0)
        episodes = episodes if self.simulator else 0
        time_steps = 1 if self.variant.timeless else units.time_steps
        self.size, self.bytes_needed = self._sized(settings, dims, time_steps, episodes)
        sources = data.origin["dataset"]
        subject = (
            task.name if task else Path(sources if isinstance(sources, str) else sources[0]).stem
        )
        self.name = f"{subject}-{settings.variant}-seed{settings.seed}"

    def _sized(
        self, settings: Settings, dims: tuple[int, int], time_steps: int, episodes: int
    ) -> tuple[Architecture, int]:
        """The networks' size and the run's memory, if there is that much."""
        shape = settings.context, settings.width, settings.layers, settings.heads
        size = Architecture(*dims, *shape, time_steps)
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
        if self.variant.valued:
            extra["ends_checksum"] = zlib.crc32(self.log.terminated.tobytes())
        recipe["restarts"] = list(self.settings.restarts)  # as JSON gives it back
        return recipe | extra | {"variant": self.variant.name, "fingerprint": self.data.fingerprint}

    def setup(self) -> dict[str, Any]:
        """What the machine decided, and a resumed run must not decide again."""
        chosen = {"preset": self.preset, "dataset_steps": self.config.dataset_steps}
        return chosen | self._arithmetic | {"kernels": self.kernels}

    @property
    def unbiased_books(self) -> bool:
        """On its own tasks the paper lowers the return-to-go by the conservative estimate."""
        is_papers = self.task is not None and self.task.target_return is not None
        return self.variant.conservative and "reward" in self.variant.networks and not is_papers

    def provenance(self) -> dict[str, Any]:
        """What the run used."""
        return {
            **self.data.origin,
            "dataset_steps": len(self.data.rewards),
            "heldout_episodes": len(self.data.held_out),
            "preset": self.preset,
            "device": str(self.runtime.device),
            "backend": self.runtime.backend,
            "precision": self.runtime.precision,
            "simd": self.runtime.simd,
            "matmul": self.runtime.matmul,
            "kernels": self.kernels,
            "runtime": self._runtime_line,
            "simulator": self.simulator,
        }

    def notes(self) -> list[str]:
        """What the user should know about the data and the evaluation."""
        notes = data_notes(self.log, self.data, self.holdout) + self._task_notes
        if self.init is not None:
            notes.append(
                f"the run starts from the {self.init.policy.variant} policy {self.init.path}"
            )
        notes += unit_notes(self.units, self.target_return)
        if self.task is not None and self.simulator is not None:
            notes.append(
                f"evaluating in {self.task.env_id} with {self.simulator}: "
                f"{self.settings.eval_episodes} episodes"
            )
        notes += resuming.notes(self._arithmetic, self.settings.steps, self._saved)
        if not self._saved:
            notes += repeating.notes(self.config, self.setup(), self.recipe())
        return notes + self._kernel_notes
