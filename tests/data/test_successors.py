import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.acting.matching import matched
from cdt_fast.data import readers
from cdt_fast.data.stretches import cut
from tests.data.formats import WRITERS, columns, csv_text, split, write_minari
from tests.helpers import episodes, tiny_trainer

LENGTHS, STOPS = [7, 4, 9], [7, 11, 20]
FINAL = np.arange(15, dtype=np.float32).reshape(3, 5) / 8


def with_next():
    log = episodes(LENGTHS)
    log["next_observations"] = np.roll(log["observations"], -1, 0)
    log["next_observations"][log["terminals"]] = FINAL
    return log


def with_closing_rows():
    log = episodes(LENGTHS)
    return log | {"observations": np.insert(log["observations"], STOPS, FINAL, 0)}


@pytest.mark.parametrize("name", ["flat.hdf5", "plain.npz", "protocol4.pkl"])
@pytest.mark.parametrize("numbers", [30, 1 << 21])
def test_next_observations_give_each_episodes_final_one(name, numbers, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_NUMBERS", numbers)
    WRITERS[name](tmp_path / name, with_next())
    data = load_dataset(tmp_path / name)
    assert np.array_equal(data.final_observations, FINAL)
    assert data.fingerprint == load_dataset(episodes(LENGTHS)).fingerprint


def test_an_observation_more_than_there_are_actions_is_the_final_one(tmp_path):
    listed = with_closing_rows() | {"episode_lengths": np.array(LENGTHS)}
    assert np.array_equal(load_dataset(listed).final_observations, FINAL)
    data = load_dataset(write_minari(tmp_path / "minari", episodes(LENGTHS)))
    assert np.array_equal(data.final_observations, data.observations[[0, 7, 11]])  # as written


def test_a_closing_row_holds_the_final_observation_in_any_order_of_rows(tmp_path):
    log = with_closing_rows()
    for name in ("actions", "rewards"):
        log[name] = np.insert(log[name], STOPS, np.nan, 0)
    log["terminals"] = np.isin(np.arange(23), [7, 12, 22])
    table = columns(log) | {"step": np.r_[:8, :5, :10]}
    (path := tmp_path / "log.csv").write_text(csv_text({k: x[::-1] for k, x in table.items()}))
    assert np.array_equal(load_dataset(path).final_observations, FINAL)


def test_final_observations_follow_shuffled_rows():
    log = with_next() | {"episode": np.repeat([0, 1, 2], LENGTHS), "step": np.r_[:7, :4, :9]}
    order = np.random.default_rng(0).permutation(20)
    data = load_dataset({name: x[order] for name, x in log.items()})
    assert np.array_equal(data.final_observations, FINAL)


def test_a_cut_episode_ends_on_the_next_rows_observation():
    log = with_next()
    expected = np.insert(FINAL, [0, 2], log["observations"][[5, 16]], 0)
    assert np.array_equal(load_dataset(log, episode_steps=5).final_observations, expected)
    assert np.array_equal(cut(load_dataset(log), [5, 16]).final_observations, expected)
    del log["next_observations"]
    expected[[1, 2, 4]] = np.nan
    np.testing.assert_array_equal(load_dataset(log, episode_steps=5).final_observations, expected)


def test_what_a_source_lacks_or_spoils_is_unknown():
    assert load_dataset(episodes(LENGTHS)).final_observations is None
    unfit = with_next() | {"next_observations": np.zeros((20, 2))}
    assert load_dataset(unfit).final_observations is None
    listed = split(with_next())
    del listed[0]["next_observations"]
    listed[2]["next_observations"][-1, 3] = np.inf
    blank = np.full(5, np.nan)
    np.testing.assert_array_equal(load_dataset(listed).final_observations, [blank, FINAL[1], blank])


def test_a_bad_reading_is_no_final_observation():
    log = episodes([60])
    log["observations"][30, 1] = -9999
    assert np.isnan(load_dataset(log, missing="drop").final_observations).all()


def test_final_observations_keep_to_their_columns_in_another_order():
    def named(order, shift=0):
        log = with_next()
        for name in ("observations", "next_observations"):
            log[name] = {key: log[name][:, i] + shift for i, key in enumerate("abcde")}
        return load_dataset(log, observation_columns=list(order))

    both = load_dataset([named("abcde"), named("edcba", 1)])
    assert np.array_equal(both.final_observations, np.vstack([FINAL, FINAL + 1]))
    policy = tiny_trainer(named("abcde")).policy()
    assert np.array_equal(matched(policy.contents, named("edcba")).final_observations, FINAL)
