"""A short quick run that names no data is a trial. Its simulation must not outlast its training."""

import dataclasses

from cdt_fast.config import DEFAULT_DATASET, TrainConfig
from cdt_fast.method.variants import settings_for

DATASET_STEPS, INTERIM_EPISODES = 100_000, 4


def with_data_named(config: TrainConfig, preset: str, resumes: bool) -> tuple[TrainConfig, str]:
    """Also gives what the run's first line must add to the data's name."""
    if config.dataset is not None:
        return config, ""
    config = dataclasses.replace(config, dataset=DEFAULT_DATASET)
    usual = settings_for(TrainConfig(variant=config.variant), preset).steps
    is_short = preset == "quick" and settings_for(config, preset).first_leg <= usual
    if resumes or config.dataset_steps is not None or not is_short:
        return config, ""
    config = dataclasses.replace(config, dataset_steps=DATASET_STEPS)
    if config.eval_episodes is None and config.interim_episodes is None:
        config = dataclasses.replace(config, interim_episodes=INTERIM_EPISODES)
    return config, f", only {DATASET_STEPS:,} steps: --dataset {DEFAULT_DATASET} is the whole set"
