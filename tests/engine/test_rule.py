"""Which kernels a network gets, and what a run says of it."""

import pytest
import torch

from cdt_fast.acting.actor import Actor
from cdt_fast.config import PRESETS, Settings
from cdt_fast.engine.runtime import GPU_SHARDS, Runtime, choose_runtime
from cdt_fast.errors import InputError
from cdt_fast.method.learner import Learner
from cdt_fast.ops.interface import Batch
from cdt_fast.ops.whole import LayerOps
from cdt_fast.reporter import Reporter
from cdt_fast.training.trainer import TrainConfig, Trainer
from tests.helpers import TINY, TRITON_DEVICE, architecture, episodes, tiny_trainer

PAPER = architecture(PRESETS["paper"]).trunk


def on_card(capability, precision="tf32", kernels="auto"):
    from cdt_fast.ops.triton import TritonKernels

    meta = torch.device("meta")
    ops = LayerOps(TritonKernels(meta, precision, GPU_SHARDS, capability))
    return Runtime(meta, "triton", precision, ops, kernels=kernels)


@pytest.mark.triton
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_both_presets_get_whole_layers_on_every_card_since_ampere(capability, precision):
    for settings in PRESETS.values():
        assert (
            on_card(capability, precision).kernels_for(architecture(settings).trunk)[0] == "layers"
        )


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "change", "cause"),
    [
        (90, {"heads": 2}, "one head"),
        (90, {"width": 96}, "a width of"),
        (90, {"width": 256}, "a width of"),
        (90, {"tokens": 66}, "a context of at most 21"),
        (90, {"layers": 17}, "at most 16 layers"),
        (75, {}, "KiB of shared memory, and this card has 64"),
    ],
)
def test_other_sizes_go_by_parts_unless_layers_were_asked_for(capability, change, cause):
    size = PAPER._replace(**change)
    kind, (note,) = on_card(capability).kernels_for(size)
    assert kind == "parts" and cause in note
    assert on_card(capability).ops.splits(size) == 0
    for runtime in (on_card(capability, "bf16"), on_card(capability, kernels="layers")):
        with pytest.raises(InputError, match=cause):
            runtime.kernels_for(size)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("heads", "kernels", "words"), [(1, "layers", "whole"), (2, "parts", "head")]
)
def test_a_run_says_and_records_its_kernels(heads, kernels, words, logs, tmp_path):
    class Lines(Reporter, list):
        line = list.append

    lines, flags = Lines(), TINY | {"width": 16, "heads": heads, "layers": 1, "steps": 1}
    config = TrainConfig(dataset=logs, backend="triton", variant="dt", out=tmp_path / "a", **flags)
    assert Trainer(config, lines).fit()["kernels"] == kernels
    assert any(line.startswith("kernels: ") and words in line for line in lines)


@pytest.mark.triton
@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="needs the interpreter")
def test_the_interpreter_is_refused_bf16_which_it_gets_wrong():
    with pytest.raises(InputError, match="--precision bf16 needs"):
        choose_runtime("cpu", "triton", "bf16")


def test_the_choice_of_kernels_belongs_to_triton():
    with pytest.raises(InputError, match="--kernels applies only"):
        choose_runtime("cpu", kernels="layers")


def test_wide_observations_count_towards_the_limit_on_indices():
    with pytest.raises(InputError, match=r"2\^31.*--batch-size"):
        tiny_trainer(episodes([9], observation_dim=4_096), batch_size=8_192, context=20)
    Settings(batch_size=8_192).check_indexable(features=3_000)


def test_too_many_episodes_at_once_are_refused_before_an_index_overflows():
    settings, runtime = Settings(width=8, layers=1), choose_runtime("cpu")
    size = architecture(settings, observation_dim=4_096)
    learner = Learner(size, settings, runtime.ops, runtime.device)
    actor = Actor(size, learner.variant.networks, learner.weights(), runtime)
    with pytest.raises(InputError, match="fewer episodes"):
        actor.answer("policy", Batch(*[torch.empty(9_000, 20, device="meta")] * 6), slice(None))
