import json

import numpy as np
import pytest

from cdt_fast import TrainConfig, Trainer, load_dataset
from cdt_fast.acting.logged import logged_windows
from cdt_fast.acting.tensor_file import save_tensors
from cdt_fast.data.holdout import hold_out, stretch_steps
from cdt_fast.runs import checkpoint
from tests.helpers import episodes, tiny_trainer, write_hdf5


@pytest.mark.parametrize("lengths", [[40_000], [17_000, 23_000], [3, 39_000, 997]])
def test_stretches_of_long_episodes_are_held_out_all_over_the_log(lengths):
    data = load_dataset(episodes(lengths))
    split = hold_out(data, 0.1, stretch_steps(data, 0.1))
    held = np.array(split.held_out)
    assert np.diff(split.episode_starts)[held].sum() == pytest.approx(4_000, rel=0.2)
    assert np.diff([0, *split.episode_starts[held], 40_000]).max() < 5_000
    assert len(split.terminated) <= len(lengths) + 2 * len(held)


@pytest.mark.parametrize("lengths", [[1_000] * 3, [1_001] * 60, [900]])
def test_short_or_many_episodes_stay_whole(lengths):
    assert stretch_steps(load_dataset(episodes(lengths)), 0.1) is None


def test_a_run_with_held_out_stretches_goes_by_the_real_episodes(tmp_path, no_plots):
    arrays = episodes([1_500, 1_200])
    cut, whole = (tiny_trainer(arrays, steps=1, holdout=x, out=tmp_path / str(x)) for x in (0.1, 0))
    assert cut.plan.data.held_out and cut.plan.size == whole.plan.size
    ours, theirs = cut.policy(), whole.policy()
    assert (ours.lap_steps, ours.target_return) == (1_500, theirs.target_return)
    assert cut.plan.notes()[0] == whole.plan.notes()[0]
    assert "2 stretch(es) with 200 steps are held out of training, to test it" in cut.plan.notes()
    assert cut.fit()["data_return_mean"] == whole.fit()["data_return_mean"]

    data = cut.plan.data
    for batch, _, rows, _ in logged_windows(ours.contents, data, np.array(data.held_out)):
        assert batch.first_steps.tolist() == (rows[:, 0] % 1_500).tolist()


def test_a_run_that_held_out_whole_episodes_resumes_and_repeats_so(tmp_path, no_plots, monkeypatch):
    logs, run = write_hdf5(tmp_path / "logs.hdf5", episodes([1_500, 1_200])), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("cdt_fast.training.plan.stretch_steps", lambda *_: None)
        tiny_trainer(logs, steps=1, out=run).fit()
    state, header = checkpoint.read_checkpoint(run)
    config = json.loads((run / "config.json").read_text())
    del header["recipe"]["heldout_stretch_steps"], config["heldout_stretch_steps"]
    header = {name: header[name] for name in ("recipe", "setup", "rows")}
    save_tensors(run / "checkpoint.safetensors", "checkpoint", 2, state, header)
    (run / "config.json").write_text(json.dumps(config | {"format_version": 1}))

    resumed = tiny_trainer(logs, steps=2, out=run, resume=True)
    for trainer in (resumed, Trainer(TrainConfig.from_file(run))):
        assert trainer.plan.data.held_out == (1,) and len(trainer.plan.data.terminated) == 2
    assert resumed.fit()["steps"] == 2
    assert len(Trainer(TrainConfig.from_file(run, holdout=0.2)).plan.data.held_out) > 1
