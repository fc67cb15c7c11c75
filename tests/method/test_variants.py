"""Users' own variants: right gradients on every back end, or a clear error."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cdt_fast import DT, Network, Policy, Variant
from cdt_fast.engine.parity import relative_error
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError
from examples.next_observation import NextObservation
from tests.helpers import assert_same_tensors, backend_flags, shape_for, tiny_trainer

ROOT = Path(__file__).parents[2]
OWN_BACKENDS = [
    "cpu",
    pytest.param("triton-layers", marks=pytest.mark.triton),
    pytest.param("triton-parts", marks=pytest.mark.triton),
]


class Tangled(DT):
    """Weights used twice, by kernels and by plain ops, or not at all; and other kinds of state."""

    name = "tangled"
    networks = DT.networks | {"value": Network(("observation", "action"), "action", outputs=2)}
    metrics = DT.metrics | {"fit": "Critic"}

    def modules(self, size):
        tied = nn.Linear(4, 4)
        critic = nn.Linear(size.observation_dim, 4, False), nn.BatchNorm1d(4), tied, nn.Tanh(), tied
        return {"critic": nn.Sequential(*critic), "policy.unused": nn.Linear(2, 2)}

    def step(self, learner, batch):
        policy, value = learner["policy"], learner["value"]
        noisy = batch.observations + learner.random(*batch.observations.shape)
        first, second = policy(batch), policy(batch._replace(observations=noisy))
        proposed, error = learner.action_error(first, policy.head, batch)
        again, _ = learner.action_error(second.flip(-1), policy.head, batch)
        turned = proposed.mT.contiguous().mT
        rating = value(batch, turned).sum() / 100 + policy.outputs(second).square().mean()
        start = first.new_full((2,), 1.5) if first.is_cuda else torch.tensor([1.0, 2.0])
        ramp = start.mul_(learner.steps_done + 1).sum()
        learner.descend("policy", 2 * error - rating + ramp * (again - proposed).square().mean())

        scores = learner["critic"](batch.observations.flatten(0, 1)).view(*batch.rewards.shape, 4)
        fit = learner.mean((scores.sum(-1) + value(batch)[..., 0] - batch.rewards).square(), batch)
        learner.descend(("critic", "value"), fit / 2)
        return {"action_error": error, "fit": fit}


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("variant", [NextObservation(), Tangled()], ids=str)
def test_gradients_match_autograds_on_every_step(variant, backend, logs, monkeypatch):
    """On the cpu back end, and on a GPU, each of these steps is a replay."""
    flags = {"variant": variant, "dropout": 0.1, "layers": 1, "gradient_clip": 1e9}
    flags |= {"warmup_steps": 0, "learning_rate": 0.01} | shape_for(backend)
    fast = tiny_trainer(logs, **flags, **backend_flags(backend, monkeypatch))
    plain = tiny_trainer(logs, **flags, backend="reference")
    shake(plain.engine.learner)
    for _ in range(2):
        fast.engine.restore(plain.engine.snapshot())
        for trainer in (fast, plain):
            for optimizer in trainer.engine.learner.optimizers.values():
                optimizer.state.mean.zero_()  # a step then leaves a tenth of its gradient there
            trainer.step()
        assert fast.metrics() == pytest.approx(plain.metrics(), rel=1e-4)
        got, expected = fast.engine.snapshot(), plain.engine.snapshot()
        for name in [x for x in expected if x.startswith(("mean.", "buffers."))]:
            assert relative_error(got[name].cpu(), expected[name], floor=1e-4) < 1e-3, name
            assert expected[name].any() != (
                "unused" in name or "value.head.weight" in name or "value.head.bias" in name
            ), name


def test_the_documented_example_runs_and_its_policy_needs_none_of_its_code(logs, tmp_path):
    example = ROOT / "examples/next_observation.py"
    source = example.read_text()
    assert len(source.splitlines()) <= 60
    assert (
        source[source.index("class ") : source.index("\n\nif __name__")]
        in (ROOT / "docs/variants.md").read_text()
    )
    printed = subprocess.check_output([sys.executable, example, logs], cwd=tmp_path, text=True)
    run = tmp_path / printed.split()[-1]
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert last["next_error"] < first["next_error"] / 2
    policy = Policy.load(run)
    assert (policy.variant, policy.act(np.zeros(5)).shape) == ("cdt-next", (3,))


def test_a_users_variant_resumes_exactly_and_joins_a_report(logs, tmp_path, cli):
    flags = {"steps": 8, "variant": Tangled(), "dropout": 0.1}
    whole = tiny_trainer(logs, **flags, out=tmp_path / "runs/whole")
    whole.fit()
    tiny_trainer(logs, **flags, out=tmp_path / "broken", log_every=3).fit([lambda row: True])
    resumed = tiny_trainer(logs, **flags, out=tmp_path / "broken", resume=True)
    resumed.fit()
    assert_same_tensors(resumed.engine.snapshot(), whole.engine.snapshot())

    for variant in ("bc", "dt"):
        tiny_trainer(logs, **flags | {"variant": variant}, out=tmp_path / "runs" / variant).fit()
    facts = json.loads(cli("report runs --json")[1])
    assert [cell["column"] for cell in facts["cells"]] == ["DT", "BC", "TANGLED"]


def with_extra(extra):
    class Extra(DT):
        name, calls = "extra", 0

        def step(self, learner, batch):
            policy = learner["policy"]
            hidden = policy(batch)
            _, error = learner.action_error(hidden, policy.head, batch)
            learner.descend("policy", error + extra(self, hidden))
            return {"action_error": error}

    return Extra()


def counts(variant, hidden):
    variant.calls += 1
    return hidden.mean() * (variant.calls > 1000)


def rebinds(variant, hidden):
    variant.mean = 0.5 * getattr(variant, "mean", 0) + hidden.detach().abs().mean()
    return hidden.square().mean() * variant.mean


def counts_in_a_dictionary(variant, hidden):
    state = vars(variant).setdefault("state", {"calls": 0})
    state["calls"] += 1
    return hidden.square().mean() * (state["calls"] > 6)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda _, x: x.mean() * x.mean().item(), "reads a number"),
        (lambda _, x: x.mean() if x.sum() > 0 else x.std(), "reads a number"),
        (lambda _, x: x.mean() * x[0, 0].tolist()[0], "reads a tensor into Python"),
        (lambda _, x: x.mean() * float(np.asarray(x.detach()).sum()), "reads a tensor into Python"),
        (lambda _, x: x[x > 0].mean(), "shape depends on values"),
        (lambda _, x: nn.functional.dropout(x).mean(), "PyTorch's generator"),
        (lambda _, x: x.mean() * np.random.rand(), "changes in Python"),
        (
            lambda _, x: (x * torch.from_numpy(np.random.rand(12)).float()).mean(),
            "changes in Python",
        ),
        (counts, "changes in Python"),
        (rebinds, "after a replay"),
        (counts_in_a_dictionary, "after a replay"),
    ],
)
def test_what_a_replay_would_skip_is_refused(extra, cause, logs):
    with pytest.raises(InputError, match=cause):
        tiny_trainer(logs, variant=with_extra(extra))
    tiny_trainer(logs, variant=with_extra(extra), backend="reference").step()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_pass_from_before_an_update_is_refused_as_autograd_would(backend, logs):
    class Stale(DT):
        name = "stale"

        def step(self, learner, batch):
            old = learner["policy"](batch)
            metrics = super().step(learner, batch)
            learner.descend("policy", old.mean())
            return metrics

    with pytest.raises(RuntimeError, match=r"modified.* inplace"):
        tiny_trainer(logs, variant=Stale(), backend=backend).step()


def declared(**attributes):
    return type("Mine", (DT,), {"name": "mine"} | attributes)()


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        (declared(name="dt"), "a name of its own"),
        (declared(name="../x"), "small letters"),
        (declared(networks={}), "no network named policy"),
        (declared(metrics={"alpha": "α"}), "another name"),
        (declared(metrics={"mine": "Mine"}), "did not return 'mine'"),
        (declared(modules=lambda *_: {"policy.head": nn.Linear(1, 1)}), "is taken"),
        (declared(step=lambda _, x, batch: x.descend("policy", x["policy"](batch))), "one number"),
        (declared(step=lambda _, x, batch: x["policy"](batch, batch.rewards)), "shaped like"),
        (declared(step=lambda _, x, batch: x.alpha), "constrained = True"),
        (Variant, "an instance of"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(variant, cause, logs):
    with pytest.raises(InputError, match=cause):
        tiny_trainer(logs, variant=variant)


def test_cloning_takes_no_target_and_no_reward(logs, tmp_path, cli):
    with pytest.raises(InputError, match="--target-return: a bc policy"):
        tiny_trainer(logs, variant="bc", target_return=3)
    tiny_trainer(logs, variant="bc", steps=2, out=tmp_path / "run").fit()
    policy = Policy.load(tmp_path / "run")
    assert [policy.act(np.ones(5)).shape for _ in range(2)] == [(3,)] * 2
    assert (policy.target_return, policy.estimated_return) == (None, None)
    with pytest.raises(InputError, match="takes no target"):
        policy.reset(3)
