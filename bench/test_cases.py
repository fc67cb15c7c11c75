"""`pytest bench/ --benchmark-only`. For ratios, `python -m bench.report` alternates rivals."""

import pytest

from bench.cases import GROUPS, INTERFACES, calls
from bench.common import UnavailableError, wait
from bench.timing import calls_per_round

CASES = [
    pytest.param(f"{device}: {group}", build, id=f"{device}: {group}: {name}".replace("×", "x"))
    for device, groups in (*GROUPS.items(), ("cpu", INTERFACES | calls.LIGHT_GROUPS))
    for group, cases in groups.items()
    for name, build in cases.items()
]


@pytest.mark.parametrize(("group", "build"), CASES)
def test_speed(benchmark, group, build):
    try:
        function = build()
    except UnavailableError as reason:
        pytest.skip(str(reason))

    def timed():
        function()
        wait()

    benchmark.group = group
    count, seconds = calls_per_round(timed)
    benchmark.pedantic(timed, rounds=3 if seconds < 1 else 1, iterations=count)
