"""From a `TrainConfig` to all that a run has decided before its first step."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdt_fast.config import Settings, TrainConfig, resolve_settings
from cdt_fast.data.holdout import default_share, held_out_episodes
from cdt_fast.data.sources import load_dataset, source_name
from cdt_fast.data.store import Dataset
from cdt_fast.engine import host, memory
from cdt_fast.envs.fields import describe_fields
from cdt_fast.envs.simulators import simulator_name
from cdt_fast.envs.tasks import task_from_flag
from cdt_fast.errors import InputError
from cdt_fast.method.check import check_variant
from cdt_fast.method.declaration import takes_target
from cdt_fast.method.networks import Architecture
from cdt_fast.method.variants import find_variant
from cdt_fast.ops.interface import TrunkSize
from cdt_fast.reporter import Reporter
from cdt_fast.training import resuming
from cdt_fast.training.matching import match_task
from cdt_fast.training.units import check_action_units, fit_units

PACKAGES = ("cdt-fast", "torch", "triton", "numpy", "envpool", "gymnasium", "mujoco")
# These leave the weights alone.
CADENCES = ("eval_episodes", "interim_episodes", "eval_every", "log_every", "checkpoint_every")


def package_versions(names: tuple[str, ...] = PACKAGES) -> dict[str, str]:
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    found = {name: installed[name] for name in names if name in installed}
    return {"python": platform.python_version(), **found}


def load_data(config: TrainConfig, reporter: Reporter) -> Dataset:
    return load_dataset(
        config.dataset, config.env, config.dataset_steps, reporter, **config.layout()
    )


class Plan:
    def __init__(
        self,
        config: TrainConfig,
        reporter: Reporter,
        saved: Mapping[str, Any],
    ) -> None:
        """Checks the settings first, since the data may take minutes to record.

        `saved` has the choices of the run that this one resumes, if any.
        """
        self.config = config = resuming.kept_settings(config, saved)
        self.variant = check_variant(find_variant(config.variant))
        self._takes_target = takes_target(self.variant.networks)
        if config.target_return is not None and not self._takes_target:
            raise InputError(
                f"--target-return: a {self.variant} policy reads no return, so it takes none."
            )
        # Sums are split by thread, so a resumed run keeps its count.
        self.threads = None if resuming.moves(config, saved) else saved.get("threads")
        with host.own_modes(self.threads):
            self.runtime = resuming.run_runtime(config, saved)
            self._runtime_line = self.runtime.describe()
            self._arithmetic = resuming.arithmetic(self.runtime)
            departures = resuming.departures(self.runtime, saved)
        named = None if config.env is None else task_from_flag(config.env)
        self.preset: str = config.preset
        if self.preset == "auto":
            self.preset = "paper" if self.runtime.device.type == "cuda" else "quick"
        settings = resolve_settings(config, self.preset)
        trunk = TrunkSize(settings.width, settings.heads, settings.layers, 3 * settings.context)
        self.kernels, self._kernel_notes = self.runtime.kernels_for(trunk)
        if named and settings.eval_episodes:
            simulator_name(named)
        self._sized(settings, (1, 1), time_steps=1, episodes=0)  # too large for any data

        source = source_name(config.dataset, named.name if named else None)
        reporter.line(f"{self._runtime_line} | preset {self.preset} | data {source}")
        data = load_data(config, reporter)
        # A run that began with no task goes on with none, though its data may name one by now.
        taskless = bool(saved) and saved.get("env") is None and config.env is None
        task, self._task_notes = (None, []) if taskless else match_task(config.env, named, data)
        self._task_notes += departures
        self.task, self.env_id = task, None if task is None else task.env_id
        self.simulator = simulator_name(task) if task and settings.eval_episodes else None
        self.holdout = config.holdout
        if self.holdout is None:
            self.holdout = default_share(data) if task is None else 0.0
        held_out = tuple(held_out_episodes(data, self.holdout).tolist())
        self.data = dataclasses.replace(data, held_out=held_out)

        if task is not None and not saved:
            check_action_units(self.data, task)
        self.units = units = fit_units(self.data, task)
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
        self.size, self.bytes_needed = self._sized(settings, dims, units.time_steps, episodes)
        subject = task.name if task else Path(data.origin["dataset"]).stem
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
        extra = {"env": self.env_id, "target_return": self.target_return, "holdout": self.holdout}
        return recipe | extra | {"variant": self.variant.name, "fingerprint": self.data.fingerprint}

    def setup(self) -> dict[str, Any]:
        """What the machine decided, and a resumed run must not decide again."""
        return {"preset": self.preset} | self._arithmetic | {"kernels": self.kernels}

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
        facts, clipped = self.data.describe(), self.units.clipped_actions
        notes = [
            "{steps:,} steps in {episodes:,} episodes, mean return {return_mean:.6g}".format(
                **facts
            )
        ]
        for role in ("observation", "action"):
            if fields := self.data.fields(role):
                notes.append(f"{role}s, {describe_fields(fields, facts[f'{role}_dim'])}")
        notes += self.data.remarks() + self._task_notes
        if self.data.held_out:
            notes.append(
                f"{len(self.data.held_out):,} episode(s) are held out of training, to test it"
            )
        elif self.holdout:
            notes.append("there is only one episode, so none is held out. See --episode-steps")
        if facts["unfinished_steps"]:
            notes.append(f"the last {facts['unfinished_steps']:,} steps are an episode cut short")
        if clipped:
            notes.append(f"{clipped:,} logged action values are clipped to the task's bounds")
        if not self.units.scaling.reward_std.any():
            notes.append(_equal_rewards_note(facts))
        origin = self.units.target_origin if self.target_return == self.units.target_return else ""
        if self.target_return is not None:
            notes.append(f"target return {self.target_return:.6g}{origin and f', {origin}'}")
        if self.simulator is not None:
            notes.append(
                f"evaluating in {self.env_id} with {self.simulator}: "
                f"{self.settings.eval_episodes} episodes"
            )
        return notes + self._kernel_notes


def _equal_rewards_note(facts: dict[str, Any]) -> str:
    if facts["return_min"] == facts["return_max"]:
        return "all rewards are equal, so the policy can only imitate the logs"
    return (
        "all rewards are equal, so the policy can only imitate the logs, "
        "and tells episodes apart by their length alone"
    )
