"""A run's settings, their presets and their limits."""

import dataclasses
import math
import numbers
import os
import reprlib
import typing
from collections.abc import Hashable, Iterable, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cdt_fast.errors import InputError

VARIANT_NAME = r"[a-z][a-z0-9_-]{0,39}"  # it goes into the names of folders
RewardSource = Literal["model", "true", "mean", "zero"]
NONE = "none"  # in place of a column's name: ignore those with a usual name


if typing.TYPE_CHECKING:
    Source = str | Path | Any  # from Python, also arrays or a loaded dataset
    Method = str | Any  # from Python, also a Variant
else:
    Source = str | Path
    Method = str


@dataclass(frozen=True)
class Layout:
    """How to read a dataset whose names are not the usual ones."""

    observation_columns: tuple[str, ...] = ()
    """Columns, arrays or dictionary keys, in order. * and ? are wildcards."""
    action_columns: tuple[str, ...] = ()
    """The same for actions."""
    reward_column: str | None = None
    """The reward for each row's action."""
    episode_column: str | None = None
    """A column whose value changes where an episode begins."""
    end_flags: tuple[str, ...] = ()
    """The flags that end an episode. By default all that have a usual name."""
    episode_steps: int | None = None
    """Cuts longer episodes, or a log with no ends, into pieces of this many steps."""
    decimal_comma: bool = False
    """Numbers in the CSV look like 1,5."""
    continuous_actions: bool = False
    """Whole-number actions are levels of a continuous control, not discrete choices."""
    encoding: str | None = None
    """A CSV's encoding, such as cp1252 or utf-16. By default UTF-8."""
    start_flags: tuple[str, ...] = ()
    """The flags that mark an episode's first row."""
    step_column: str | None = None
    """A count or a time that puts an episode's rows in order. none ignores the usual ones."""
    worker_column: str | None = None
    """Tells apart parallel runs whose rows alternate. none ignores the usual ones."""
    between_files: Literal["join", "end"] | None = None
    """Whether an unfinished episode goes on in a folder's next file, if nothing there says."""
    one_step_episodes: bool = False
    """Many episodes of one step are real, and not a misread flag."""
    keep_extremes: bool = False
    """Lone values far from the rest are real, and movements lost to float32 do not matter."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field.name, field.type, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {self.encoding} is not known. Usual ones are utf-8, cp1252 and utf-16."
            ) from None

    def layout(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Layout)}


@dataclass(frozen=True)
class _RunFlags:
    env: str | None = None
    """hopper, halfcheetah, walker2d, or a Gymnasium id. By default the dataset's, if it has one."""
    dataset: Source = "builtin:medium"
    """A path, d4rl:NAME, minari:ID, builtin:medium, builtin:medium-replay or the like."""
    dataset_steps: int | None = None
    """Size of built-in data. By default that of D4RL's set of the same name."""
    variant: Method = "cdt"
    """The method, or a baseline."""
    preset: Literal["auto", "paper", "quick"] = "auto"
    """auto is paper on a GPU and quick on a CPU."""
    backend: Literal["auto", "triton", "cpu", "reference"] = "auto"
    """auto is triton on a GPU and cpu on a CPU. reference is plain PyTorch."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"
    """Of matrix products. auto is tf32 on a GPU that has it, else fp32."""
    matmul: Literal["auto", "mkl", "onednn", "mm"] = "auto"
    """The cpu back end's matrix library. auto goes by the kind of processor."""
    kernels: Literal["auto", "layers", "parts"] = "auto"
    """Triton's: one for a whole layer, or one for each part of it. auto goes by the sizes."""
    seed: int = 0
    """Decides the weights, the windows, the dropout masks and the evaluation's episodes."""
    out: str | Path | None = None
    """The run's folder, new or empty. By default a new one under runs/."""
    resume: bool = False
    """Continue the run in --out from its checkpoint, with the same settings."""
    target_return: float | None = None
    """The return to ask for: the paper's for its tasks, else the best in the data."""
    action_error_threshold: float | None = None
    """e_a of Eq. 2: 0.38 for the paper's tasks, else 0.38 * action dimensions / 6."""

    steps: int | None = None
    """Steps of Algorithm 1."""
    batch_size: int | None = None
    """Windows in a batch."""
    context: int | None = None
    """K, the steps in a window."""
    width: int | None = None
    """Embedding dimension."""
    layers: int | None = None
    """Blocks in each transformer."""
    heads: int | None = None
    """Attention heads; they must divide the width."""
    dropout: float | None = None
    """On embeddings, attention weights and both residual branches."""
    learning_rate: float | None = None
    """AdamW's peak rate, for both networks."""
    warmup_steps: int | None = None
    """Length of the linear warm-up: 10,000 in paper, a tenth of the run in quick."""
    decay: Literal["none", "cosine"] | None = None
    """What the rate does after the warm-up."""
    weight_decay: float | None = None
    """AdamW's, on all weights."""
    gradient_clip: float | None = None
    """The largest gradient norm of each network."""
    alpha_learning_rate: float | None = None
    """Adam's rate for log α."""
    alpha_min: float | None = None
    """The floor of α: 0.3 in paper and 10 in quick. 0 is the literal paper."""
    alpha_max: float | None = None
    """The cap of α."""
    eval_episodes: int | None = None
    """Episodes in an evaluation; 0 for none."""
    interim_episodes: int | None = None
    """Episodes in each evaluation before the last, which only feed the curves. By default all."""
    eval_every: int | None = None
    """Steps between evaluations. The last step is always evaluated."""
    log_every: int | None = None
    """Steps between lines of metrics.jsonl."""
    checkpoint_every: int | None = None
    """Steps between checkpoints."""
    holdout: float | None = None
    """The share of steps kept out of training to test it: 0 with a task, else 0.1 at most."""


@dataclass(frozen=True)
class TrainConfig(Layout, _RunFlags):
    """Train a policy. A setting left at None comes from the preset, the task or the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, the folder of the run to continue.")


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
    weight_decay: float = 1e-4
    gradient_clip: float = 0.25
    alpha_learning_rate: float = 2e-5
    alpha_min: float = 0.3
    alpha_max: float = 100.0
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
        self.check_indexable()

    def check_indexable(self, features: int = 0) -> None:
        # The largest pass is the reward model's: two copies of the batch, two tokens a step.
        advice = "Lower --batch-size, --context, --width or --heads."
        tokens = 4 * self.batch_size * self.context
        check_indexable(tokens, features, self.width, self.heads, self.context, advice)


def check_indexable(
    tokens: int, features: int, width: int, heads: int, context: int, advice: str
) -> None:
    """Kernels index with 32 bits. A token's longest row is its inputs, its MLP's or its scores."""
    if tokens * max(features, 4 * width, 4 * heads * context) >= 2**31:
        raise InputError(f"one layer's activations would exceed 2^31 numbers. {advice}")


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

LIMITS: dict[str, tuple[float, float]] = {
    "dataset_steps": (1, 100_000_000),
    "seed": (0, 2**32 - 1),
    "target_return": (-1e30, 1e30),
    "action_error_threshold": (0, 1e6),
    "steps": (1, 10_000_000),
    "batch_size": (1, 16_384),
    "context": (1, 1_024),
    "width": (2, 1_024),
    "layers": (1, 64),
    "heads": (1, 1_024),
    "dropout": (0, 0.9),
    "learning_rate": (0, 1e6),
    "warmup_steps": (0, 10_000_000),
    "weight_decay": (0, 1e6),
    "gradient_clip": (1e-9, 1e30),
    "alpha_learning_rate": (0, 1e6),
    "alpha_min": (0, 1e6),
    "alpha_max": (1e-6, 1e6),
    "eval_episodes": (0, 1_000),
    "interim_episodes": (1, 1_000),
    "episodes": (1, 1_000),
    "episode_steps": (1, 2**31 - 1),
    "holdout": (0, 0.5),
    "workers": (1, 1_024),
    "threads": (1, 1_024),
    "gpus_per_run": (0.01, 1),
    "eval_every": (1, math.inf),
    "log_every": (1, 100_000),
    "checkpoint_every": (1, math.inf),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def within_limits(name: str, value: Any, whole: bool = True, called: str | None = None) -> Any:
    """`value` as a Python int or float, if it is one and within `LIMITS[name]`."""
    low, high = LIMITS[name]
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real)
    if isinstance(value, bool) or not (is_number and low <= value <= high):
        low_text, high_text = (f"{x:,.0f}" if whole else f"{x:g}" for x in (low, high))
        span = f"of at least {low_text}" if high == math.inf else f"from {low_text} to {high_text}"
        raise InputError(
            f"{called or flag(name)} must be a {'whole ' if whole else ''}number {span}, "
            f"not {value!r}."
        )
    return int(value) if whole else float(value)


def _checked(name: str, annotation: Any, value: Any) -> Any:
    """`value` as its field's type. Python callers, unlike the command line, can pass anything."""
    options = (annotation, *typing.get_args(annotation))
    literals = [x for x in options if typing.get_origin(x) is Literal]
    if name == "dataset" or (value is None and type(None) in options):
        return value  # a dataset's reader judges it
    if name == "variant" and hasattr(value, "networks"):
        return value  # a user's own, which `check_variant` judges
    if name in LIMITS:
        return within_limits(name, value, whole=int in options)
    if annotation == tuple[str, ...]:
        names = [value] if isinstance(value, str) else () if value is None else value
        if isinstance(names, Iterable) and not isinstance(names, Set | bytes):
            return tuple(map(str, names))
        wanted = "a name or a list of names"
    elif literals:
        if isinstance(value, str) and value in typing.get_args(literals[0]):
            return value
        wanted = f"one of {', '.join(typing.get_args(literals[0]))}"
    elif annotation is bool:
        if isinstance(value, Hashable) and value in {True, False, None}:
            return bool(value)
        wanted = "True or False"
    elif isinstance(value, str) or (Path in options and isinstance(value, os.PathLike)):
        return value
    elif name == "device" and type(value).__name__ == "device":  # torch's, which is slow to import
        return str(value)
    else:
        wanted = "a path" if Path in options else "a name, as text"
    raise InputError(f"{flag(name)} must be {wanted}, not {reprlib.repr(value)}.")


def resolve_settings(config: TrainConfig, preset: str) -> Settings:
    """The preset, overridden by what the user set."""
    given = {
        field.name: value
        for field in dataclasses.fields(Settings)
        if (value := getattr(config, field.name)) is not None
    }
    if "alpha_max" in given:
        given.setdefault("alpha_min", min(PRESETS[preset].alpha_min, given["alpha_max"]))
    if preset == "quick":
        given.setdefault("warmup_steps", given.get("steps", PRESETS["quick"].steps) // 10)
    return dataclasses.replace(PRESETS[preset], **given)
