import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from cdt_fast.engine.selfcheck import shake
from tests.helpers import episodes, tiny_trainer

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def exported(tmp_path):
    def make(**flags):
        from cdt_fast.acting.export import export_onnx

        arrays = episodes([9, 7, 8])  # fewer rows of time steps than the episode played has
        arrays["observations"] = arrays["observations"] * [1, 50, 0, 0.01, 1] + [0, 300, 2, 0, -9]
        arrays["actions"] = arrays["actions"] * [2, 0.1, 1] + [5, 0, -1]
        arrays["actions"][:, 1] = np.arange(24) % 3
        trainer = tiny_trainer(arrays, **flags)
        shake(trainer.engine.learner)
        export_onnx(trainer.policy().contents, tmp_path / "policy.onnx")
        return trainer.policy(), onnxruntime.InferenceSession(tmp_path / "policy.onnx"), arrays

    return make


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"variant": "bc", "layers": 1},
        {"variant": "dt-cr", "heads": 1},
        {"variant": "dt-r", "context": 2, "heads": 4},
        {"variant": "cdt-v"},
        {"context": 1, "layers": 1},
        {"variant": "dt", "context": 30, "heads": 3, "layers": 3},
    ],
)
def test_the_onnx_file_acts_like_the_policy(flags, exported):
    policy, session, arrays = exported(**flags)
    state, reward = np.zeros(session.get_inputs()[1].shape), np.nan  # no reward before the start
    target = {} if policy.target_return is None else {"target_return": np.float32([12.5])}
    policy.reset(12.5 if target else None)
    observations, overrides = arrays["observations"].copy(), 2 * arrays["actions"] - [5, 1, -1]
    observations[[3, 3, 11], [0, 2, 3]] += [-9, 0.01, 0.1]
    names, noticed = np.array([f"observation[{i}]" for i in range(5)]), 0
    for t, observation in enumerate(observations):
        applied = None
        if t % 3 == 0:  # which includes the first step of each lap
            state[-3:] = applied = overrides[t]
        inputs = {"observation": np.float32(observation), **target}
        inputs |= {"last_reward": np.float32([reward])} if policy.needs_rewards else {}
        action, state, *estimate = session.run(None, inputs | {"state": state})
        np.testing.assert_allclose(action, policy.act(observation, applied), atol=2e-5, rtol=0)
        assert action[1] in (0, 1, 2) and np.array_equal(state[-3:], action)
        assert names[state[-8:-3] > 0].tolist() == policy.unfamiliar
        noticed += len(policy.unfamiliar)
        policy.observe(reward := arrays["rewards"][t])
    assert noticed == 3
    expected = [] if policy.estimated_return is None else [policy.estimated_return]
    assert [x.item() for x in estimate] == pytest.approx(expected, rel=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["variant"]) == policy.variant


def test_a_bad_observation_gives_nan_actions_and_keeps_the_state(exported, tmp_path):
    _, session, arrays = exported(layers=1)
    assert b".py" not in (tmp_path / "policy.onnx").read_bytes()  # no path of this machine
    nodes = pytest.importorskip("onnx").load(tmp_path / "policy.onnx").graph.node
    assert [x.op_type for x in nodes].count(
        "Softmax"
    ) == 3  # the choice and two passes; a third pass is lazy
    assert "Split" not in [x.op_type for x in nodes]  # ONNX Runtime 1.12 has none for float64
    inputs = {
        "observation": np.float32(arrays["observations"][0]),
        "target_return": np.ones(1, "f"),
    }
    _, state, _ = session.run(None, inputs | {"state": np.zeros(session.get_inputs()[1].shape)})
    for column, value in enumerate([np.nan, np.inf, np.nan, 3e38]):
        bad = np.where(np.arange(5) == column, np.float32(value), inputs["observation"])
        action, after, _ = session.run(None, inputs | {"observation": bad, "state": state})
        assert np.isnan(action).all() and np.array_equal(after, state)
    state[-1] = np.inf
    assert np.isnan(session.run(None, inputs | {"state": state})[0]).all()


def test_the_lines_that_export_prints_run_without_torch(logs, tmp_path, cli):
    trainer = tiny_trainer(logs, steps=3, layers=1, out=tmp_path / "run")
    trainer.fit()
    status, out, _ = cli("export run --out deploy/a.onnx")
    assert status == 0
    lines = ["import sys; sys.modules.update(torch=None, cdt_fast=None); observation = [0.5] * 5"]
    lines += [line.strip() for line in out.splitlines() if line.startswith("    ")]
    printed = subprocess.check_output([sys.executable, "-c", "\n".join([*lines, "print(*action)"])])
    expected = trainer.policy().act([0.5] * 5)
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


def test_a_hosts_torch_modes_do_not_change_the_file(logs, tmp_path):
    from cdt_fast.acting.export import export_onnx

    contents = tiny_trainer(logs).policy().contents
    export_onnx(contents, tmp_path / "plain.onnx")
    with torch.inference_mode(), torch.autocast("cpu"):
        export_onnx(contents, tmp_path / "moded.onnx")
    assert (tmp_path / "moded.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()
