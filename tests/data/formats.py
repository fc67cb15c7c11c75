"""One dataset, saved in each supported format as its own tools save it."""

import json
import pickle

import h5py
import numpy as np

from tests.helpers import write_hdf5

VALUES = ("observations", "actions", "rewards")


def split(arrays):
    ends = np.flatnonzero(arrays["terminals"])[:-1] + 1
    parts = {name: np.split(array, ends) for name, array in arrays.items()}
    return [dict(zip(parts, episode, strict=True)) for episode in zip(*parts.values(), strict=True)]


def columns(arrays):
    table = {"episode": np.cumsum(arrays["terminals"]) - arrays["terminals"]}
    for stem, name in (("obs", "observations"), ("action", "actions")):
        table |= {f"{stem}_{i}": column for i, column in enumerate(arrays[name].T)}
    return table | {"reward": arrays["rewards"]}


def csv_text(table):
    rows = [table.keys(), *zip(*table.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def write_csv(path, arrays):
    path.write_text(csv_text(columns(arrays)))


def write_json_lines(path, arrays):
    rows = zip(*(x.tolist() for x in arrays.values()), strict=True)
    path.write_text("\n".join(json.dumps(dict(zip(arrays, row, strict=True))) for row in rows))


def write_workbook(path, arrays):
    import xlsxwriter

    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, (name, column) in enumerate(columns(arrays).items()):
            sheet.write_column(0, number, [name, *column.tolist()])


def write_csv_folder(path, arrays):
    path.mkdir()
    for number, episode in enumerate(split(arrays), 8):  # so that 10 must follow 9
        table = {name: x for name, x in columns(episode).items() if name != "episode"}
        (path / f"day{number}.csv").write_text(csv_text(table))


def write_parquet(path, table):
    import pyarrow as pa
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table(table), path, row_group_size=7)


def write_pickle(protocol):
    return lambda path, arrays: path.write_bytes(pickle.dumps(split(arrays), protocol))


def write_d3rlpy_1(path, arrays):
    ends = arrays["terminals"].astype(np.float32)
    extra = {"terminals": 0 * ends, "episode_terminals": ends, "discrete_action": False}
    write_hdf5(path, arrays | extra | {"version": "1.0"})


def write_d3rlpy_2(path, arrays):
    with h5py.File(path, "w") as file:
        file["num_episodes"], file["version"] = len(split(arrays)), "2.1"
        for i, episode in enumerate(split(arrays)):
            for name in VALUES:
                file[f"{name}_{i}"] = episode[name].reshape(len(episode[name]), -1)
            file[f"terminated_{i}"] = False


def write_robomimic(path, arrays):
    with h5py.File(path, "w") as file:
        for i, episode in enumerate(split(arrays)):
            demo, seen = file.create_group(f"data/demo_{i}"), episode["observations"]
            demo["obs/b"], demo["obs/a"], demo["states"] = seen[:, 2:], seen[:, :2], -seen
            demo["actions"], demo["rewards"] = episode["actions"], episode["rewards"]
            demo["dones"] = np.ones(len(seen))  # there it marks success, not an end


def write_minari(path, arrays, data_format="hdf5", keys=None, **metadata):
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    def box(array):
        return spaces.Box(-np.inf, np.inf, array.shape[1:], np.float32)

    def shaped(seen):
        return {key: seen[:, part] for key, part in keys.items()} if keys else seen

    seen = shaped(arrays["observations"])
    space = spaces.Dict({key: box(x) for key, x in seen.items()}) if keys else box(seen)
    path.mkdir(parents=True)
    storage = MinariStorage.new(
        path / "data", space, box(arrays["actions"]), data_format=data_format
    )
    storage.update_episodes(
        EpisodeBuffer(
            observations=shaped(np.concatenate([x["observations"], x["observations"][:1]])),
            actions=x["actions"],
            rewards=x["rewards"],
            terminations=x["terminals"],
            truncations=np.zeros(len(x["rewards"]), bool),
            infos={},
        )
        for x in split(arrays)
    )
    file = path / "data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | metadata))
    return path


WRITERS = {
    "flat.hdf5": write_hdf5,
    "d3rlpy1.h5": write_d3rlpy_1,
    "d3rlpy2.h5": write_d3rlpy_2,
    "robomimic.hdf5": write_robomimic,
    "plain.npz": lambda path, arrays: np.savez(path, **arrays),
    "by-column.npz": lambda path, arrays: np.savez_compressed(
        path,
        obs=np.asfortranarray(arrays["observations"]),
        action=arrays["actions"].astype(">f8"),
        reward=arrays["rewards"][:, None],
        done=arrays["terminals"].astype(int),
    ),
    "table.csv": write_csv,
    "table.jsonl": write_json_lines,
    "table.xlsx": write_workbook,
    "days": write_csv_folder,
    "columns.parquet": lambda path, arrays: write_parquet(path, columns(arrays)),
    "lists.parquet": lambda path, arrays: write_parquet(
        path, {name: list(x) if x.ndim == 2 else x for name, x in arrays.items()}
    ),
    "struct.parquet": lambda path, arrays: write_parquet(
        path,
        {
            "observation": [{"b": x[2:], "a": x[:2]} for x in arrays["observations"]],
            "action": list(arrays["actions"]),
            "next.reward": arrays["rewards"],
            "episode_index": [f"run {x}" for x in columns(arrays)["episode"]],
        },
    ),
    **{f"protocol{protocol}.pkl": write_pickle(protocol) for protocol in (0, 2, 4, 5)},
    **{
        f"minari-{kind}": lambda path, arrays, kind=kind: write_minari(path, arrays, kind)
        for kind in ("hdf5", "arrow", "parquet")
    },
}
