"""A run's settings, their presets and their limits."""

from cdt_fast.config.layout import NONE, Layout
from cdt_fast.config.limits import LIMITS, check_indexable, flag, within_limits
from cdt_fast.config.merge import CHOICES, SIZES
from cdt_fast.config.run import (
    DEFAULT_DATASET,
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
    "resolve_settings",
    "within_limits",
]
