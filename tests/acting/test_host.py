"""`Policy` and `Trainer` inside other people's programs."""

import collections
import copy
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from cdt_fast.engine import host
from cdt_fast.engine.selfcheck import shake
from cdt_fast.errors import InputError
from tests.helpers import assert_same_tensors, episodes, tiny_trainer

OBSERVATIONS = np.random.default_rng(0).standard_normal((9, 2))
MODES = {
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
}


def named_policy(**flags):
    arrays = episodes([20, 20], 2, 1)
    arrays["observations"] = dict(zip(("heat", "level"), arrays["observations"].T, strict=True))
    trainer = tiny_trainer(arrays, **flags)
    shake(trainer.engine.learner)
    return trainer.policy()


@pytest.fixture
def policy():
    return named_policy()


def play(policy, observations=OBSERVATIONS):
    policy.reset()
    return np.array([policy.act(x) for x in observations])


def test_shallow_copies_in_threads_each_play_their_own_episode(policy):
    inputs = [OBSERVATIONS * scale for scale in range(1, 25)]
    expected = [play(policy, x) for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        got = list(pool.map(lambda x: play(copy.copy(policy), x), inputs))
    assert np.array_equal(got, expected)


class Slow:
    """An observation that keeps its thread inside `act` until it is released."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.entered.set()
        self.released.wait(60)
        return OBSERVATIONS[0].astype(dtype)


def test_a_second_thread_is_refused_and_the_first_is_unharmed(policy):
    expected, slow = play(policy), Slow()
    policy.reset()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(policy.act, slow)
        slow.entered.wait(60)
        for call in (policy.reset, lambda: policy.act([0, 0]), lambda: policy.keep([True])):
            with pytest.raises(InputError, match=r"another thread.*copy\.copy"):
                call()
        slow.released.set()
    assert np.array_equal([first.result(), *map(policy.act, OBSERVATIONS[1:])], expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_acts_though_its_parent_has_used_threads_and_is_acting():
    observations, slow = np.tile(OBSERVATIONS[:, None], (1, 400, 1)), Slow()  # enough for threads
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with host.own_modes(threads=2), ThreadPoolExecutor(1) as pool:
        policy = named_policy()
        expected = play(policy, observations)
        policy.reset()
        pool.submit(policy.act, slow)
        slow.entered.wait(60)
        child = context.Process(target=lambda: theirs.send(play(policy, observations)))
        child.start()
        slow.released.set()
        answer = ours.poll(30) and ours.recv()
        child.kill()
        child.join()
    assert np.array_equal(answer, expected)


def test_sending_a_policy_to_a_process_leaves_its_weights_in_place(policy):
    addresses = [x.data_ptr() for x in policy.contents.weights.values()]
    received = ForkingPickler.loads(ForkingPickler.dumps(policy))
    assert [x.data_ptr() for x in policy.contents.weights.values()] == addresses
    assert np.array_equal(play(received), play(policy))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("mode", MODES)
def test_acting_in_and_out_of_a_mode_gives_the_same_actions(mode, backend):
    expected = play(named_policy(backend=backend))
    with MODES[mode]():
        policy = named_policy(backend=backend)
        actions = [policy.act(x) for x in OBSERVATIONS[:6]]
    assert np.array_equal(actions + [policy.act(x) for x in OBSERVATIONS[6:]], expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("mode", MODES)
def test_training_in_a_mode_gives_the_same_policy(mode, backend, logs, tmp_path, monkeypatch):
    monkeypatch.setattr("cdt_fast.training.callbacks.Plots.on_end", lambda *_: None)
    plain = tiny_trainer(logs, steps=5, backend=backend, out=tmp_path / "plain")
    plain.fit()
    with MODES[mode]():
        state = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        inside = tiny_trainer(logs, steps=5, backend=backend, out=tmp_path / "inside")
        inside.step()
        inside.fit()
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == state
    assert_same_tensors(*(x.policy().contents.weights for x in (plain, inside)))


def test_labelled_rows_are_read_by_label(policy):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    row = {"level": -1.0, "heat": 2.0}
    expected = play(policy, [[2, -1]]).item()
    assert play(policy, [[-1, 2]]).item() != expected
    for observation in (
        pandas.Series(row | {"note": "fine"}),
        pandas.DataFrame([row], index=[7]),
        next(pandas.DataFrame([row]).itertuples()),
        pandas.DataFrame([row]).to_records()[0],
        pyarrow.Table.from_pylist([row]),
        collections.namedtuple("Unrelated", "a b")(2, -1),
        pandas.Series([2, -1]),
    ):
        assert play(policy, [observation]).item() == expected, observation
    for labels, message in [
        (["level", "Heat"], "has no 'heat'"),
        (["a", "b"], "has no 'heat'"),
        (["heat", "heat"], "a label twice"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(pandas.Series([1, 2], labels))


@pytest.mark.parametrize(
    "observation", [np.ma.array([1, 2], mask=[0, 1]), {"heat": 1, "level": np.ma.masked}]
)
def test_a_masked_reading_is_missing(observation, policy):
    with pytest.raises(InputError, match=r"observation\[1\] is nan"):
        policy.act(observation)


@pytest.mark.parametrize("mask", [[1, 0, 1], [0, 2], [True, False], [[True, False, True]], True])
def test_keep_takes_nothing_but_a_whole_mask(mask, policy):
    policy.act(OBSERVATIONS[:3])
    before = policy.estimated_return
    with pytest.raises(InputError, match="True or False for each of the 3"):
        policy.keep(mask)
    policy.keep([True, False, True])
    assert np.array_equal(policy.estimated_return, before[[0, 2]])
