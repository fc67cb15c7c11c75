"""The acting step as one ONNX graph, with its state as an explicit float64 vector."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from cdt_fast.acting import step
from cdt_fast.acting.actor import Actor
from cdt_fast.acting.onnx_graph import IR_VERSION, OPSET
from cdt_fast.acting.onnx_trace import lazy_where, trace
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.engine import host
from cdt_fast.engine.runtime import Runtime
from cdt_fast.files import write_atomically
from cdt_fast.method.declaration import reward_sources
from cdt_fast.ops.interface import Batch
from cdt_fast.ops.reference import ReferenceOps

VERSION = 3
FACTS = ("variant", "env", "target_return", "lap_steps", "steps_trained", "steps_planned")


class _OneWindow(ReferenceOps):
    """Drops the batch's axis: ONNX's Gemm takes only matrices."""

    def embed(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        stream, normed = super().embed(*arguments)
        return stream[0], normed[0]


class _Step:
    """Unless they are `named`, the applied action and the unfamiliar readings end the state.

    ONNX has no optional input that all runtimes take, and most callers want neither.
    """

    def __init__(self, contents: PolicyFile, named: bool) -> None:
        size, source = contents.size, reward_sources(contents.networks)[0]
        runtime = Runtime(torch.device("cpu"), "reference", "fp32", _OneWindow())
        self.actor = Actor(size, contents.networks, contents.weights, runtime)
        self.constants = step.Constants.of(torch, contents, source)
        window = self.constants.context * (1 + size.observation_dim + size.action_dim)
        (seen, done), self.named = contents.spec, named
        self.parts = [1, 1, window, 1, 1] + [seen.width, done.width] * (not named)
        self.inputs = {
            "observation": torch.zeros(seen.width, dtype=torch.float32),
            "state": torch.zeros(sum(self.parts), dtype=torch.float64),
        }
        asked = {"target_return": contents.takes_target, "last_reward": source == "true"}
        self.inputs |= {x: torch.zeros(1, dtype=torch.float32) for x in asked if asked[x]}
        if named:
            self.inputs["applied"] = torch.zeros(done.width, dtype=torch.float32)

    def __call__(
        self,
        observation: Tensor,
        state: Tensor,
        target_return: Any = 0,
        last_reward: Any = 0,
        applied: Any = None,
    ) -> dict[str, Tensor]:
        constants, networks = self.constants, self._networks
        count, earned, window, banked, earlier, *tail = state.split(self.parts)
        count, applied = count.long(), (applied if self.named else tail[1].float())[None]
        if constants.reward_source == "true":
            earned = earned + torch.where(count > 0, last_reward, 0)
        now = step.State(
            count, earned, earlier, banked, window.float().view(1, constants.context, -1)
        )
        amended = step.amend(torch, constants, networks, now, applied)
        if constants.reward_source == "model":  # a second pass of that model, for overrides alone
            earned = lazy_where(
                step.overrides(torch, constants, now, applied), amended.earned, earned
            )
        now = amended._replace(earned=earned)

        actions, after = step.act(torch, constants, networks, now, observation[None], target_return)

        parts = [after.step, after.earned, after.window.flatten(), after.banked, after.earlier]
        unfamiliar = step.unfamiliar(torch, constants, observation)
        parts += [unfamiliar, actions[0]] * (not self.named)
        next_state = torch.cat([part.double() for part in parts])
        # A graph cannot raise. A NaN or an overflow gives NaN actions, and the state as it came.
        is_fine = (
            next_state.sum() + applied.double().sum() + observation.double().sum()
        ).abs() < torch.inf
        next_state = torch.where(is_fine, next_state, state)
        outputs = {"action": torch.where(is_fine, actions[0], torch.nan), "next_state": next_state}
        if constants.reward_source == "model":
            outputs["estimated_return"] = next_state[1:2].float()
        return outputs | ({"unfamiliar": unfamiliar} if self.named else {})

    def _networks(self, role: str, window: Tensor, steps: Tensor, first_step: Tensor) -> Tensor:
        """A graph's shapes are fixed, so a short window is padded on the right, as in training."""
        context = self.constants.context
        padded = window.index_select(
            1, (torch.arange(context) + context - steps).clamp(max=context - 1)
        )
        to_go, seen, done = step.columns(padded, len(self.constants.action_middle))
        batch = Batch(to_go, seen, done, to_go, first_step.int(), steps.int())
        return self.actor.answer(role, batch, steps - 1)


def _add_words(graph: onnx.GraphProto, words: tuple[tuple[str, ...], ...]) -> None:
    """The output `action_words` [A]: each action's word, or "" for a number or a NaN."""
    node, table = onnx.helper.make_node, ["", *itertools.chain(*words)]
    counts = np.array([len(x) for x in words])
    constants: dict[str, Any] = {
        "words": np.array(table, object),
        "has_words": counts > 0,
        "first_words": np.float32(1 + counts.cumsum() - counts),
        "no_word": np.float32(0),
    }
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    graph.node.extend([
        node("Equal", ["action", "action"], ["is_number"]),
        node("And", ["is_number", "has_words"], ["is_word"]),
        node("Add", ["action", "first_words"], ["among_words"]),
        node("Where", ["is_word", "among_words", "no_word"], ["word_numbers"]),
        node("Cast", ["word_numbers"], ["word_places"], to=onnx.TensorProto.INT64),
        node("Gather", ["words", "word_places"], ["action_words"]),
    ])  # fmt: skip
    kind = onnx.TensorProto.STRING
    graph.output.append(onnx.helper.make_tensor_value_info("action_words", kind, [len(words)]))


@host.own_modes()
def export_onnx(contents: PolicyFile, path: Path, named: bool = False) -> None:
    function = _Step(contents, named)
    graph = trace(function, function.inputs)
    if contents.spec.action.words:
        _add_words(graph, contents.spec.action.words)
    model = onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="cdt_fast",
    )
    facts = {name: getattr(contents, name) for name in FACTS} | contents.spec.facts()
    facts["format_version"] = VERSION
    onnx.helper.set_model_props(model, {name: json.dumps(x) for name, x in facts.items()})
    data = model.SerializeToString()
    onnx.checker.check_model(data, full_check=True)
    write_atomically(path, data)
