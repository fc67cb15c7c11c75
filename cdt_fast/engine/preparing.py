"""Runs a variant's preparation on the run's back end."""

from functools import partial

from cdt_fast.engine import replay, selfcheck
from cdt_fast.engine.runtime import Runtime, cpu_runtime
from cdt_fast.method.preparation import Compute


def compute_on(runtime: Runtime) -> Compute:
    """Use it inside `runtime.active()`."""
    if not runtime.replays:
        return Compute(runtime.ops, runtime.device)
    workers = 1
    if runtime.taped:  # small networks lose more by sharing threads than by having one each
        workers, matmul = runtime.ops.shards, runtime.matmul or "auto"
        runtime = cpu_runtime(runtime.precision, matmul, runtime.simd, threads=1)
    record = partial(replay.record, runtime=runtime, python_state=lambda: None)
    is_checked = runtime.graphed or runtime.precision == "bf16"
    verify = partial(selfcheck.check_fit, runtime.precision) if is_checked else None
    return Compute(runtime.ops, runtime.device, record, workers, verify)
