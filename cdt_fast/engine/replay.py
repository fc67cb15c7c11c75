"""Records a step once, to replay it without Python, and refuses what a replay would get wrong.

A CUDA graph holds all of PyTorch's ops by itself. On a CPU, this puts them on the tape.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cdt_fast.engine import graph
from cdt_fast.engine.runtime import Runtime
from cdt_fast.errors import InputError
from cdt_fast.ops.cpu import tape

aten = torch.ops.aten
# These reach a tensor's values without any op.
READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__)
STAY_IN_TENSORS = "Keep it in tensors, with torch.where for a choice, and return it as a metric"


def record(
    step: Callable[[], None], runtime: Runtime, python_state: Callable[[], Any]
) -> Callable[[], None]:
    """Returns what replays `step`. That really runs a few times, which the caller must undo."""
    recording = tape.Tape()

    def check() -> None:
        step()  # a first call may fill caches
        before = python_state()
        with _watching() as first:
            step()
        with _watching(recording if runtime.taped else None) as second:
            recording.record(step)
        if first != second or before != python_state():
            _refuse(
                "changes in Python from one call to the next",
                "Compute what varies from learner.steps_done or learner.random",
            )

    if not runtime.taped:
        return graph.capture(step, runtime.device, warm_up=check)
    check()
    return recording.replay


@contextlib.contextmanager
def _watching(recording: tape.Tape | None = None) -> Iterator[list[Any]]:
    """Yields a log of the ops inside, with each Python number that they are given."""
    with _NoReads(), _Ops(recording) as ops:
        yield ops.log


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS and not tape.is_inside():
            _refuse(f"reads a tensor into Python, with {func.__name__}", STAY_IN_TENSORS)
        return func(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, recording: tape.Tape | None) -> None:
        super().__init__()
        self.recording = recording
        self.log: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would spend seconds importing its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if tape.is_inside():
            return op(*args, **kwargs)
        _check(op, args, kwargs)
        result = op(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        with torch._C.DisableTorchFunction():
            if op is aten.lift_fresh.default:  # torch.tensor(...), which later ops may change
                if result.is_cuda:
                    _refuse("copies numbers to the GPU", "Make them a buffer of a module")
                self.log.append(repr(result.tolist()))
                op, args, given = aten.clone.default, (result.clone(),), []
            if op is not aten.detach.default:  # autograd makes these as it pleases
                self.log.append(
                    (op, [x.shape if isinstance(x, Tensor) else repr(x) for x in given])
                )
            if self.recording is not None:
                _put_on(self.recording, op, args, kwargs, given, result)
        return result


def _put_on(recording: tape.Tape, op: Any, args: Any, kwargs: Any, given: Any, result: Any) -> None:
    inputs = {x.untyped_storage().data_ptr() for x in given if isinstance(x, Tensor)}
    outputs = [
        x.detach()
        if isinstance(x, Tensor) and x.untyped_storage().data_ptr() not in inputs
        else None
        for x in tree_leaves(result)
    ]
    writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
    if writes or any(x is not None for x in outputs):  # all else is a view
        args, kwargs = tree_map_only(Tensor, recording.unleased, (args, kwargs))
        recording.note(_again, (op, args, kwargs, outputs))


def _again(op: Any, args: Any, kwargs: Any, outputs: list[Tensor | None]) -> None:
    for output, result in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
        if output is not None:
            output.copy_(result)


def _check(op: Any, args: Any, kwargs: Any) -> None:
    if torch.Tag.data_dependent_output in op.tags:
        _refuse("reads a number from a tensor, as item() or an `if` does", STAY_IN_TENSORS)
    by_position = op is aten.index.Tensor and all(
        x is None or x.dtype != torch.bool for x in args[1]
    )
    if torch.Tag.dynamic_output_shape in op.tags and not by_position:
        _refuse(f"makes a tensor whose shape depends on values, in {op}", "Multiply by a mask")
    if torch.Tag.nondeterministic_seeded in op.tags:
        arguments = op._schema.arguments
        named = {x.name: x.default_value for x in arguments} | kwargs
        named |= dict(zip((x.name for x in arguments), args, strict=False))
        if named.get("dropout_p", named.get("dropout", 1)):
            _refuse(
                f"draws from PyTorch's generator, in {op}, which no checkpoint holds",
                "Draw from learner.random",
            )


def _refuse(what: str, advice: str) -> NoReturn:
    raise InputError(
        f"the variant's step {what}. A step is recorded once and replayed, so that would go wrong. "
        f"{advice}, or use --backend reference, which replays nothing."
    )
