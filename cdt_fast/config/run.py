"""All that a user can ask of a run, in the groups that `train --help` shows."""

import dataclasses
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cdt_fast.config.file import read_config
from cdt_fast.config.layout import Layout
from cdt_fast.errors import InputError

VARIANT_NAME = r"[a-z][a-z0-9_-]{0,39}"  # it goes into the names of folders
DEFAULT_DATASET = "builtin:medium"
RewardSource = Literal["model", "true", "mean", "zero"]

if typing.TYPE_CHECKING:
    Source = str | Path | Any  # from Python, also arrays or a loaded dataset
    Method = str | Any  # from Python, also a Variant
    Env = str | Callable[[], Any]  # from Python, also a function that makes one
else:
    Source = str | Path | tuple[str, ...]
    Method = Env = str


@dataclass(frozen=True)
class Essentials:
    env: Env | None = None
    """hopper, halfcheetah, walker2d or a Gymnasium id. By default the data's, if any."""
    dataset: Source | None = None
    """Your log's path, d4rl:NAME, minari:ID or builtin:NAME; or several.
    By default builtin:medium, or for a short quick run a tenth of it."""
    variant: Method | None = None
    """cdt by default, or that of --init. cdt-v improves on the log."""
    steps: int | None = None
    """How long to train: 2,000 steps on a CPU (cdt-v: 4,000), and 100,000 on a GPU."""
    out: str | Path | None = None
    """The run's folder, new or empty. By default a new one under runs/."""


@dataclass(frozen=True)
class Start:
    """What a run starts from."""

    preset: Literal["auto", "paper", "quick"] = "auto"
    """It gives each setting that is left at None. auto is paper on a GPU and quick on a CPU."""
    seed: int | None = None
    """0 by default. Decides the weights, the windows, dropout and the evaluation's episodes."""
    init: str | Path | None = None
    """A run's folder or a policy file. Starts from its weights, with its scales and sizes."""
    resume: bool = False
    """Continue the run in --out, with its own settings. More --steps extend it."""
    dataset_steps: int | None = None
    """Size of built-in data. By default a set that you name is as large as D4RL's."""


@dataclass(frozen=True)
class Model:
    """What the policy aims for, and the sizes."""

    target_return: float | None = None
    """The return to ask for: the paper's for its tasks, else the best in the data."""
    action_error_threshold: float | None = None
    """e_a of Eq. 2: 0.38 for the paper's tasks, else 0.38 * action dimensions / 6."""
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


@dataclass(frozen=True)
class Optimiser:
    """How the weights and α move."""

    learning_rate: float | None = None
    """AdamW's peak rate, for both networks."""
    warmup_steps: int | None = None
    """Length of the linear warm-up: 10,000 in paper, a tenth of the run in quick."""
    decay: Literal["none", "cosine"] | None = None
    """What the rate does after the warm-up."""
    restarts: tuple[int, ...] = ()
    """Steps at which a cosine decay ends, and the rate warms up again. Extending a run adds one."""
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


@dataclass(frozen=True)
class Critic:
    """For cdt-v: the critic that is fitted before the policy."""

    discount: float | None = None
    """0.99. The critic looks about 1 / (1 − discount) steps ahead."""
    critic_steps: int | None = None
    """At most 10,000 updates of each network. A smaller log gets one a step, or 4,000."""
    critic_learning_rate: float | None = None
    """AdamW's peak rate, 0.002."""
    critic_weight_decay: float | None = None
    """AdamW's, 0.4."""
    critic_trace: float | None = None
    """V-trace's λ, 0.97."""
    critic_optimism: float | None = None
    """0.3: its targets weigh the better actions by 1 plus this, and the others by 1 less."""
    critic_step_scale: float | None = None
    """1: multiplies how far it moves the policy's actions. 0 only clones the better episodes."""


@dataclass(frozen=True)
class Monitoring:
    """Evaluations, logs and checkpoints."""

    eval_episodes: int | None = None
    """Episodes in an evaluation; 0 for none."""
    interim_episodes: int | None = None
    """Episodes in each evaluation before the last. By default all."""
    eval_every: int | None = None
    """Steps between evaluations. The last step is always evaluated."""
    log_every: int | None = None
    """Steps between lines of metrics.jsonl."""
    checkpoint_every: int | None = None
    """Steps between checkpoints."""
    holdout: float | None = None
    """The share of steps kept out of training to test it: 0 with a task, else 0.1 at most."""


@dataclass(frozen=True)
class Machine:
    """Where and how the run computes."""

    backend: Literal["auto", "triton", "cpu", "reference"] = "auto"
    """auto is triton on a GPU and cpu on a CPU. reference is plain PyTorch."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"
    """Of matrix products. auto is tf32 on a GPU, bf16 for quick on a CPU that has it, else fp32."""
    matmul: Literal["auto", "mkl", "onednn", "mm"] = "auto"
    """The cpu back end's matrix library. auto is onednn where it runs, then mkl, then mm."""
    kernels: Literal["auto", "layers", "parts"] = "auto"
    """Triton's: one for a whole layer, or one for each part of it. auto goes by the sizes."""


@dataclass(frozen=True)
class TrainConfig(Layout, Machine, Monitoring, Critic, Optimiser, Model, Start, Essentials):
    """Train a policy. A setting left at None comes from the preset, the task or the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, the folder of the run to continue.")

    def preset_on(self, gpu: bool) -> Literal["paper", "quick"]:
        return self.preset if self.preset != "auto" else "paper" if gpu else "quick"

    def given(self) -> dict[str, Any]:
        """The settings that are not left open."""
        values = ((x, getattr(self, x.name)) for x in dataclasses.fields(TrainConfig))
        return {f.name: x for f, x in values if type(x) is not type(f.default) or x != f.default}

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], /, **given: Any) -> "TrainConfig":
        """From TOML, or from a run's config.json. What is `given` overrides the file."""
        values, record = read_config(path, [cls], given)
        return Repeat(**values, record=record) if record else TrainConfig(**values)


@dataclass(frozen=True)
class Repeat(TrainConfig):
    """The settings of an earlier run."""

    record: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """All of its config.json, which also says how it computed, and on what."""
