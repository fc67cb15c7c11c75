"""Feeds the readers damaged files and odd columns, under a cap on memory and time.

python -m tests.data.fuzz FOLDER FIRST_SEED CASES
"""

import faulthandler
import itertools
import os
import random
import resource
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

from cdt_fast import CdtError, load_dataset
from tests.data.formats import WRITERS, csv_text, write_parquet
from tests.data.logs import EPISODE, LAST, ROW, STEP, TABLE, VALUES

MOST_BYTES, MOST_SECONDS = 2 << 30, 30
SPLICES = [b'"', b",", b"\n", b"\r", b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b"nan", b"9e99", b";"]
NAMES = ["done", "timeouts", "is_first", "episode", "env_id", "step", "time", "index", "obs_z"]
NAMES += ["episode_lengths", "action_b", "reward", "rewards", "actions", "observations"]
FLAGS = {
    "end_flags": ["done", "none", "index", "step"],
    "start_flags": ["done", "is_first"],
    "episode_column": ["episode", "env_id", "none", "time"],
    "worker_column": ["env_id", "none", "index"],
    "step_column": ["step", "time", "none", "obs_x", "episode"],
    "between_files": ["join", "end"],
    "episode_steps": [1, 5],
    "encoding": ["utf-16", "cp1252"],
    "decimal_comma": [True],
    "time_column": ["time", "step", "index", "obs_x"],
    "missing": ["hold", "drop"],
    "categorical_columns": ["obs*", "actions", "obs_z", "actions[1]"],
    "cost_column": ["reward", "step"],
    "reward_formula": ["obs_x / step", "rewards * done", lambda log: log["index"]],
}


def damaged_file(rng, folder):
    name = rng.choice(list(WRITERS))
    WRITERS[name](folder / name, VALUES | {"terminals": LAST})
    file = rng.choice(sorted(x for x in folder.rglob("*") if x.is_file()))
    content = bytearray(file.read_bytes())
    for _ in range(rng.choice([1, 1, 3, 10])):
        at, new = rng.randrange(len(content)), rng.choice([*SPLICES, rng.randbytes(1)])
        content[at : at + rng.choice([len(new), len(new), len(new), 0, 9])] = new
    file.write_bytes(content)
    return folder / name


def odd_column(rng):
    noise = np.array([rng.randrange(4) for _ in ROW])
    column = rng.choice([LAST, STEP, EPISODE, ROW, noise, noise == 0, 0 * ROW, ROW / 7, ROW % 2])
    holed = [None if x == 0 else y for x, y in zip(noise, column.tolist(), strict=True)]
    odd = [holed, column.astype(str), column[:, None].tolist(), [[1] * x for x in noise]]
    odd += [np.where(noise, column, np.nan), column * 1e300, ROW.astype("M8[s]"), [None] * len(ROW)]
    odd += [[{"a": x} for x in holed], column.astype("f2"), column.astype("u8") - np.uint64(1)]
    words = np.array(rng.sample(["up", "é", "on", "Bad", "", "2", "nan", "left"], 4))
    words = words[rng.choice([noise, EPISODE])]
    odd += [
        words,
        words.tolist(),
        words.astype(object),
        list(np.c_[words, noise]),
        np.char.encode(words),
    ]
    return rng.choice([column, column, column[::-1], rng.choice(odd)])


def odd_table(rng, folder):
    kind, rows = rng.choice(["csv", "parquet", "arrays", "episodes"]), rng.choice([1, 2, 3, 36, 36])
    table = dict(TABLE if kind in ("csv", "parquet") else VALUES)
    table |= {name: odd_column(rng) for name in rng.sample(NAMES[: rng.choice([8, 15])], 3)}
    bounds = [0, *sorted(rng.choices(range(rows + 1), k=rng.choice([0, 2]))), rows]
    parts = [{k: x[a:b] for k, x in table.items()} for a, b in itertools.pairwise(bounds)]
    if kind == "arrays":
        return parts[0] | {rng.choice(NAMES): odd_column(rng)[: rng.choice([0, 3, rows])]}
    if kind == "episodes":
        return parts
    for number, part in enumerate(parts):
        path = folder / f"{number}.{kind}"
        path.write_text(csv_text(part)) if kind == "csv" else write_parquet(path, part)
    return folder if len(parts) > 1 else path


def main(folder, first, cases):
    os.environ["CDT_FAST_CACHE"] = str(folder / "case/.cache")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_FSIZE, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    outcomes = {"read": 0, "refused": 0, "crashed": 0}
    for seed in range(first, first + cases):
        rng = random.Random(seed)
        shutil.rmtree(folder / "case", ignore_errors=True)
        (folder / "case").mkdir(parents=True)
        (folder / "seed").write_text(str(seed))
        source = (damaged_file if seed % 2 else odd_table)(rng, folder / "case")
        named = rng.sample(sorted(FLAGS), 0 if seed % 2 else rng.choice([0, 0, 1, 2]))
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        try:
            load_dataset(source, **{name: rng.choice(FLAGS[name]) for name in named})
            outcomes["read"] += 1
        except CdtError:
            outcomes["refused"] += 1
        except Exception:
            print(f"seed {seed}: {traceback.format_exc(-2)}", file=sys.stderr)
            outcomes["crashed"] += 1
    print(*outcomes.values())


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
