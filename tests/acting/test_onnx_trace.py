import numpy as np
import pytest
import torch

from cdt_fast.errors import CdtError

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")


def traced(function):
    from cdt_fast.acting.onnx_trace import trace

    return trace(lambda x: {"y": function(x)}, {"x": torch.zeros(2, 3, 4)})


CALLS = {
    "arithmetic": lambda x: (1 - x) * 2 + -x / 3 - 4 * x.abs(),
    "functions": lambda x: x.sigmoid().log() + x.exp().sqrt() + x.tanh() + x.relu(),
    "clamps": lambda x: x.clamp(-0.5, 0.5) + x.clamp(min=0) + x.clamp(max=0),
    "promotion": lambda x: (x > 0) * (x * 9).long() % 4 + x.double() + (x < 0).sum(-1)[..., None],
    "numbers and slices": lambda x: x[-1, None, 1:, ::2] + x[..., 0, -3:-1] + x[0, -2, 1],
    "positions": lambda x: torch.arange(5.0)[(x > 0).sum(-1)],
    "transposes": lambda x: x.transpose(0, 2).flatten()[:8] + x[:, :1].transpose(0, 1).flatten(),
    "broadcasts": lambda x: torch.stack(torch.broadcast_tensors(x, x[0], x[:, :1]), -2),
    "splits": lambda x: torch.cat(x.split([1, 3], -1)[::-1], 2),
    "writes": lambda x: (x + 1).mul_(x).relu_(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_traced_on_zeros_computes_what_pytorch_does_on_other_inputs(name):
    opset = onnx.helper.make_opsetid("", 17)
    model = onnx.helper.make_model(traced(CALLS[name]), opset_imports=[opset], ir_version=8)
    x = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), CALLS[name](x))


def test_constants_are_folded_and_repeated_or_unused_work_is_dropped():
    weight = torch.arange(4.0)
    graph = traced(lambda x: (x.exp(), x * weight.cos() + x * weight.cos())[1])
    assert [node.op_type for node in graph.node] == ["Mul", "Add", "Identity"]
    (constant,) = graph.initializer
    assert np.array_equal(onnx.numpy_helper.to_array(constant), weight.cos().numpy())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(0), "no ONNX for cumsum"),
        (lambda x: x if x.sum() > 0 else -x, "no ONNX for bool"),
        (lambda x: x[x > 0], "indexing by a mask"),
        (lambda x: (x[0].add_(1), x * 2)[1], "a write to a view"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(function, message):
    with pytest.raises(CdtError, match=message):
        traced(function)
