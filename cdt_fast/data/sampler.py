"""Draws scaled windows into a batch's buffers, deterministically in (seed, step)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cdt_fast import _C
from cdt_fast.config import Settings
from cdt_fast.data.scaling import Scaling
from cdt_fast.data.spec import Spec
from cdt_fast.data.store import STEP_ARRAYS, Dataset
from cdt_fast.ops.interface import Batch


def _layout(spec: Spec, settings: Settings) -> tuple[list[tuple[int, ...]], list[int]]:
    """Each field's shape, and its room in the flat buffer: whole cache lines."""
    windows = settings.batch_size
    ends = (), (spec.observation.dim,), (spec.action.dim,), ()
    shapes = [(windows, settings.context, *end) for end in ends]
    shapes += [(windows,), (windows,)]
    return shapes, [math.ceil(math.prod(shape) / 16) * 16 for shape in shapes]


def batch_size_in_floats(spec: Spec, settings: Settings) -> int:
    return sum(_layout(spec, settings)[1])


def batch_views(flat: Tensor, spec: Spec, settings: Settings) -> Batch:
    """A batch inside one buffer, so that one copy moves all of it."""
    shapes, rooms = _layout(spec, settings)
    parts = zip(flat.split(rooms), shapes, strict=True)
    fields = [room[: math.prod(shape)].view(shape) for room, shape in parts]
    return Batch(*fields[:4], *(field.view(torch.int32) for field in fields[4:]))


def empty_batch(spec: Spec, settings: Settings, device: torch.device | str = "cpu") -> Batch:
    flat = torch.zeros(batch_size_in_floats(spec, settings), dtype=torch.float32, device=device)
    return batch_views(flat, spec, settings)


def native_sampler(
    data: Dataset, scaling: Scaling, batch: Batch, address: Callable[[np.ndarray], int]
) -> _C.Sampler:
    """`address` puts an array where the sampler will run, keeps it alive, and says where it is."""
    windows, context = batch.rewards.shape
    fields = []
    for name, (shift, factor) in zip(STEP_ARRAYS, scaling.affine(), strict=True):
        source, out = getattr(data, name), getattr(batch, name)
        dim = (space := scaling.space_of(name)).dim
        assert space.width == math.prod(source.shape[1:])
        assert out.dtype == torch.float32 and out.is_contiguous()
        assert out.numel() == windows * context * dim and shift.shape == factor.shape == (dim,)
        shifts, factors = (address(np.tile(x.astype(np.float32), context)) for x in (shift, factor))
        limit = 1.0 if name == "actions" else math.inf
        columns, values = space.matches
        amounts = np.repeat(space.amounts[:, None], columns.shape[1], 1)
        tables = np.vstack([amounts, columns]), np.vstack([amounts.astype(np.float32), values])
        encoding = space.width, len(amounts), columns.shape[1], *map(address, tables)
        fields.append((address(source), out.data_ptr(), shifts, factors, dim, limit, *encoding))
    drawn, lengths = data.training_episodes, np.diff(data.episode_starts)
    first_steps = np.zeros_like(lengths) if data.first_steps is None else data.first_steps
    weights = np.ones_like(lengths) if data.sampling_weights is None else data.sampling_weights
    table = np.column_stack([data.episode_starts[:-1], first_steps, lengths, weights])[drawn]
    assert table.dtype == np.int64 and weights.min() > 0
    return _C.Sampler(
        fields,
        address(np.append(0, np.cumsum((lengths * weights)[drawn]))),
        address(np.ascontiguousarray(table)),
        len(drawn),
        batch.first_steps.data_ptr(),
        batch.lengths.data_ptr(),
        windows,
        context,
    )


class HostSampler:
    """The C++ sampler: reads the memory map in place, with the GIL released."""

    def __init__(self, data: Dataset, scaling: Scaling, batch: Batch) -> None:
        self.batch = batch
        self._alive: list[np.ndarray] = []
        self._native = native_sampler(data, scaling, batch, self._address)

    def _address(self, array: np.ndarray) -> int:
        self._alive.append(array)
        return array.ctypes.data

    def fill(self, seed: int, step: int) -> None:
        """Overwrites the batch, so the last step's backward pass must be over."""
        self._native.on_host(seed, step)
