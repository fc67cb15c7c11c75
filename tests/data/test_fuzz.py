import subprocess
import sys
from pathlib import Path

import pytest


def test_damaged_files_and_odd_columns_are_read_or_refused_and_nothing_else(tmp_path):
    pytest.importorskip("minari")
    command = [sys.executable, "-m", "tests.data.fuzz", tmp_path, "0", "300"]
    job = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (job.returncode, job.stderr) == (0, "")
    read, refused, crashed = map(int, job.stdout.split())
    assert min(read, refused) > 25
    assert not crashed
