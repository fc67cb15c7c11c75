"""A policy with no target and no episode clock."""

import dataclasses

import numpy as np
import pytest

from cdt_fast import Policy
from cdt_fast.acting.policy_file import save_policy_file
from cdt_fast.acting.tensor_file import load_header
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError
from tests.helpers import BACKENDS, episodes, runtime_for, tiny_trainer

OBSERVATIONS = np.random.default_rng(0).standard_normal((14, 5)).astype(np.float32)


def with_one_time(lengths):
    """With no clock, and a twin whose clock is long and has that one row all through."""
    trainer = tiny_trainer(episodes(lengths), variant="bc", layers=1, one_step_episodes=True)
    shake(trainer.engine.learner)
    contents = trainer.policy().contents
    row = contents.weights["policy.embed.time"][:1]
    return [
        dataclasses.replace(
            contents,
            size=dataclasses.replace(contents.size, time_steps=rows),
            weights=contents.weights | {"policy.embed.time": row.repeat(rows, 1)},
        )
        for rows in (1, 100)
    ]


def play(contents, runtime, steps=None):
    policy = Policy(contents, runtime)
    return [policy.act(x) for x in OBSERVATIONS[:steps]]


@pytest.mark.parametrize("backend", BACKENDS[:1] + BACKENDS[2:4])
def test_the_window_slides_past_the_longest_episode(backend, monkeypatch):
    endless, twin = with_one_time([5, 3])
    assert endless.lap_steps is None
    got = play(endless, runtime_for(backend, monkeypatch), 7)
    np.testing.assert_allclose(got, play(twin, choose_runtime("cpu", "reference"), 7), atol=1e-5)


@pytest.mark.parametrize("longest", [1, 2])
def test_the_window_is_no_longer_than_a_logged_episode(longest):
    (endless, twin), runtime = with_one_time([longest] * 4), choose_runtime("cpu")
    twin = dataclasses.replace(twin, size=dataclasses.replace(twin.size, context=longest))
    np.testing.assert_allclose(play(endless, runtime), play(twin, runtime), atol=1e-6)


def test_a_release_that_would_play_laps_refuses_the_file(tmp_path):
    save_policy_file(tmp_path / "a", with_one_time([5, 3])[0])
    assert Policy.load(tmp_path / "a").lap_steps is None
    with pytest.raises(InputError, match="Upgrade"):
        load_header(tmp_path / "a", "policy", version=1)


def test_an_older_file_with_no_clock_keeps_its_whole_window(tmp_path):
    contents = dataclasses.replace(with_one_time([5, 3])[0], longest_episode=0)
    save_policy_file(tmp_path / "older", contents)
    older = Policy.load(tmp_path / "older").contents
    assert (older.lap_steps, older.window_steps) == (None, contents.size.context)


def test_the_export_slides_too_at_any_step_count(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from cdt_fast.acting.export import export_onnx

    endless, _ = with_one_time([5, 3])
    export_onnx(endless, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    expected = play(endless, choose_runtime("cpu"))
    for skipped in (0, 2**24 - 8, 2**31 - 8, 2**32 - 8, 2**52):
        state = np.zeros(session.get_inputs()[1].shape)
        for step, observation in enumerate(OBSERVATIONS):
            state[0] += skipped * (step == 4)
            action, state = session.run(None, {"observation": observation, "state": state})
            np.testing.assert_allclose(action, expected[step], atol=2e-5)
        assert state[0] == skipped + len(OBSERVATIONS)
