import re

import pytest

from bench import d4rl
from tests.helpers import episodes, write_hdf5


def test_each_file_of_a_task_gets_a_row_of_scores(tmp_path, capsys):
    pytest.importorskip("mujoco")
    arrays = episodes([30, 20], 11, 3)
    arrays["rewards"][:] = 1_607.0138475 / 25  # halfway between Hopper's reference returns
    write_hdf5(tmp_path / "hopper_medium-v2.hdf5", arrays)
    (tmp_path / "notes.txt").touch()
    d4rl.main([str(tmp_path), "--variants", "bc", "--seeds", "0", "--steps", "2"])
    _, _, row, mean = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\| hopper_medium-v2 \| 50 \| 50.0 \| [\d.]+ ± 0.0 \|", row)
    assert mean.split("|")[3:] == row.split("|")[3:]
