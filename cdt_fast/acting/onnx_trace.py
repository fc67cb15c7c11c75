"""Runs a function of tensors once, and writes each PyTorch call on its inputs as ONNX nodes.

PyTorch's own exporter takes seconds, most of them to import its compiler. Here shapes are fixed,
so each call's result gives its own, and whatever does not depend on an input is a constant.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils._pytree import tree_leaves

from cdt_fast.acting.onnx_graph import Graph, Typed
from cdt_fast.errors import CdtError

LAYOUT = ("shape", "dtype", "device", "dim", "ndim", "numel", "len")  # the same for every input


def trace(
    function: Callable[..., Mapping[str, Tensor]], inputs: Mapping[str, Tensor]
) -> onnx.GraphProto:
    """`function` takes the inputs by name, and names its outputs."""
    tracer = _Tracer()
    for name, x in inputs.items():
        tracer.bind(x, name)
    with tracer:
        outputs = function(**inputs)
    named = {name: tracer.typed(x) for name, x in outputs.items()}
    return tracer.graph.to_proto(map(tracer.typed, inputs.values()), named)


@wrap_torch_function(lambda *tensors: tensors)
def lazy_where(condition: Tensor, costly: Tensor, cheap: Tensor) -> Tensor:
    """`where` on one condition. The graph computes only the side that it takes."""
    return torch.where(condition, costly, cheap)


class _Traced(NamedTuple):
    tensor: Tensor  # held, so that no other takes its id
    version: int
    name: str


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self._traced: dict[int, _Traced] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        traced = [self._traced[id(x)] for x in tree_leaves((args, kwargs)) if id(x) in self._traced]
        if not traced or call in LAYOUT:
            return func(*args, **kwargs)
        if call not in RULES:
            raise CdtError(f"the export has no ONNX for {call}. Add it to RULES in {__name__}.")
        if any(x.tensor._version != x.version for x in traced):
            raise CdtError(f"the export cannot follow a write to a view of what {call} reads.")
        result = func(*args, **kwargs)
        names = RULES[call](self, result, *args, **kwargs)
        for tensor, name in zip(tree_leaves(result), tree_leaves(names), strict=True):
            self.bind(tensor, name)
        return result

    def bind(self, tensor: Tensor, name: str) -> None:
        self._traced[id(tensor)] = _Traced(tensor, tensor._version, name)

    def value(self, x: Tensor | float, dtype: torch.dtype | None = None) -> str:
        """Its name in the graph, as that type."""
        if (traced := self._traced.get(id(x))) is None:
            return self.graph.constant(torch.as_tensor(x, dtype=dtype).numpy(force=True))
        if dtype is None or dtype == traced.tensor.dtype:
            return traced.name
        return self.graph.add("Cast", traced.name, to=_onnx_type(dtype))

    def typed(self, x: Tensor) -> Typed:
        return Typed(self.value(x), x.numpy(force=True).dtype, tuple(x.shape))

    def reshaped(self, name: str, old: Sequence[int], new: Sequence[int]) -> str:
        """Each node costs a runtime about as much as a small product, so reshapes are merged."""
        if tuple(old) == tuple(new):
            return name
        node = self.graph.nodes.get(name)
        source = node.inputs[0] if node and node.op == "Reshape" else name
        return self.graph.add("Reshape", source, new)


def _onnx_type(dtype: torch.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


def _elementwise(op: str, t: _Tracer, result: Tensor, *operands: Any) -> str:
    return t.graph.add(op, *(t.value(x, result.dtype) for x in operands))


def _compare(op: str, t: _Tracer, result: Tensor, a: Tensor, b: Any) -> str:
    return t.graph.add(op, *(t.value(x, torch.result_type(a, b)) for x in (a, b)))


def _clamp(t: _Tracer, result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> str:
    name = t.value(x, result.dtype)
    for op, bound in (("Max", min), ("Min", max)):
        if bound is not None:
            name = t.graph.add(op, name, t.value(bound, result.dtype))
    return name


def _where(t: _Tracer, result: Tensor, condition: Tensor, a: Any, b: Any) -> str:
    return t.graph.add("Where", t.value(condition), *(t.value(x, result.dtype) for x in (a, b)))


def _if(t: _Tracer, result: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> str:
    return t.graph.add("If", t.value(condition), then_branch=t.typed(a), else_branch=t.typed(b))


def _sum(t: _Tracer, result: Tensor, x: Tensor, dim: int | None = None) -> str:
    axes = [] if dim is None else [[dim]]
    return t.graph.add("ReduceSum", t.value(x, result.dtype), *axes, keepdims=0)


def _any(t: _Tracer, result: Tensor, x: Tensor) -> str:
    count = _sum(t, result.float(), x)
    return t.graph.add("Greater", count, t.value(0, torch.float32))


def _cast(t: _Tracer, result: Tensor, x: Tensor, dtype: torch.dtype | None = None) -> str:
    return t.value(x, result.dtype)


def _reshape(t: _Tracer, result: Tensor, x: Tensor, *_: Any) -> str:
    return t.reshaped(t.value(x), x.shape, result.shape)


def _transpose(t: _Tracer, result: Tensor, x: Tensor, a: int = -2, b: int = -1) -> str:
    order = list(range(x.dim()))
    order[a], order[b] = order[b], order[a]
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):  # as with one head, or one query
        return _reshape(t, result, x)
    return t.graph.add("Transpose", t.value(x), perm=tuple(order))


def _broadcast(t: _Tracer, results: Sequence[Tensor], *tensors: Tensor) -> list[str]:
    shape = results[0].shape
    return [
        t.reshaped(t.value(x), x.shape, shape)
        if x.numel() == shape.numel()
        else t.graph.add("Expand", t.value(x), shape)
        for x in tensors
    ]


def _concatenate(t: _Tracer, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return t.graph.add("Concat", *(t.value(x, result.dtype) for x in tensors), axis=dim)


def _stack(t: _Tracer, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> str:
    parts = [t.reshaped(t.value(x, result.dtype), x.shape, x.unsqueeze(dim).shape) for x in tensors]
    return t.graph.add("Concat", *parts, axis=dim) if parts[1:] else parts[0]


def _split(t: _Tracer, results: Sequence[Tensor], x: Tensor, sizes: Any, dim: int = 0) -> list[str]:
    """As slices: ONNX Runtime has no Split for float64 before 1.14."""
    bounds = itertools.pairwise(itertools.accumulate((y.shape[dim] for y in results), initial=0))
    return [t.graph.add("Slice", t.value(x), [start], [stop], [dim]) for start, stop in bounds]


def _gather(t: _Tracer, result: Tensor, x: Tensor, dim: int, index: Tensor) -> str:
    return t.graph.add("Gather", t.value(x), t.value(index), axis=dim)


def _index(t: _Tracer, result: Tensor, x: Tensor, index: Any) -> str:
    """By one tensor of positions, first or last, or by numbers, slices, None and an ellipsis."""
    if isinstance(index, Tensor) and index.dtype != torch.bool:
        return _gather(t, result, x, 0, index)
    if isinstance(index, tuple) and index[0] is ... and isinstance(index[-1], Tensor):
        (_, last) = index
        return _gather(t, result, x, -1, last)
    parts = [y for y in (index if isinstance(index, tuple) else (index,)) if y is not None]
    if not all(y is ... or type(y) in (int, slice) for y in parts):
        raise CdtError("the export has no ONNX for indexing by a mask, or by several arrays.")
    rest = parts.index(...) if ... in parts else len(parts)
    parts[rest : rest + 1] = [slice(None)] * (x.dim() - len(parts) + (... in parts))
    slices = [slice(y, y + 1 or None) if isinstance(y, int) else y for y in parts]
    spans = [range(size)[y] for size, y in zip(x.shape, slices, strict=True)]
    cuts = [(y.start, y.stop, i, y.step) for i, y in enumerate(spans) if len(y) < x.shape[i]]
    name = t.graph.add("Slice", t.value(x), *zip(*cuts, strict=True)) if cuts else t.value(x)
    return t.reshaped(name, [*map(len, spans)], result.shape)


def _linear(t: _Tracer, result: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> str:
    return t.graph.add("Gemm", *map(t.value, (x, weight, *bias)), transB=1)


def _layer_norm(
    t: _Tracer, result: Tensor, x: Tensor, shape: Any, weight: Tensor, bias: Tensor, eps: float
) -> str:
    operands = map(t.value, (x, weight, bias))
    return t.graph.add("LayerNormalization", *operands, axis=-len(shape), epsilon=eps)


_ELEMENTWISE = {
    **{call: call.title() for call in ("add", "sub", "mul", "div", "neg", "abs", "and", "or")},
    **{call: call.title() for call in ("relu", "tanh", "sigmoid", "exp", "log", "sqrt")},
    **{"remainder": "Mod", "minimum": "Min", "maximum": "Max", "matmul": "MatMul"},
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "gt": "Greater"}
# By a call's name. A rule takes the tracer, the call's result and its arguments, and gives the
# result's name in the graph. An argument that it does not know is a TypeError.
RULES: dict[str, Callable[..., str | list[str]]] = {
    **{call: partial(_elementwise, op) for call, op in _ELEMENTWISE.items()},
    **{call: partial(_compare, op) for call, op in _COMPARISONS.items()},
    **dict.fromkeys(("asarray", "float", "double", "int", "long"), _cast),
    **dict.fromkeys(("reshape", "view", "flatten", "unflatten"), _reshape),
    **dict.fromkeys(("transpose", "mT"), _transpose),
    **dict.fromkeys(("cat", "concatenate"), _concatenate),
    "rsub": lambda t, result, a, b: _elementwise("Sub", t, result, b, a),
    "ne": lambda t, result, a, b: t.graph.add("Not", _compare("Equal", t, result, a, b)),
    "clamp": _clamp,
    "where": _where,
    "masked_fill": lambda t, result, x, mask, value: _where(t, result, mask, value, x),
    "lazy_where": _if,
    "sum": _sum,
    "argmax": lambda t, result, x, dim: t.graph.add("ArgMax", t.value(x), axis=dim, keepdims=0),
    "any": _any,
    "broadcast_tensors": _broadcast,
    "stack": _stack,
    "split": _split,
    "getitem": _index,
    "index_select": _gather,
    "embedding": lambda t, result, rows, table, **_: _gather(t, result, table, 0, rows),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "softmax": lambda t, result, x, dim: t.graph.add("Softmax", t.value(x), axis=dim),
}
