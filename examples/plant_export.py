"""Writes a historian's export of a simulated heated tank, as .csv, .parquet or .xlsx.

    python examples/plant_export.py plant.csv
    python examples/plant_export.py next_month.csv --changed --seed 1 --rows 3000

The export has an outage, a few blank or "Bad" readings, and columns of text. A workbook needs
`pip install xlsxwriter`. `Tank` is the plant itself, in which a policy can be scored.
"""

import argparse
import csv
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

SETPOINT, SHIFT, OUTAGE = 60.0, 480, 95  # °C; minutes
HEADER = ["Timestamp", "Operator", "Tank temp (°C)", "Feed temp (°C)", "Feed flow (L/min)"]
HEADER += ["Steam valve (%)", "Booster", "Cost (EUR)", "Comment"]
# Each operator's gain (% for a degree), the share of the feed's load that they allow for, the
# size of their whims (%), and how cold they let it get before the booster goes on (degrees).
OPERATORS = {"Ada": (8, 1.0, 5, 2), "Ben": (3, 0.7, 12, 0), "Cy": (1.5, 0.4, 20, -2)}


class Tank(gymnasium.Env):
    """Cold feed runs through a tank that should stay at 60 °C. A step is a minute, with no end.

    Observations are the tank's and the feed's temperature and the flow. Actions are a steam valve,
    from 0 to 100, and a costly electric booster, 0 or 1. A `changed` tank has a fouled steam coil
    and a colder feed.
    """

    observation_space = Box(-np.inf, np.inf, (3,), np.float32)
    action_space = Box(np.zeros(2, np.float32), np.array([100, 1], np.float32))

    def __init__(self, changed: bool = False) -> None:
        self.steam, self.usual_feed = (0.027, 14.0) if changed else (0.04, 20.0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = np.array([self.np_random.normal(SETPOINT, 3), self.usual_feed, 50.0])
        return self.state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        valve, booster = np.clip(action[0], 0, 100), float(action[1] > 0.5)
        temp, feed, flow = self.state
        noise = self.np_random.normal(size=3)
        temp += self.steam * valve + 1.2 * booster - flow * (temp - feed) / 1_000 + 0.05 * noise[0]
        feed += 0.02 * (self.usual_feed - feed) + 0.5 * noise[1]
        flow += 0.03 * (50 - flow) + 3.5 * noise[2]
        self.state = np.array([temp, feed, np.clip(flow, 10, 95)])
        cost = 0.1 * (temp - SETPOINT) ** 2 + 0.005 * valve + 0.4 * booster
        return self.state.astype(np.float32), -float(cost), False, False, {}


def operate(name: str, observation: np.ndarray, whim: np.ndarray) -> np.ndarray:
    gain, foresight, fidget, patience = OPERATORS[name]
    temp, feed, flow = observation
    needed = flow * (SETPOINT - feed) / 40
    valve = 50 + foresight * (needed - 50) + gain * (SETPOINT - temp) + fidget * whim[0]
    booster = SETPOINT - temp + 2 * whim[1] > 2 + patience
    return np.array([round(float(np.clip(valve, 0, 100)), 1), booster])


def export(count: int, seed: int = 0, changed: bool = False) -> list[list[Any]]:
    tank, rng = Tank(changed), np.random.default_rng(seed)
    observation, _ = tank.reset(seed=1_000_000 + seed)
    start, whim, rows = datetime(2024, 6 if changed else 5, 1), np.zeros(2), []
    for minute in range(count + OUTAGE):
        name = list(OPERATORS)[minute // SHIFT % len(OPERATORS)]
        whim = 0.6 * whim + 0.8 * rng.normal(size=2)
        action = operate(name, observation, whim)
        readings: list[Any] = [round(float(x), 2) for x in observation]
        observation, reward, *_ = tank.step(action)
        if rng.random() < 0.002:
            readings[rng.integers(3)] = "Bad" if rng.random() < 0.5 else None
        if not 0 <= minute - count * 2 // 5 < OUTAGE:
            done = [float(action[0]), "ON" if action[1] else "OFF", round(-reward, 4)]
            comment = "shift change, all normal" if minute % SHIFT == 0 else None
            rows.append([start + timedelta(minutes=minute), name, *readings, *done, comment])
    return rows


def write(path: Path, rows: list[list[Any]]) -> None:
    if path.suffix == ".xlsx":
        import xlsxwriter

        with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
            sheet = book.add_worksheet("Tank")
            for number, row in enumerate([HEADER, *rows]):
                sheet.write_row(number, 0, row)
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        # A column has one type, so "Bad" makes text of all its readings.
        columns = [
            [x if x is None else str(x) for x in cells] if "Bad" in cells else cells
            for cells in zip(*rows, strict=True)
        ]
        pyarrow.parquet.write_table(pyarrow.table(columns, HEADER), path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([HEADER, *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--rows", type=int, default=43_200, help="a month of minutes by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--changed", action="store_true", help="a fouled coil and a colder feed")
    args = parser.parse_args()
    if args.path.suffix not in (".csv", ".parquet", ".xlsx") or args.rows < 1 or args.seed < 0:
        parser.error("give a .csv, .parquet or .xlsx file, at least one row, and a seed from 0")
    write(args.path, export(args.rows, args.seed, args.changed))
