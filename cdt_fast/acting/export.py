"""`Policy.act` as one ONNX graph: scalers, both networks, and the history as explicit state.

The state is one float64 vector, all zeros at an episode's start: the step count, the reward earned
so far, the window's scaled rows of (return-to-go, observation, action), and the reward earned
before this lap. The window is padded on the right until it is full, as in training, so every shape
is fixed.
"""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.files import write_atomically
from cdt_fast.method.networks import Role
from cdt_fast.ops.interface import NORM_EPSILON

VERSION = 1
OPSET, IR_VERSION = 17, 8  # the first with LayerNormalization, for the oldest runtimes
Value = str | np.ndarray | np.generic  # a tensor's name in the graph, or a constant


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, op: str, *inputs: Value, out: str = "", **attributes: object) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        out = out or f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [out], **attributes))  # type: ignore[arg-type]
        return out

    def constant(self, value: np.ndarray | np.generic) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def reshape(self, x: Value, *shape: int) -> str:
        return self("Reshape", x, np.array(shape, np.int64))

    def cut(self, x: str, start: int, end: int, axis: int = 0) -> str:
        return self("Slice", x, *np.array([[start], [end], [axis]], np.int64))

    def single(self, x: str, out: str = "") -> str:
        return self("Cast", x, to=TensorProto.FLOAT, out=out)

    def double(self, x: str) -> str:
        return self("Cast", x, to=TensorProto.DOUBLE)


def export_onnx(contents: PolicyFile, path: Path) -> None:
    write_atomically(path, _model(contents).SerializeToString())


def _model(contents: PolicyFile) -> onnx.ModelProto:
    g, size, is_dt = _Graph(), contents.size, contents.variant == "dt"
    state_size = 3 + size.context * (1 + size.observation_dim + size.action_dim)
    _step(g, contents, state_size)

    def single(name: str, *shape: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def state(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.DOUBLE, [state_size])

    inputs = [
        single("observation", size.observation_dim),
        state("state"),
        single("target_return", 1),
    ]
    outputs = [single("action", size.action_dim), state("next_state")]
    (inputs if is_dt else outputs).append(single("last_reward" if is_dt else "estimated_return", 1))
    model = helper.make_model(
        helper.make_graph(g.nodes, "cdt_fast", inputs, outputs, g.constants),
        producer_name="cdt_fast",
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    facts = {
        "format_version": VERSION,
        "variant": contents.variant,
        "env": contents.env,
        "target_return": contents.target_return,
        "observation_fields": contents.observation_fields,
        "action_fields": contents.action_fields,
        "lap_steps": contents.lap_steps,
        "steps_trained": contents.steps_trained,
        "steps_planned": contents.steps_planned,
    }
    helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    onnx.checker.check_model(model)
    return model


def _step(g: _Graph, contents: PolicyFile, state_size: int) -> None:
    size, scaling, context = contents.size, contents.scaling, contents.size.context
    (_, return_factor), (shift, factor), _, _ = scaling.affine()
    count, earned = g.cut("state", 0, 1), g.cut("state", 1, 2)
    step = g("Cast", count, to=TensorProto.INT64)
    if contents.variant == "dt":
        has_acted = g("Greater", step, np.int64(0))
        earned = g("Add", earned, g.double(g("Where", has_acted, "last_reward", np.float32(0))))
    step = g("Mod", step, np.int64(contents.lap_steps))
    banked = g("Where", g("Equal", step, np.int64(0)), earned, g.cut("state", -1, state_size))

    # Once the window is full it slides by a row, and the new step takes the last one.
    places = np.arange(context, dtype=np.int64)
    slide = g("Cast", g("GreaterOrEqual", step, np.int64(context)), to=TensorProto.INT64)
    window = g.reshape(g.single(g.cut("state", 2, -1)), context, -1)
    window = g("Gather", window, g("Min", g("Add", places, slide), np.int64(context - 1)))
    now = g("Min", step, np.int64(context - 1))
    is_now = g("Equal", places[:, None], now)
    times = g("Min", g("Add", places, g("Sub", step, now)), np.int64(size.time_steps - 1))

    remaining = g("Sub", g.double("target_return"), g("Sub", earned, banked))
    seen = [
        g.single(g("Mul", remaining, return_factor.astype(np.float64))),
        g("Mul", g("Sub", "observation", shift), factor),
    ]
    window = g(
        "Where", is_now, g("Concat", *seen, np.zeros(size.action_dim, np.float32), axis=0), window
    )
    action = g("Tanh", _network(g, contents, "policy", window, times, now))
    window = g("Where", is_now, g("Concat", *seen, action, axis=0), window)

    middle, reach = scaling.action_span()
    action = g("Add", middle, g("Mul", action, reach))
    action = g("Min", g("Max", action, scaling.action_low), scaling.action_high)
    if contents.variant != "dt":
        reward = g("Mul", _network(g, contents, "reward", window, times, now), scaling.reward_std)
        earned = g("Add", earned, g.double(g("Add", scaling.reward_mean, reward)))
    parts = g("Add", count, np.float64(1)), earned, g.double(g.reshape(window, -1)), banked
    state = g("Concat", *parts, axis=0)

    # A graph cannot raise. It answers a NaN or an overflow with NaN actions and the state it got.
    total = g("ReduceSum", state)
    is_fine = g("Equal", g.single(g("Sub", total, total)), np.float32(0))
    g("Where", is_fine, action, np.float32("nan"), out="action")
    g("Where", is_fine, state, "state", out="next_state")
    if contents.variant != "dt":
        g.single(g.cut("next_state", 1, 2), out="estimated_return")


def _network(g: _Graph, contents: PolicyFile, role: Role, window: str, times: str, now: str) -> str:
    """`model.Transformer` and its head, at the step `now`. Returns [outputs]."""
    size = contents.size
    width, heads = size.width, size.heads

    def weight(name: str) -> np.ndarray:
        return contents.weights[f"{role}.{name}"].cpu().numpy()

    def norm(x: str, name: str) -> str:
        return g("LayerNormalization", x, *weight(name), epsilon=NORM_EPSILON)

    def linear(x: str, matrix: np.ndarray, bias: np.ndarray) -> str:
        return g("Gemm", x, matrix, bias, transB=1)

    def by_head(x: str, *order: int) -> str:
        return g("Transpose", g.reshape(x, -1, heads, width // heads), perm=order)

    kinds = 3 if role == "policy" else 2
    edges = np.cumsum([0, 1, size.observation_dim, size.action_dim]).tolist()[-kinds - 1 :]
    inputs, time = weight("embed.inputs"), g("Gather", weight("embed.time"), times)
    by_kind = []
    for kind, (start, end) in enumerate(itertools.pairwise(edges)):
        matrix = inputs[start - edges[0] : end - edges[0]].T
        token = linear(g.cut(window, start, end, axis=1), matrix, inputs[kind - kinds])
        by_kind.append(g("Add", token, time))
    stream = norm(g.reshape(g("Concat", *by_kind, axis=1), -1, width), "embed.norm")

    tokens = kinds * size.context
    mask = g.constant(np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1))
    for layer in range(size.layers):
        x = queries = norm(stream, f"{layer}.attention.norm")
        if layer == size.layers - 1:  # from here on, only the token that the head reads matters
            read = g("Add", g("Mul", now, np.int64(kinds)), np.int64(1))
            queries, stream, mask = (g("Gather", y, read) for y in (x, stream, mask))
        to_q, to_k, to_v = np.split(weight(f"{layer}.attention.qkv"), 3)
        q_bias, v_bias = weight(f"{layer}.attention.qv_bias")
        q, k = (
            by_head(linear(queries, to_q, q_bias), 1, 0, 2),
            by_head(g("MatMul", x, to_k.T), 1, 2, 0),
        )
        scores = g("Mul", g("MatMul", q, k), np.float32((width // heads) ** -0.5))
        mixed = g(
            "MatMul",
            g("Softmax", g("Add", scores, mask)),
            by_head(linear(x, to_v, v_bias), 1, 0, 2),
        )
        mixed = g.reshape(g("Transpose", mixed, perm=(1, 0, 2)), -1, width)
        out = weight(f"{layer}.attention.out"), weight(f"{layer}.attention.out_bias")
        stream = g("Add", stream, linear(mixed, *out))

        up, down = (
            (weight(f"{layer}.mlp.{x}"), weight(f"{layer}.mlp.{x}_bias")) for x in ("up", "down")
        )
        hidden = g("Relu", linear(norm(stream, f"{layer}.mlp.norm"), *up))
        stream = g("Add", stream, linear(hidden, *down))
    return g.reshape(
        linear(norm(stream, "head.norm"), weight("head.weight"), weight("head.bias")), -1
    )
