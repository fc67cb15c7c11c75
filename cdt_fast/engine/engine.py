"""One whole step, sampling included: run directly, or replayed from a CUDA graph or a tape."""

from collections.abc import Callable

from torch import Tensor

from cdt_fast.config import Settings
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.store import Dataset
from cdt_fast.engine import replay
from cdt_fast.engine.feeds import choose_feed
from cdt_fast.engine.runtime import Runtime
from cdt_fast.method.learner import Learner
from cdt_fast.method.networks import Architecture

Snapshot = dict[str, Tensor]  # a copy of all that one step hands to the next


def steps_in(state: Snapshot) -> int:
    return int(state["clock"][1])


class Engine:
    """Build it inside `runtime.active()`."""

    def __init__(
        self,
        data: Dataset,
        scaling: Scaling,
        size: Architecture,
        settings: Settings,
        runtime: Runtime,
    ) -> None:
        self.data, self.scaling, self.runtime = data, scaling, runtime
        self.learner = Learner(size, settings, runtime.ops, runtime.device)
        self.feed = choose_feed(data, scaling, settings, runtime)
        self.steps_done = 0  # the host's copy of the clock
        self._replay: Callable[[], None] | None = None
        if runtime.replays:
            untrained = self.snapshot()  # recording runs the step, and must not train
            self.feed.stage(0)
            self._replay = replay.record(self.device_step, runtime, self._python_state)
            self.restore(untrained)

    def device_step(self) -> None:
        """What the graph captures. All that differs between steps is in tensors."""
        self.feed.draw(self.learner.schedule.clock)
        self.learner.step(self.feed.batch)

    def _python_state(self) -> list[dict[str, object]]:
        """The numbers and lists of a variant and its modules, which no replay would change."""
        variant, modules = self.learner.variant, self.learner.modules.values()
        owners = variant, type(variant), *(part for x in modules for part in x.modules())
        kept = [
            {k: x for k, x in vars(y).items() if isinstance(x, int | float | list)} for y in owners
        ]
        return [{k: len(x) if isinstance(x, list) else x for k, x in y.items()} for y in kept]

    def step(self, replay: bool = True) -> None:
        self.feed.stage(self.steps_done)
        if replay and self._replay is not None:
            self._replay()
        else:
            with self.runtime.active():
                self.device_step()
        self.steps_done += 1

    def snapshot(self) -> Snapshot:
        return {name: tensor.clone() for name, tensor in self.learner.state().items()}

    def restore(self, state: Snapshot) -> None:
        self.learner.load_state(state)
        self.steps_done = steps_in(state)
