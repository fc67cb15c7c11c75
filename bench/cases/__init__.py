"""Groups of rival cases, the baseline first. A case builds and returns the function to time."""

from bench.cases import acting, ops, sampler, step
from bench.common import CPU, GPU

GROUPS = {
    "cpu": sampler.GROUPS | step.CPU_GROUPS | ops.groups(CPU) | acting.groups(CPU),
    "gpu": step.gpu_groups(GPU) | ops.groups(GPU) | acting.groups(GPU),
}
