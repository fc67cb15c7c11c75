"""Groups of rival cases, the baseline first. A case builds and returns the function to time."""

from bench.cases import acting, critic, ops, reading, sampler, step
from bench.common import CPU, GPU

GROUPS = {
    "cpu": sampler.GROUPS
    | step.CPU_GROUPS
    | step.thread_groups(CPU)
    | ops.groups(CPU)
    | acting.groups(CPU),
    "gpu": step.gpu_groups(GPU) | ops.groups(GPU) | acting.groups(GPU),
}
# `bench.waits` times these, and those of `calls`.
INTERFACES = step.VARIANT_GROUPS | step.CHOICE_GROUPS | step.SHAPE_GROUPS | acting.PRESET_GROUPS
INTERFACES |= critic.groups(CPU) | reading.GROUPS
