"""A run that starts from a trained policy."""

import shutil

import numpy as np
import pytest

from cdt_fast import Policy, TrainConfig, Trainer
from cdt_fast.errors import InputError
from tests.helpers import episodes, tiny_trainer
from tests.training.test_repeating import assert_same_policy, doubts
from tests.training.test_trainer import interrupted

pandas = pytest.importorskip("pandas")
pytestmark = pytest.mark.usefixtures("no_plots")
READINGS = np.random.default_rng(5).normal(size=(8, 3)).astype(np.float32)


def log(seed=0, length=20, order="abc", **changes):
    """Sensor c is constant. Each change is a function of its column."""
    arrays = episodes([length] * 4, 3, 2, seed)
    columns = dict(zip("abc", arrays["observations"].T, strict=True))
    columns |= {"c": np.full(4 * length, 7.0), **dict(zip("uv", arrays["actions"].T, strict=True))}
    columns |= {name: change(columns[name]) for name, change in changes.items()}
    table = {f"obs_{name}": columns.get(name, columns["a"]) for name in order}
    table |= {f"action_{name}": columns[name] for name in ("uv" if order[0] == "a" else "vu")}
    return pandas.DataFrame(table | {"reward": arrays["rewards"], "done": arrays["terminals"]})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("old") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cdt_fast.training.callbacks.Plots.on_end", lambda *_: None)
        patch.setenv("CDT_FAST_CACHE", str(run.parent))
        tiny_trainer(log(), steps=40, learning_rate=0.01, variant="dt-r", out=run).fit()
    return run


def started(run, data, **flags):
    return Trainer(TrainConfig(dataset=data, init=run, device="cpu", **flags))


def actions(policy):
    policy.reset(50)
    return np.array([policy.act(x) for x in READINGS])


def test_it_begins_as_the_policy_whatever_the_order_of_the_columns(trained):
    old, shifted = (
        Policy.load(trained),
        {"a": lambda x: x + 1, "u": lambda x: x / 2, "v": lambda x: x / 2},
    )
    trainers = [started(trained, log(length=30, order=x, **shifted)) for x in ("abc", "cab")]
    new = trainers[1].policy()
    assert (new.variant, new.observation_fields) == ("dt-r", old.observation_fields)
    assert new.action_fields == old.action_fields
    assert np.array_equal(
        new.contents.scaling.observation_mean, old.contents.scaling.observation_mean
    )
    assert new.contents.scaling.return_scale == old.contents.scaling.return_scale
    assert np.array_equal(actions(new), actions(old))
    assert new.lap_steps == 30 and new.target_return > 1.3 * old.target_return

    for trainer in trainers:
        trainer.step()
    assert np.array_equal(*(actions(trainer.policy()) for trainer in trainers))


def test_a_sensor_that_wakes_changes_nothing_until_it_is_learned(trained):
    trainer = started(trained, log(c=lambda x: np.cos(np.arange(len(x)))), steps=9)
    assert "constant before, and read from now on: obs_c" in trainer.plan.notes()
    assert np.array_equal(actions(trainer.policy()), actions(Policy.load(trained)))
    trainer.step()
    policy = trainer.policy()
    first = policy.act([0, 0, 1])
    policy.reset()
    assert (policy.act([0, 0, -1]) != first).any()


def test_a_range_widens_for_actions_well_outside_it_and_the_policy_hardly_moves(trained):
    old = Policy.load(trained)
    trainer = started(trained, log(u=lambda x: x + 1.5, v=lambda x: x * 1.01, b=lambda x: x + 99))
    before, after = old.contents.scaling, trainer.plan.normalisation.scaling
    assert after.action_high == pytest.approx(before.action_high + np.array([1.5, 0]))
    assert np.array_equal(after.action_low, before.action_low)
    assert np.abs(actions(trainer.policy()) - actions(old)).max() < 0.15
    notes = "\n".join(trainer.plan.notes())
    for words in ("new range: action_u\n", "clipped to it: action_v\n", "their units: obs_b\n"):
        assert words in notes


def test_levels_and_familiar_readings_cover_both_logs(tmp_path):
    def speeds(*levels):
        return lambda x: np.resize(np.array(levels, float), len(x))

    tiny_trainer(log(u=speeds(0, 1, 2)), steps=1, variant="dt", out=tmp_path / "run").fit()
    for new, levels in [((1,), (0, 1, 2)), ((2, 3), (0, 1, 2, 3)), (np.arange(20) / 10, ())]:
        data = log(u=speeds(*new), v=speeds(0, 1), a=lambda x: x + 20)
        policy = started(tmp_path / "run", data).policy()
        assert policy.contents.spec.action.levels == (levels, ())
    for reading, unfamiliar in [(0, 0), (20, 0), (40, 1)]:
        policy.reset()
        policy.act([reading, 0, 7])
        assert len(policy.unfamiliar) == unfamiliar


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (
            log(order="abd"),
            {},
            "lacks obs_c and also has obs_d. The policy has obs_a, obs_b, obs_c",
        ),
        (episodes([9, 9], 4, 2), {}, "it has 3 observations, but arrays in memory has 4"),
        (log(), {"width": 16}, "it has --width 12, not 16"),
        (log(), {"variant": "bc"}, "a dt-r policy cannot become a bc one"),
    ],
)
def test_what_does_not_fit_the_policy_is_refused(data, flags, message, trained):
    with pytest.raises(InputError, match=f"--init .*run: .*{message}"):
        started(trained, data, **flags)


def test_it_resumes_and_repeats_after_the_policy_has_gone(trained, tmp_path):
    old, data = shutil.copytree(trained, tmp_path / "old"), log(1)
    whole, run, again = (tmp_path / name for name in ("whole", "run", "again"))
    flags = {"init": old, "variant": "cdt", "steps": 8, "checkpoint_every": 4}
    tiny_trainer(data, **flags | {"init": old / "policy.safetensors"}, out=whole).fit()
    interrupted(data, 6, **flags, out=run)
    shutil.copy(whole / "policy.safetensors", old)
    tiny_trainer(data, **flags, out=run, resume=True).fit()
    assert_same_policy(whole, run)

    shutil.rmtree(old)
    trainer = Trainer(TrainConfig.from_file(run, dataset=data, out=again))
    trainer.fit()
    assert_same_policy(whole, again)
    assert not doubts(trainer)

    shutil.copy(whole / "policy.safetensors", run / "init.safetensors")
    with pytest.raises(InputError, match=r"not the policy that .*run began with"):
        tiny_trainer(data, **flags, out=run, resume=True)
    with pytest.raises(InputError, match="began with no --init"):
        tiny_trainer(log(), init=whole, out=trained, resume=True)
