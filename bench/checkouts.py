"""Runs a case from another checkout's own benchmarks, in a process that waits for its turns."""

import os
import subprocess
import sys
import weakref

SERVER = """
import os, sys
from bench.cases import GROUPS
replies, sys.stdout = sys.stdout, sys.stderr
function = GROUPS["cpu"][sys.argv[1]][sys.argv[2]]()
for calls in sys.stdin:
    for _ in range(int(calls)):
        function()
    print(file=replies, flush=True)
"""


def case_in(checkout, group, name, calls=1):
    """Each call of the result makes that many, so that waking the process counts for little."""
    server = subprocess.Popen(
        [sys.executable, "-c", SERVER, group, name],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def call():
        print(calls, file=server.stdin, flush=True)
        if not server.stdout.readline():
            raise RuntimeError(f"{checkout} could not run {group}: {name}")

    weakref.finalize(call, server.communicate)
    return call
