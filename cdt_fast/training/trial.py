"""A short quick run that names no data is a trial. Its simulation must not outlast its training."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cdt_fast.config import DEFAULT_DATASET, TrainConfig
from cdt_fast.method.variants import settings_for

DATASET_STEPS, INTERIM_EPISODES = 100_000, 4


def with_data_named(
    config: TrainConfig, preset: str, saved: Mapping[str, Any]
) -> tuple[TrainConfig, str]:
    """Also gives what the run's first line must add to the data's name."""
    if config.dataset is not None:
        return config, ""
    config = dataclasses.replace(config, dataset=DEFAULT_DATASET)
    if config.dataset_steps is not None or not (steps := _dataset_steps(config, preset, saved)):
        return config, ""
    config = dataclasses.replace(config, dataset_steps=steps)
    if config.eval_episodes is None and config.interim_episodes is None:
        config = dataclasses.replace(config, interim_episodes=INTERIM_EPISODES)
    return config, f", only {steps:,} steps: --dataset {DEFAULT_DATASET} is the whole set"


def _dataset_steps(config: TrainConfig, preset: str, saved: Mapping[str, Any]) -> int | None:
    if saved:
        return saved.get("dataset_steps")
    usual = settings_for(TrainConfig(variant=config.variant), preset).steps
    is_short = settings_for(config, preset).first_leg <= usual
    return DATASET_STEPS if preset == "quick" and is_short else None
