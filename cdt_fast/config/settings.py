"""A run's hyperparameters, and their presets."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from cdt_fast.config.limits import check_indexable
from cdt_fast.config.run import Method, TrainConfig
from cdt_fast.errors import InputError

# These leave the weights alone.
CADENCES = ("eval_episodes", "interim_episodes", "eval_every", "log_every", "checkpoint_every")


@dataclass(frozen=True)
class Settings:
    """The hyperparameters once all are known. The defaults are the paper's."""

    variant: Method = "cdt"
    seed: int = 0
    action_error_threshold: float = 0.38
    steps: int = 100_000
    batch_size: int = 64
    context: int = 20
    width: int = 128
    layers: int = 3
    heads: int = 1
    dropout: float = 0.1
    learning_rate: float = 1e-4
    warmup_steps: int = 10_000
    decay: Literal["none", "cosine"] = "none"
    restarts: tuple[int, ...] = ()
    weight_decay: float = 1e-4
    gradient_clip: float = 0.25
    alpha_learning_rate: float = 2e-5
    alpha_min: float = 0.3
    alpha_max: float = 100.0
    discount: float = 0.99
    critic_steps: int = 10_000
    critic_learning_rate: float = 2e-3
    critic_weight_decay: float = 0.4  # with little, V learns each logged fall by heart
    critic_trace: float = 0.97  # a shorter one leans on V's slopes, and Walker2d then falls more
    critic_optimism: float = 0.3
    critic_step_scale: float = 1.0
    eval_episodes: int = 100
    interim_episodes: int | None = None
    eval_every: int = 10_000
    log_every: int = 500
    checkpoint_every: int = 10_000

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"--heads {self.heads} does not divide --width {self.width}.")
        if self.alpha_min > self.alpha_max:
            raise InputError(f"--alpha-min {self.alpha_min} is above --alpha-max {self.alpha_max}.")
        if self.restarts and self.decay != "cosine":
            raise InputError("--restarts begin a decay again, so they need --decay cosine.")
        self.check_indexable()

    @property
    def first_leg(self) -> int:
        """The steps before any extension. What goes by these lets a run be made again in one go."""
        return min((*self.restarts, self.steps))

    def check_indexable(self, features: int = 0) -> None:
        # The largest pass is the reward model's: two copies of the batch, two tokens a step.
        advice = "Lower --batch-size, --context, --width or --heads."
        tokens = 4 * self.batch_size * self.context
        check_indexable(tokens, features, self.width, self.heads, self.context, advice)


PRESETS = {
    "paper": Settings(),
    "quick": Settings(
        steps=2_000,
        context=10,
        width=64,
        layers=2,
        dropout=0.0,
        learning_rate=1e-3,
        decay="cosine",
        alpha_learning_rate=5e-3,
        alpha_min=10.0,  # below it, the pull of the next reward topples Hopper: docs/results.md
        eval_episodes=20,
        eval_every=500,
        log_every=20,
        checkpoint_every=500,
    ),
}


def resolve_settings(config: TrainConfig, preset: str, /, **changes: Any) -> Settings:
    """The preset, overridden by a variant's `changes` to it, and those by what the user set."""
    given = changes | {name: x for name, x in config.given().items() if hasattr(Settings, name)}
    if "alpha_max" in given:
        given.setdefault("alpha_min", min(PRESETS[preset].alpha_min, given["alpha_max"]))
    steps = given.get("steps", PRESETS[preset].steps)
    given["restarts"] = tuple(sorted({step for step in config.restarts if step < steps}))
    settings = dataclasses.replace(PRESETS[preset], **given)
    if preset == "quick" and "warmup_steps" not in given:
        return dataclasses.replace(settings, warmup_steps=settings.first_leg // 10)
    return settings
