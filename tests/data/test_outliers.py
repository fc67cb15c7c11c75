import numpy as np
import pytest

from cdt_fast import load_dataset
from cdt_fast.errors import InputError
from tests.data.logs import save
from tests.helpers import episodes

STEPS = 4_000
LOG = episodes([40] * 100, 2, 2)
ENDS = np.flatnonzero(LOG["terminals"])
RNG = np.random.default_rng(0)


def with_column(name, values):
    array = LOG[name].astype(np.float64)
    array.reshape(STEPS, -1)[:, -1] = values
    return LOG | {name: array}


def put(base, rows, values):
    column = np.broadcast_to(base, STEPS).astype(np.float64)
    column[rows] = values
    return column


NOISE = RNG.normal(size=STEPS)
WILD = {
    "one huge value": put(NOISE, 777, 1e6),
    "one that is no code": put(NOISE, 777, -4321.5),
    "two": put(NOISE, [777, 3_000], [5_000, -7_000]),
    "a code for no reading, on many rows": put(NOISE, slice(777, 1_100), -999),
    "a code beside a switch": put(NOISE > 0, 777, 65_535),
    "one large value, on many rows": put(NOISE, slice(777, 900), 1e7),
    "one among very few": put(put(0, [5, 50], 1), 777, 1e6),
    "one among rare values": put(put(0, slice(0, None, 200), 1), 777, 1e5),
}


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
@pytest.mark.parametrize("kind", WILD)
def test_a_wild_value_is_refused_by_its_row_unless_it_is_real(kind, name):
    arrays = with_column(name, WILD[kind])
    with pytest.raises(InputError, match=rf"row 777 \(from 0\), {name}.* is far from the other"):
        load_dataset(arrays)
    assert getattr(load_dataset(arrays, keep_extremes=True), name)[777].flat[-1] == WILD[kind][777]


def test_a_wild_value_is_named_by_its_line_after_rows_have_moved(tmp_path):
    rows = np.arange(STEPS)
    table = {"obs": NOISE, "action": put(np.tanh(NOISE), 9, 50), "reward": NOISE, "step": rows % 40}
    with pytest.raises(InputError, match=f"line {STEPS - 8}, column action: 50 is far"):
        load_dataset(save(tmp_path / "log.csv", rows[::-1], table))


ORDINARY = {
    "one success": put(0, 777, 1_000),
    "one large level": put(0, slice(0, None, 50), 20_000),
    "rare use": put(0, RNG.choice(STEPS, 12), RNG.uniform(0, 100, 12)),
    "rare use above a noisy rest": put(NOISE / 1_000, slice(50, 58), RNG.uniform(0.5, 1, 8)),
    "per cent": RNG.integers(0, 100, STEPS),
    "a constant": put(0.3, slice(0, None, 3), 0.1 + 0.2),
    "a fair offset": 100_000 + NOISE,
    "tiny units": NOISE / 1e12,
    "float32's own jitter": put(np.float32(9.81), 5, np.nextafter(np.float32(9.81), 10)),
}


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_column_is_not_refused(kind, name):
    stored = getattr(load_dataset(with_column(name, ORDINARY[kind])), name)
    assert np.array_equal(stored.reshape(STEPS, -1)[:, -1], ORDINARY[kind].astype(np.float32))


@pytest.mark.parametrize("rows", [ENDS[:1], ENDS[:2], ENDS[::3], [5, 90, 700, 2_222]])
def test_a_rare_prize_above_small_costs_is_not_refused(rows):
    assert load_dataset(with_column("rewards", put(NOISE / 100, rows, 100))).rewards.max() == 100


def test_heavy_tails_are_not_refused():
    tails = [RNG.standard_cauchy, lambda x: RNG.lognormal(0, 3, x), lambda x: RNG.pareto(0.7, x)]
    wide = np.hstack([draw((STEPS, 80)) for draw in tails])
    assert load_dataset(LOG | {"observations": wide, "actions": wide}).actions.shape == wide.shape


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
@pytest.mark.parametrize("column", [1.7e9 + NOISE, 48.137154 + 2e-6 * NOISE])
def test_a_movement_that_float32_loses_is_refused_with_advice_that_keeps_it(column, name):
    with pytest.raises(InputError, match=rf"{name}.*too little for float32") as caught:
        load_dataset(with_column(name, column))
    base = float(str(caught.value).split("Subtract ")[1].split()[0])
    stored = getattr(load_dataset(with_column(name, column - base)), name)
    assert np.corrcoef(stored.reshape(STEPS, -1)[:, -1], NOISE)[0, 1] > 0.9999


@pytest.mark.parametrize("name", LOG)
@pytest.mark.parametrize("as_list", [False, True])
def test_a_masked_value_is_missing(name, as_list):
    array = np.ma.array(LOG[name][:40])
    log = {key: x[:40] for key, x in LOG.items()}
    assert len(load_dataset(log | {name: array}).rewards) == 40
    array[7] = np.ma.masked
    with pytest.raises(InputError, match=rf"row 7 .*{name}.*the value is missing"):
        load_dataset(log | {name: list(array) if as_list else array})
