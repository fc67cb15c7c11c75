"""One run of a sweep: the function that a local process and a Ray task both call."""

import dataclasses
import time
from pathlib import Path

import torch

from cdt_fast.config import TrainConfig
from cdt_fast.data.store import Dataset
from cdt_fast.envs.rollout import evaluate
from cdt_fast.errors import CdtError
from cdt_fast.reporter import SILENT, Reporter
from cdt_fast.runs import folder
from cdt_fast.study.manifest import RESULT
from cdt_fast.trainer import Trainer

CONTROLS = ("true", "mean")


def run_job(
    config: TrainConfig,
    out: Path,
    threads: int,
    reporter: Reporter = SILENT,
    data: Dataset | None = None,
) -> str | None:
    """Train or resume the run, then evaluate its controls. Returns why it failed, if it did."""
    torch.set_num_threads(threads)  # sums are split by thread, so the count decides the last bits
    started, cpu_started = time.monotonic(), time.process_time()
    try:
        out.mkdir(parents=True, exist_ok=True)
        trainer = Trainer(dataclasses.replace(config, out=out, resume=True), reporter, data)
        trainer.fit()

        task, settings, controls = trainer.plan.task, trainer.settings, {}
        if task is not None and settings.eval_episodes and settings.variant != "dt":
            for source in CONTROLS:  # from the same starts as the run's own evaluation
                policy = trainer.policy(source)
                controls[source] = evaluate(policy, task, settings.eval_episodes, settings.seed)
        times = {
            "seconds": time.monotonic() - started,
            "cpu_seconds": time.process_time() - cpu_started,
        }
        folder.RunFolder(out).write_json(RESULT, {"controls": controls, **times})
    except (CdtError, OSError) as error:
        return str(error)
    except Exception as error:  # such as a GPU out of memory: the other runs must go on
        return f"{type(error).__name__}: {error}"
    return None
