"""Times rivals in alternating rounds, so that a noisy machine slows them alike."""

import statistics
import time

from bench.common import UnavailableError, wait

ROUND_SECONDS = 0.25
SLOW_SECONDS = 5  # a group with a slower case gets three rounds


def seconds_per_call(function, calls):
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def settle():
    """Waits for the last case's threads to stop spinning. onnxruntime's go on for a long time."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def calls_per_round(function):
    """Warms up. Returns how many calls fill a round, and about how long one takes."""
    seconds = seconds_per_call(function, 1)
    if seconds < SLOW_SECONDS:
        seconds = seconds_per_call(function, 1)
    if seconds < ROUND_SECONDS / 10:
        seconds = seconds_per_call(function, 10)
    return max(1, round(ROUND_SECONDS / seconds)), seconds


def alternate(functions, rounds):
    """The median, fastest and slowest round of each, in seconds a call; or else one call."""
    if not rounds:
        return {name: spread([seconds_per_call(x, 1)]) for name, x in functions.items()}
    warm = {name: calls_per_round(function) for name, function in functions.items()}
    if any(seconds > SLOW_SECONDS for _, seconds in warm.values()):
        rounds = min(rounds, 3)
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            settle()
            times[name].append(seconds_per_call(function, warm[name][0]))
    return {name: spread(x) for name, x in times.items()}


def measure_group(cases, rounds):
    functions, rows = {}, {}
    for name, build in cases.items():
        try:
            functions[name] = build()
        except UnavailableError as reason:
            rows[name] = {"skipped": str(reason)}
    rows |= alternate(functions, rounds)
    return {name: rows[name] for name in cases}


def spread(times):
    return {"seconds": statistics.median(times), "fastest": min(times), "slowest": max(times)}
