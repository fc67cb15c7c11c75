"""The acting step as one ONNX graph, with its state as an explicit float64 vector."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor

from cdt_fast.acting import step
from cdt_fast.acting.actor import Actor
from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.engine.runtime import Runtime
from cdt_fast.files import write_atomically
from cdt_fast.method.declaration import reward_sources
from cdt_fast.ops.interface import Batch
from cdt_fast.ops.reference import ReferenceOps

VERSION = 1
OPSET, IR_VERSION = 17, 8  # the first with LayerNormalization, for the oldest runtimes
FACTS = ("variant", "env", "target_return", "observation_fields", "action_fields", "lap_steps")


class _OneWindow(ReferenceOps):
    """Drops the batch's axis, for which runtimes would reshape around every product."""

    def embed(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        stream, normed = super().embed(*arguments)
        return stream[0], normed[0]


class _Step(torch.nn.Module):
    """The state is the step count, the reward earned, the window, and the reward banked."""

    def __init__(self, contents: PolicyFile) -> None:
        super().__init__()
        size, self.source = contents.size, reward_sources(contents.networks)[0]
        runtime = Runtime(torch.device("cpu"), "reference", "fp32", _OneWindow())
        self.actor = Actor(size, contents.networks, contents.weights, runtime)
        self.rules = step.Rules.of(torch, contents, self.source)
        state_size = 3 + self.rules.context * (1 + size.observation_dim + size.action_dim)
        self.inputs = {
            "observation": torch.zeros(size.observation_dim, dtype=torch.float32),
            "state": torch.zeros(state_size, dtype=torch.float64),
        }
        asked = {"target_return": contents.takes_target, "last_reward": self.source == "true"}
        self.inputs |= {x: torch.zeros(1, dtype=torch.float32) for x in asked if asked[x]}
        self.outputs = ["action", "next_state", *["estimated_return"] * (self.source == "model")]

    def forward(self, observation: Tensor, state: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        count, earned = state[:1].long(), state[1:2]
        if self.source == "true":
            earned = earned + torch.where(count > 0, rest[1], 0)
        window = state[2:-1].float().view(1, self.rules.context, -1)
        now, target = step.State(count, earned, state[-1:], window), rest[0] if rest else 0
        actions, after = step.act(torch, self.rules, self._networks, now, observation[None], target)

        parts = after.step, after.earned, after.window.flatten(), after.banked
        next_state = torch.cat([part.double() for part in parts])
        # A graph cannot raise. A NaN or an overflow gives NaN actions, and the state as it came.
        is_fine = next_state.sum().isfinite()
        next_state = torch.where(is_fine, next_state, state)
        outputs = torch.where(is_fine, actions[0], torch.nan), next_state, next_state[1:2].float()
        return outputs[: len(self.outputs)]

    def _networks(self, window: Tensor, steps: Tensor, first_step: Tensor) -> tuple[Tensor, Tensor]:
        """A graph's shapes are fixed, so a short window is padded on the right, as in training."""
        context = self.rules.context
        padded = window.index_select(
            1, (torch.arange(context) + context - steps).clamp(max=context - 1)
        )
        to_go, seen, done = (x.clone() for x in step.columns(padded, len(self.rules.action_low)))
        batch = Batch(to_go, seen, done, torch.zeros_like(to_go), first_step.int(), steps.int())
        self.actor.answer(batch, last := steps - 1)
        return batch.actions[0].index_select(0, last), batch.rewards[0].index_select(0, last)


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
    ClearMetadataAndDocStringPass()(program.model)  # its stack traces have this machine's paths
    model = program.model_proto
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "cdt_fast", ""
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    facts = {name: getattr(contents, name) for name in (*FACTS, "steps_trained", "steps_planned")}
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
