"""Whole runs on the GPU's path, with stand-ins for the driver, the compiler and CUDA's graphs.

Prints what each scene compiled and launched, as JSON. It is a script because a process that
interprets Triton cannot compile it. No kernel computes anything.

    python -m tests.training.stand_in FOLDER
"""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import triton

from cdt_fast import CDT, TrainConfig, Trainer
from cdt_fast.ops.triton.ahead import _Pool
from cdt_fast.reporter import Reporter
from cdt_fast.training import plan
from tests.helpers import episodes
from tests.ops.compile_kernels import AbsentGpu

FLAGS = {"device": "cpu", "backend": "triton", "preset": "quick", "steps": 2, "batch_size": 2}
FLAGS |= {"width": 16, "heads": 1, "layers": 1, "context": 11, "eval_episodes": 0}
LOGS = episodes([12] * 4, 17, 6)


class Binary:
    function = metadata = packed_metadata = None

    def __init__(self, name, launched):
        self.src = name
        self.launch_metadata, self.run = lambda *_: None, lambda *_: launched.add(name)


class Scene(Reporter):
    """Starts with nothing compiled, and notes what happens. Subclasses break something."""

    def __init__(self):
        self.ahead, self.late, self.lines, self.launched = [], [], [], set()
        self.started, self.launchers, self.error, self.mended = [], [], None, False

    def line(self, text):
        self.lines.append(text)

    def compile(self, source, **_):
        name = f"{source.name} {source.hash()}"
        is_ahead = threading.current_thread().name.startswith("compile")
        (self.ahead if is_ahead else self.late).append(name)
        return Binary(name, self.launched)

    def launcher(self, name, metadata):
        self.launchers.append(name)

    def load(self, *args, load=plan.load_data):
        self.started.append(self.submit.call_count)
        return load(*args)

    def trainer(self, **changes):
        return Trainer(TrainConfig(**FLAGS | {"dataset": LOGS} | changes), self)

    def play(self, action):
        for kernel in KERNELS:
            kernel.device_caches.clear()
        with (
            mock.patch("triton.compiler.compile", self.compile),
            mock.patch.object(AbsentGpu, "launcher_cls", self.launcher, create=True),
            mock.patch.object(plan, "load_data", self.load),
            mock.patch.object(_Pool, "submit", autospec=True, side_effect=_Pool.submit) as submit,
        ):
            self.submit = submit
            action(self)
        threads = [x.name for x in threading.enumerate() if x.name.startswith("compile")]
        names = "ahead", "late", "launchers", "lines", "started", "error"
        noted = {name: getattr(self, name) for name in names}
        return noted | {"launched": sorted(self.launched), "threads": threads}

    def fails_and_runs_again(self):
        try:
            self.trainer()
        except (ValueError, KeyboardInterrupt) as error:
            self.error = [repr(error), len(self.ahead), self.submit.call_count]
        self.mended = True
        with ThreadPoolExecutor(1) as other:  # would hang on a lock that was left held
            other.submit(self.trainer).result()


class Stalled(Scene):
    """Nothing compiles until the pool gives up."""

    def compile(self, source, **options):
        while not (self.mended or self.submit.call_args.args[0].gives_up):
            time.sleep(0.01)
        return super().compile(source, **options)


class BadData(Stalled):
    def load(self, *args):
        if not self.mended:
            raise ValueError("bad data")
        return super().load(*args)


class CtrlC(Stalled):
    def line(self, text):
        if text == "compiling the kernels" and not self.mended:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()


class BadKernel(Scene):
    def compile(self, source, **options):
        if source.name == "layer_backward" and not self.mended:
            raise ValueError("bad kernel")
        return super().compile(source, **options)


class Caching(CDT):
    name, shared, ones = "caching", torch.nn.Linear(1, 1).requires_grad_(False), None

    def modules(self, size):
        return {"shared": self.shared}

    def step(self, learner, batch):
        self.ones = torch.ones_like(batch.rewards) if self.ones is None else self.ones
        return super().step(learner, batch._replace(rewards=batch.rewards.clone().copy_(self.ones)))


class Reading(CDT):
    name, has_read = "reading", False

    def step(self, learner, batch):
        self.has_read = self.has_read or batch.lengths.sum().item() >= 0
        return super().step(learner, batch)


def main(folder):
    def fit(name, **changes):
        def action(scene):
            trainer = scene.trainer(out=Path(folder, name), **changes)
            trainer.engine.learner.schedule.clock[1] = 2  # as kernels would, so that it refits
            trainer.fit()

        return action

    def in_threads(scene):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda seed: scene.trainer(seed=seed), range(3)))

    scenes = {
        "a task": (Scene, fit("task", env="walker2d")),
        "logs alone": (Scene, fit("logs", holdout=0.25)),
        "a critic": (Scene, fit("critic", variant="cdt-v", holdout=0)),
        "threads": (Scene, in_threads),
        "caching": (Scene, lambda scene: scene.trainer(variant=Caching())),
        "reading": (Scene, lambda scene: scene.trainer(variant=Reading())),
        "bad data": (BadData, Scene.fails_and_runs_again),
        "ctrl-c": (CtrlC, Scene.fails_and_runs_again),
        "bad kernel": (BadKernel, Scene.fails_and_runs_again),
    }
    triton.runtime.driver.set_active(AbsentGpu(90))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stand_ins = {
        "cdt_fast.engine.graph.capture": lambda step, device, warm_up=None: step() or step,
        "cdt_fast.engine.selfcheck.fail": mock.Mock(),
        "cdt_fast.acting.selfcheck.fail": mock.Mock(),
        "cdt_fast.training.callbacks.Plots.on_end": mock.Mock(),
        "cdt_fast.training.callbacks.Verdict.on_end": mock.Mock(),
        "cdt_fast.engine.runtime.Runtime.graphed": True,
        "cdt_fast.engine.runtime.Runtime.for_evaluation": lambda runtime: runtime,
        "cdt_fast.ops.triton.launcher.Launcher.empty": zeros,
        "os.sched_getaffinity": lambda _: {0, 1},
    }
    with contextlib.ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(mock.patch(name, stand_in))
        print(json.dumps({name: kind().play(action) for name, (kind, action) in scenes.items()}))


def zeros(kernels, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=kernels.device)


KERNELS = [x for x in gc.get_objects() if type(x) is triton.JITFunction]

if __name__ == "__main__":
    main(sys.argv[1])
