import threading
from unittest import mock

import numpy as np
import pytest
import torch

from cdt_fast import _C, load_dataset
from cdt_fast.config import Settings
from cdt_fast.data.sampler import HostSampler, empty_batch
from cdt_fast.engine.gpu_feeds import SLOTS, StreamingFeed
from cdt_fast.ops.stream import random_bits
from cdt_fast.training.normalisation import fit_normalisation
from tests.helpers import episodes, write_hdf5

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


def sampler_for(path, **settings):
    data = load_dataset(path)
    scaling = fit_normalisation(data, None).scaling
    return (
        data,
        scaling,
        HostSampler(data, scaling, empty_batch(scaling.spec, Settings(**settings))),
    )


def start_rows(seed, step, windows, steps):
    words = (random_bits(torch.tensor([seed, step]), 0, 2 * windows).long() % 2**32).tolist()
    return [(high << 32 | low) % steps for high, low in zip(words[::2], words[1::2], strict=True)]


@hypothesis.given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=9).filter(lambda x: sum(x) > 1),
    context=st.integers(1, 9),
    seed=st.integers(0, 2**32 - 1),
    step=st.integers(0, 10**7),
)
@hypothesis.settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
def test_windows_are_scaled_slices_of_one_episode(tmp_path, lengths, context, seed, step):
    arrays = episodes(lengths)
    path = write_hdf5(tmp_path / "logs.hdf5", arrays)
    data, _, sampler = sampler_for(path, batch_size=11, context=context)
    for field in sampler.batch[:4]:
        field.fill_(torch.nan)
    sampler.fill(seed, step)

    low, high = arrays["actions"].min(0), arrays["actions"].max(0)
    standard = [(x - x.mean(0)) / x.std(0) for x in (arrays["observations"], arrays["rewards"])]
    returns = data.returns_to_go / np.abs(data.returns_to_go).max()
    scaled = returns, standard[0], 2 * (arrays["actions"] - low) / (high - low) - 1, standard[1]
    ends = np.cumsum(lengths)
    for i, row in enumerate(start_rows(seed, step, 11, sum(lengths))):
        episode = np.searchsorted(ends, row, side="right")
        length = min(context, ends[episode] - row)
        assert sampler.batch.lengths[i] == length
        assert sampler.batch.first_steps[i] == row - (ends[episode] - lengths[episode])
        for got, expected in zip(sampler.batch[:4], scaled, strict=True):
            np.testing.assert_allclose(got[i, :length], expected[row : row + length], atol=1e-4)
            assert not got[i, length:].any()


def test_windows_start_uniformly_over_steps_not_episodes(tmp_path):
    arrays = episodes([1, 1, 3, 45]) | {"rewards": np.arange(50.0)}
    _, scaling, sampler = sampler_for(write_hdf5(tmp_path / "a.hdf5", arrays), context=2)
    counts = np.zeros(50)
    for step in range(1000):
        sampler.fill(0, step)
        rows = scaling.user_rewards(sampler.batch.rewards[:, 0].numpy()).round().astype(int)
        counts += np.bincount(rows, minlength=50)
    assert ((counts - 1280) ** 2 / 1280).sum() < 95  # chi-square with 49 degrees, at p = 1e-4


def test_a_batch_depends_on_seed_and_step_alone(logs):
    sampler = sampler_for(logs)[2]

    def drawn(seed, step):
        sampler.fill(seed, step)
        return sampler.batch.observations.numpy().tobytes()

    first = drawn(1, 2)
    assert len({first, drawn(2, 1), drawn(1, 3), drawn(2, 2)}) == 4
    assert drawn(1, 2) == first


def test_python_runs_while_the_sampler_does(logs):
    sampler = sampler_for(logs, batch_size=16_384, context=60, width=2)[2]
    lengths, caught = sampler.batch.lengths.numpy(), False
    for step in range(200):
        lengths[:] = 0
        worker = threading.Thread(target=sampler.fill, args=(0, step))
        worker.start()
        while worker.is_alive() and not caught:
            caught = lengths[0] != 0 and lengths[-1] == 0  # half done: never, under the GIL
        worker.join()
        if caught:
            break
    assert caught


def test_an_output_of_another_type_is_refused_not_copied():
    with pytest.raises(TypeError):
        _C.fill_returns_to_go(np.ones(2, np.float32), np.array([0, 2]), np.zeros(2, np.float64))


def test_a_pinned_buffer_is_refilled_only_after_its_copy(logs, monkeypatch):
    data, scaling, expected = sampler_for(logs)
    order, zeros = mock.Mock(), torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *a, pin_memory=False, **k: zeros(*a, **k))
    events = (getattr(order, f"slot{i}") for i in range(SLOTS))
    monkeypatch.setattr(torch.cuda, "Event", lambda: next(events))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    feed = StreamingFeed(data, scaling, Settings(), torch.device("cpu"), "testing")
    fill = HostSampler.fill
    monkeypatch.setattr(HostSampler, "fill", lambda *a: (order.fill(), fill(*a)))
    for step in range(2 * SLOTS):
        order.reset_mock()
        feed.stage(step)
        slot = f"slot{step % SLOTS}"
        assert [c[0] for c in order.mock_calls] == [f"{slot}.synchronize", "fill", f"{slot}.record"]
        expected.fill(0, step)
        assert all(map(torch.equal, feed.batch, expected.batch))
