"""Actions and readings that are choices, from the log to the policy and its export."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cdt_fast import Policy, evaluate, judge, load_dataset
from cdt_fast.data.draws import scaled_rows
from cdt_fast.data.kinds import find_spec
from cdt_fast.data.spec import Choice, Codec, Space, Spec
from cdt_fast.engine.runtime import choose_runtime
from cdt_fast.engine.selfcheck import self_check, shake
from cdt_fast.errors import InputError
from cdt_fast.evaluation.validation import validate
from tests.helpers import VARIANTS, assert_same_tensors, tiny_trainer, with_choices
from tests.training.test_trainer import interrupted

pytestmark = pytest.mark.usefixtures("no_plots")
BRISK = {"steps": 120, "batch_size": 32, "learning_rate": 0.02, "width": 16, "layers": 1}
RNG = np.random.default_rng(0)
MODES, GRADES = np.array(["cool", "heat", "idle"]), np.array(["coarse", "fine"])


def log_of(actions, rewards=None, observations=None):
    count, rng = len(actions), np.random.default_rng(1)
    return {
        "observations": rng.normal(size=(count, 1)) if observations is None else observations,
        "actions": np.reshape(actions, (count, -1)).astype(np.float32),
        "rewards": rng.normal(size=count) if rewards is None else rewards,
        "timeouts": np.arange(count) % 20 == 19,
    }


def trained(log, **flags):
    trainer = tiny_trainer(log, **BRISK | flags)
    for _ in range(trainer.settings.steps):
        trainer.step()
    return trainer.policy()


@pytest.fixture
def furnace(tmp_path):
    """The mode follows the temperature, and the valve the grade. The fan has three speeds."""
    rng = np.random.default_rng(0)
    temp, grade = rng.uniform(0, 90, 1_000).round(1), rng.integers(2, size=1_000)
    mode, valve = MODES[[1, 2, 0]][(temp // 30).astype(int) % 3], 20 + 50 * grade + temp / 50
    fan = rng.choice([0.1, 0.4, 0.7], 1_000)
    rows = zip(temp, GRADES[grade], mode, valve, fan, rng.normal(size=1_000), strict=True)
    lines = ["obs_temp,obs_grade,action_mode,action_valve,action_fan,reward,episode"]
    lines += [",".join(map(str, (*row, i // 20))) for i, row in enumerate(rows)]
    (tmp_path / "furnace.csv").write_text("\n".join(lines))
    return tmp_path / "furnace.csv"


@st.composite
def spaces(draw):
    width = draw(st.integers(1, 7))
    free, choices = list(draw(st.permutations(range(width)))), []
    while free and draw(st.booleans()):
        columns = tuple(free.pop() for _ in range(draw(st.integers(1, min(3, len(free))))))
        option = st.tuples(*[st.sampled_from([-2.0, 0.0, 0.5, 7.0])] * len(columns))
        options = draw(st.lists(option, min_size=1, max_size=5, unique=True))
        choices.append(Choice(columns, tuple(options)))
    return Space(width, choices=tuple(choices))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(spaces(), st.sampled_from([np, torch]))
def test_decoding_undoes_encoding_and_a_header_keeps_the_spec(space, xp):
    rows = np.random.default_rng(0).normal(size=(9, space.width)).astype(np.float32)
    strange = rows.copy()
    for columns, options in space.choices:
        rows[:, columns] = np.resize(options, (9, len(columns)))
    codec = Codec.of(xp, space)
    encoded = codec.encode(xp, xp.asarray(rows))
    assert encoded.shape == (9, space.dim)
    assert np.array_equal(codec.decode(xp, encoded), rows)
    no = xp.asarray(np.zeros(rows.shape, bool))
    assert not codec.unknown(xp, xp.asarray(rows), no).any()
    unknown = np.asarray(codec.unknown(xp, xp.asarray(strange), no))
    assert np.array_equal(np.flatnonzero(~unknown.all(0)), space.amounts)
    spec = Spec(space, space)
    assert Spec.from_facts(json.loads(json.dumps(spec.facts()))) == spec


@pytest.mark.parametrize(
    ("actions", "flags", "groups"),
    [
        (RNG.integers(4, size=600), {}, [((0,), 4)]),
        (RNG.integers(18, size=600), {}, [((0,), 18)]),
        (RNG.choice([10, 20, 35], 600), {}, [((0,), 3)]),
        (RNG.integers(4, size=600), {"continuous_actions": True}, []),
        (RNG.integers(101, size=600), {}, []),
        (RNG.integers(101, size=900), {"categorical_columns": ["actions"]}, [((0,), 101)]),
        (RNG.choice([0, 0.5, 1], 600), {}, []),
        (RNG.integers(2, size=(600, 3)), {}, []),
        (RNG.integers(3, size=(600, 2)), {}, [((0,), 3), ((1,), 3)]),
        (np.eye(4)[RNG.choice(4, 600, p=[0.9, 0.08, 0.01, 0.01])], {}, [((0, 1, 2, 3), 4)]),
        (np.eye(3)[RNG.integers(3, size=600)][:, 1:], {}, [((0, 1), 3)]),
        (np.eye(2)[RNG.integers(2, size=(600, 2))], {}, [((0, 1), 2), ((2, 3), 2)]),
    ],
)
def test_ids_and_switches_that_go_together_are_choices(actions, flags, groups):
    choices = find_spec(load_dataset(log_of(actions), **flags), None).action.choices
    assert [(x.columns, len(x.options)) for x in choices] == groups


def test_too_many_options_are_refused():
    with pytest.raises(InputError, match=r"action\[0\] has 200 different values"):
        tiny_trainer(
            log_of(np.arange(1_200).reshape(2, -1).T % 200), categorical_columns=["actions"]
        )


def test_the_sampler_gives_the_one_hots_that_acting_does(furnace):
    trainer = tiny_trainer(furnace, batch_size=50)
    trainer.step()
    batch, data, scaling = trainer.engine.feed.batch, trainer.plan.data, trainer.engine.scaling
    rewards = scaled_rows(data, scaling, "rewards", np.arange(1_000))
    rows = [np.flatnonzero(rewards == x)[0] for x in batch.rewards[:, 0].numpy()]
    for name in ("observations", "actions"):
        expected = scaled_rows(data, scaling, name, np.array(rows))
        assert np.array_equal(getattr(batch, name)[:, 0], expected)
    assert (batch.actions[:, 0, 2:].sum(-1) == 1).all()


def test_the_policy_never_gives_an_id_that_lies_between_the_logs_usual_ones():
    ids = np.random.default_rng(0).choice(4, 2_000, p=[0.47, 0.03, 0.03, 0.47])
    given = trained(log_of(ids)).act(np.linspace(-2, 2, 200)[:, None])
    assert set(given.flat) <= {0, 3}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_only_options_passes_the_self_check_and_resumes(variant, tmp_path):
    flags = {"variant": variant, "steps": 4, "checkpoint_every": 2}
    whole = tiny_trainer(with_choices(), **flags, out=tmp_path / "whole")
    self_check(whole.engine)
    whole.fit()
    interrupted(with_choices(), 3, **flags, out=tmp_path / "run")
    resumed = tiny_trainer(with_choices(), **flags, out=tmp_path / "run", resume=True)
    resumed.fit()
    assert_same_tensors(resumed.engine.snapshot(), whole.engine.snapshot())
    shake(whole.engine.learner)
    ids, _, on, off = whole.policy().act(3 * RNG.normal(size=(300, 5))).T
    assert set(ids) <= {0, 1, 5} and np.array_equal(np.sort([on, off], 0).mean(1), [0, 1])


def test_cdt_v_learns_the_best_choice_and_the_best_amount_from_random_ones():
    rng = np.random.default_rng(0)
    state, ids, amounts = (
        rng.uniform(-1, 1, 4_000),
        rng.integers(3, size=4_000),
        rng.uniform(-1, 1, 4_000),
    )
    rewards = (ids == np.where(state > 0, 2, 0)) + amounts
    log = log_of(np.c_[ids, amounts], rewards, state[:, None])
    policy = trained(log, variant="cdt-v", critic_steps=500, discount=0.5)
    given = policy.act([[-0.7], [0.7]])
    assert given[:, 0].tolist() == [0, 2] and (given[:, 1] > 0.5).all()


def test_a_policy_reads_and_gives_the_logs_words(furnace, tmp_path):
    tiny_trainer(furnace, **BRISK, variant="bc", out=tmp_path / "run").fit()
    policy = Policy.load(tmp_path / "run")
    mode, valve, fan = policy.act({"obs_temp": 10, "obs_grade": "fine "})
    assert mode == "heat" and valve > 60 and np.float32(fan) in np.float32([0.1, 0.4, 0.7])
    mode, valve, _ = policy.act([80, "coarse"], applied=["idle", 70, 0.1])
    assert mode == "cool" and valve < 30 and policy.unfamiliar == []
    policy.act([80, "powder"])
    assert policy.unfamiliar == ["obs_grade"]
    with pytest.raises(InputError, match="action_mode must be one of cool, heat, idle"):
        policy.act([80, "fine"], applied=["hot", 70, 0.1])
    with pytest.raises(InputError, match="not a finite number"):
        policy.act([80, None])
    policy.reset()
    both = policy.act({"obs_temp": [45, 10], "obs_grade": ["fine", "coarse"]})
    assert both[:, 0].tolist() == ["idle", "heat"]
    assert "obs_grade is a choice" in judge(tmp_path / "run", furnace)["verdict_reason"]


def test_logged_windows_give_the_held_out_error_and_the_rewards_of_plain_pytorch(furnace, tmp_path):
    trainer = tiny_trainer(furnace, **BRISK, holdout=0.2, out=tmp_path / "run")
    summary, contents = trainer.fit(), trainer.policy().contents
    assert summary["heldout_action_error"] < 0.5 * summary["heldout_action_error_of_mean"]
    plain = validate(contents, trainer.plan.data, choose_runtime("cpu", "reference")).metrics
    assert {name: summary[name] for name in plain} == pytest.approx(plain, rel=1e-4)


def test_a_new_log_is_read_by_its_words_and_may_add_some(furnace, tmp_path):
    tiny_trainer(furnace, **BRISK, variant="dt-r", out=tmp_path / "run").fit()
    old, other = Policy.load(tmp_path / "run"), tmp_path / "other.csv"
    other.write_text(furnace.read_text().replace("cool", "vent"))
    data = load_dataset(furnace)
    is_same = np.isin(np.arange(1_000), data.episode_starts) & (data.actions[:, 0] > 0)
    np.testing.assert_allclose(*(old.estimate_rewards(x)[is_same] for x in (furnace, other)), 1e-5)

    new = tiny_trainer(other, init=tmp_path / "run", width=None, layers=None).policy()
    assert set(new.contents.spec.action.words[0]) == {"cool", "heat", "idle", "vent"}
    readings = {"obs_temp": [10, 45, 80], "obs_grade": ["fine"] * 3}
    assert (
        new.act(readings)[:, 0].tolist() == old.act(readings)[:, 0].tolist() == [*MODES[[1, 2, 0]]]
    )


@pytest.mark.parametrize("named", [False, True])
def test_the_export_gives_the_policys_choices_and_their_words(named, furnace, tmp_path):
    from cdt_fast.acting.export import export_onnx

    onnxruntime, trainer = pytest.importorskip("onnxruntime"), tiny_trainer(furnace)
    shake(trainer.engine.learner)
    policy, path = trainer.policy(), tmp_path / "policy.onnx"
    export_onnx(policy.contents, path, named)
    session, seen = onnxruntime.InferenceSession(path), set()
    assert json.loads(session.get_modelmeta().custom_metadata_map["observation_words"])[1] == [
        *GRADES
    ]
    state = np.zeros(session.get_inputs()[1].shape)
    inputs = {"target_return": np.float32([policy.target_return])}
    for t in range(30):
        temp, grade, applied = 3.0 * t, t % 3, np.float32([t % 3, 30, 0.4])
        inputs |= {"observation": np.float32([temp, grade]), "state": state}
        if named:
            inputs["applied"] = applied
        else:
            state[-3:] = applied
        names = ["action", "next_state", "action_words"] + ["unfamiliar"] * named
        action, state, words, *unfamiliar = session.run(names, inputs)
        expected = policy.act([temp, [*GRADES, "new"][grade]], [MODES[t % 3], 30, 0.4])
        assert words.tolist() == [expected[0], "", ""] and MODES[int(action[0])] == expected[0]
        np.testing.assert_allclose(action[1:], expected[1:].astype(float), atol=1e-3)
        assert (unfamiliar[0] if named else state[-5:-3] > 0).tolist() == [False, grade == 2]
        seen.add(words[0])
    assert len(seen) > 1
    inputs["observation"] = np.float32([3, np.nan])
    action, words = session.run(["action", "action_words"], inputs)
    assert np.isnan(action).all() and words.tolist() == [""] * 3


@pytest.mark.parametrize(
    ("env", "observations", "ids"),
    [
        ("CartPole-v1", RNG.normal(size=(60, 4)), 2),
        ("FrozenLake-v1", np.arange(60)[:, None] % 16, 4),
    ],
)
def test_for_a_discrete_task_the_policy_gives_what_its_step_takes(env, observations, ids):
    gymnasium = pytest.importorskip("gymnasium")
    log = log_of(np.arange(60) % ids, observations=observations)
    policy, task = trained(log, env=env, steps=2), gymnasium.make(env)
    assert policy.contents.size.choices == (ids,)
    action = policy.act(task.reset(seed=0)[0])
    assert np.ndim(action) == 0 and task.action_space.contains(action)
    assert task.action_space.contains(policy.act(task.step(action)[0], applied=action))
    assert evaluate(policy, episodes=3)["length_mean"] > 1
    with pytest.raises(InputError, match=f"has {ids}, but {env} takes the whole numbers from 0"):
        tiny_trainer(log_of(np.arange(60) % (ids + 1), observations=observations), env=env)


def test_the_verdict_follows_choices_whose_numbers_have_no_order():
    rng, level, rows = np.random.default_rng(0), 0.0, []
    for choice in rng.integers(3, size=6_000):
        rows.append((level, choice, -(level**2)))
        level = 0.9 * level + 0.3 * (0, 1, -1)[choice] + 0.02 * rng.normal()
    levels, ids, rewards = np.array(rows).T
    log = log_of(ids, rewards, levels[:, None]) | {"timeouts": np.arange(6_000) % 100 == 99}
    facts = judge(trained(log, variant="cdt-v", critic_steps=1_000, discount=0.8), log)
    assert facts["verdict"] == "better" and -0.05 < facts["estimated_reward_mean"] <= 0


def test_a_policy_whose_choices_do_not_fit_is_refused():
    facts = Spec(Space(2), Space(2)).facts()
    for choices in ([[[2], [[0]]]], [[[0], [[0, 1]]]], [[[0], []]], [[[0], [[0]]]] * 2):
        with pytest.raises(ValueError, match="action_choices"):
            Spec.from_facts(facts | {"action_choices": choices})
