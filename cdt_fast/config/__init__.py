"""A run's settings, their presets and their limits."""

from cdt_fast.config.file import read_config
from cdt_fast.config.layout import NONE, Layout
from cdt_fast.config.limits import LIMITS, check_indexable, flag, within_limits
from cdt_fast.config.run import (
    CHOICES,
    DEFAULT_DATASET,
    SIZES,
    VARIANT_NAME,
    Env,
    RewardSource,
    Source,
    TrainConfig,
)
from cdt_fast.config.settings import PRESETS, Settings, resolve_settings

__all__ = [
    "CHOICES",
    "DEFAULT_DATASET",
    "LIMITS",
    "NONE",
    "PRESETS",
    "SIZES",
    "VARIANT_NAME",
    "Env",
    "Layout",
    "RewardSource",
    "Settings",
    "Source",
    "TrainConfig",
    "check_indexable",
    "flag",
    "read_config",
    "resolve_settings",
    "within_limits",
]
