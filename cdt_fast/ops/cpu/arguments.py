"""Values as the kernels take them: a tensor by its address, a struct of `types.h` as a tuple."""

from torch import Tensor

from cdt_fast.ops.interface import Batch, Dropout, Weight

at = Tensor.data_ptr


def optional(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def dropout_fields(d: Dropout) -> tuple[int, int, int, float]:
    return (optional(d.clock), d.site, d.threshold, d.gain) if d.rate else (0, 0, 0, 1.0)


def weight_fields(weight: Weight) -> tuple[int, int, int]:
    value, grad, _ = weight
    return (at(value), 0, 0) if grad is None else (at(value), at(grad), grad.stride(0))


def batch_fields(batch: Batch) -> tuple[int, ...]:
    return (*map(at, batch), *batch.observations.shape, batch.actions.shape[2])
