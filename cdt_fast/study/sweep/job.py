"""One run of a sweep: the function that a local process and a Ray task both call."""

import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cdt_fast.config import Layout, TrainConfig
from cdt_fast.data.store import Dataset
from cdt_fast.errors import CdtError
from cdt_fast.evaluation.rollout import evaluate
from cdt_fast.method.declaration import reward_sources, takes_target
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import folder
from cdt_fast.study.sweep.result import RESULT, VERSION
from cdt_fast.training.interrupts import Interrupts
from cdt_fast.training.trainer import Trainer

CONTROLS = ("true", "mean")


class Order(NamedTuple):
    config: TrainConfig
    out: Path
    target_returns: tuple[float, ...] = ()


def with_data(config: TrainConfig, data: Dataset) -> TrainConfig:
    """The data is already read, so the settings that say how are left out."""
    return dataclasses.replace(config, dataset=data, dataset_steps=None, **Layout().layout())


def run_job(
    order: Order,
    threads: int,
    data: Dataset,
    reporter: Reporter = SILENT,
    interrupts: Interrupts | None = None,
) -> str | None:
    """Train or resume the run, then evaluate its controls. Returns why it failed, if it did."""
    torch.set_num_threads(threads)  # sums are split by thread, so the count decides the last bits
    started, cpu_started = time.monotonic(), time.process_time()
    try:
        order.out.mkdir(parents=True, exist_ok=True)
        config = dataclasses.replace(with_data(order.config, data), out=order.out, resume=True)
        trainer = Trainer(config, reporter)
        trainer.fit(interrupts=interrupts)
        controls = _controls(trainer, order.target_returns, interrupts)
        times = {
            "seconds": time.monotonic() - started,
            "cpu_seconds": time.process_time() - cpu_started,
        }
        folder.RunFolder(order.out).write_json(RESULT, controls | times, VERSION)
    except (CdtError, OSError) as error:
        return str(error)
    except Exception as error:  # such as a GPU out of memory: the other runs must go on
        return f"{type(error).__name__}: {error}"
    return None


def _controls(
    trainer: Trainer, targets: tuple[float, ...], interrupts: Interrupts | None
) -> dict[str, Any]:
    """The policy with other reward sources and targets, from its own evaluation's starts."""
    task, settings = trainer.plan.task, trainer.settings
    networks = trainer.plan.variant.networks
    if task is None or not settings.eval_episodes or not takes_target(networks):
        return {}

    def scores(source: str, target: float | None = None) -> dict[str, float | None]:
        policy, check = trainer.policy(source), interrupts.check if interrupts else None
        return evaluate(policy, task, settings.eval_episodes, settings.seed, target, check)

    sources = reward_sources(networks)
    return {
        "controls": {source: scores(source) for source in CONTROLS if "model" in sources},
        "targets": {source: [scores(source, x) for x in targets] for source in sources if targets},
    }
