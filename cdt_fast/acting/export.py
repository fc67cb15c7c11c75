"""The acting step as one ONNX graph, with its state as an explicit float64 vector."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from torch import Tensor

from cdt_fast.acting import step
from cdt_fast.acting.actor import Actor
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.engine.runtime import Runtime
from cdt_fast.files import write_atomically
from cdt_fast.method.declaration import reward_sources
from cdt_fast.ops.interface import Batch
from cdt_fast.ops.reference import ReferenceOps

VERSION = 2
OPSET, IR_VERSION = 17, 8  # the first with LayerNormalization, for the oldest runtimes
FACTS = (
    *("variant", "env", "target_return", "observation_fields", "action_fields", "action_levels"),
    *("lap_steps", "steps_trained", "steps_planned"),
)
AMENDED = "amended_return"  # an output only while the graph is built, to find its node by


class _OneWindow(ReferenceOps):
    """Drops the batch's axis, for which runtimes would reshape around every product."""

    def embed(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        stream, normed = super().embed(*arguments)
        return stream[0], normed[0]


class _Step(torch.nn.Module):
    """Overrides and unfamiliar readings travel in the state, so that no caller must know of them.

    A further input or output would break those that feed all of the one or unpack all of the other.
    """

    def __init__(self, contents: PolicyFile) -> None:
        super().__init__()
        size, source = contents.size, reward_sources(contents.networks)[0]
        runtime = Runtime(torch.device("cpu"), "reference", "fp32", _OneWindow())
        self.actor = Actor(size, contents.networks, contents.weights, runtime)
        self.rules = step.Rules.of(torch, contents, source)
        window = self.rules.context * (1 + size.observation_dim + size.action_dim)
        self.parts = [1, 1, window, 1, 1, size.observation_dim, size.action_dim]
        self.inputs = {
            "observation": torch.zeros(size.observation_dim, dtype=torch.float32),
            "state": torch.zeros(sum(self.parts), dtype=torch.float64),
        }
        asked = {"target_return": contents.takes_target, "last_reward": source == "true"}
        self.inputs |= {x: torch.zeros(1, dtype=torch.float32) for x in asked if asked[x]}
        self.outputs = ["action", "next_state"]
        self.outputs += ["estimated_return", AMENDED] if source == "model" else []

    def forward(self, observation: Tensor, state: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        rules, networks, target = self.rules, self._networks, rest[0] if rest else 0
        count, earned, window, banked, earlier, _, applied = state.split(self.parts)
        count, applied = count.long(), applied.float()[None]
        if rules.reward_source == "true":
            earned = earned + torch.where(count > 0, rest[1], 0)
        now = step.State(count, earned, earlier, banked, window.float().view(1, rules.context, -1))
        amended = step.amend(torch, rules, networks, now, applied)
        if rules.reward_source == "model":
            earned = torch.where(step.overrides(torch, rules, now, applied), amended.earned, earned)
        now = amended._replace(earned=earned)

        actions, after = step.act(torch, rules, networks, now, observation[None], target)

        parts = [after.step, after.earned, after.window.flatten(), after.banked, after.earlier]
        parts += [step.unfamiliar(rules, observation), actions[0]]
        next_state = torch.cat([part.double() for part in parts])
        # A graph cannot raise. A NaN or an overflow gives NaN actions, and the state as it came.
        is_fine = (next_state.sum() + applied.double().sum()).abs() < torch.inf
        next_state = torch.where(is_fine, next_state, state)
        action = torch.where(is_fine, actions[0], torch.nan)
        return (action, next_state, next_state[1:2].float(), earned)[: len(self.outputs)]

    def _networks(self, role: str, window: Tensor, steps: Tensor, first_step: Tensor) -> Tensor:
        """A graph's shapes are fixed, so a short window is padded on the right, as in training."""
        context = self.rules.context
        padded = window.index_select(
            1, (torch.arange(context) + context - steps).clamp(max=context - 1)
        )
        to_go, seen, done = step.columns(padded, len(self.rules.action_low))
        batch = Batch(to_go, seen, done, to_go, first_step.int(), steps.int())
        return self.actor.answer(role, batch, steps - 1)


def _make_lazy(where: ir.Node) -> None:
    """Swaps a Where for an If, whose first branch takes all the nodes that nothing else needs."""
    graph, (condition, costly, cheap), (result,) = where.graph, where.inputs, where.outputs
    assert isinstance(graph, ir.Graph) and where.op_type == "Where"
    choice, then = ir.node("If", [condition]), [ir.node("Identity", [costly])]
    graph.insert_before(where, choice)
    ir.convenience.replace_all_uses_with(result, choice.outputs[0])
    graph.remove(where, safe=True)
    for node in reversed(graph):
        users = {user for value in node.outputs for user in value.consumers()}
        if users.issubset(then) and not any(value.is_graph_output() for value in node.outputs):
            graph.remove(node)
            then.insert(0, node)
    for name, nodes in (("then_branch", then), ("else_branch", [ir.node("Identity", [cheap])])):
        (last,) = nodes[-1].outputs
        last.name, last.type, last.shape = name, result.type, result.shape
        choice.attributes.add(ir.AttrGraph(name, ir.Graph([], [last], nodes=nodes, name=name)))


def export_onnx(contents: PolicyFile, path: Path) -> None:
    module = _Step(contents).eval()
    with _quiet():
        program = torch.onnx.export(
            module,
            tuple(module.inputs.values()),
            input_names=list(module.inputs),
            output_names=module.outputs,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    if AMENDED in module.outputs:  # a second pass of the reward model, for overrides alone
        where = program.model.graph.outputs.pop().producer()
        assert where is not None
        _make_lazy(where)
    DeduplicateHashedInitializersPass()(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # its stack traces have this machine's paths
    model = program.model_proto
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "cdt_fast", ""
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    facts = {name: getattr(contents, name) for name in FACTS}
    facts["format_version"] = VERSION
    onnx.helper.set_model_props(model, {name: json.dumps(x) for name, x in facts.items()})
    onnx.checker.check_model(model)
    write_atomically(path, model.SerializeToString())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks about its own workings, which are nothing for a user to act on."""
    callers = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(callers)
