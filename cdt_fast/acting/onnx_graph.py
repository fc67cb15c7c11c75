"""An ONNX graph as it is built. Equal nodes are one, and those that no output needs are dropped."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

OPSET, IR_VERSION = 17, 8  # the first with LayerNormalization, for the oldest runtimes


class Typed(NamedTuple):
    """A value at the edge of a graph or a branch, where ONNX wants its type and shape."""

    value: str
    dtype: np.dtype
    shape: tuple[int, ...]

    def declared(self, name: str) -> ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(name, kind, self.shape)


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


class Graph:
    """Each node has one output, and goes by its name."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._names: dict[Any, str] = {}

    def constant(self, array: np.ndarray) -> str:
        name = self._name("constant", array.dtype, array.shape, array.tobytes())
        self._constants[name] = array.copy()
        return name

    def add(self, op: str, *inputs: str | Sequence[int], **attributes: Any) -> str:
        """An input may be a shape or axes. A `Typed` attribute is a branch that computes it."""
        names = (x if isinstance(x, str) else self.constant(np.array(x, np.int64)) for x in inputs)
        node = Node(op, tuple(names), tuple(attributes.items()))
        name = self._name(*node)
        self.nodes[name] = node
        return name

    def to_proto(self, inputs: Iterable[Typed], outputs: Mapping[str, Typed]) -> GraphProto:
        graph = self._scope("main_graph", outputs, set())
        graph.input.extend(x.declared(x.value) for x in inputs)
        return graph

    def _name(self, kind: str, *rest: Any) -> str:
        return self._names.setdefault((kind, *rest), f"{kind}_{len(self._names)}")

    def _scope(self, title: str, outputs: Mapping[str, Typed], outer: set[str]) -> GraphProto:
        """A branch takes all that the graph around it does not need, and so runs it lazily."""
        needed = {x.value for x in outputs.values()}
        for name, node in reversed(self.nodes.items()):
            if name in needed:
                needed.update(node.inputs)
        own, graph = needed - outer, GraphProto(name=title)
        for name, (op, inputs, pairs) in self.nodes.items():
            if name in own:
                attributes: dict[str, Any] = {
                    key: self._scope(key, {f"{name}_{key}": x}, outer | own)
                    if isinstance(x, Typed)
                    else x
                    for key, x in pairs
                }
                graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        for name, output in outputs.items():
            graph.node.append(helper.make_node("Identity", [output.value], [name], name))
            graph.output.append(output.declared(name))
        graph.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in self._constants.items() if name in own
        )
        return graph
