"""The counter-based random stream: 32 bits for each (seed, step, site, index).

`csrc/stream.h` and `ops/triton/common.py` compute the same bits. The hash is the "lowbias32"
mixer found by Chris Wellons's hash prospector: two multiplies, cheap enough to redo in a backward
pass, so no fused op stores a mask.
"""

import math

import torch
from torch import Tensor

from cdt_fast.ops.interface import Dropout

# Site 0 draws the windows. A step's nth pass of a network has the sites from n times this on.
PASS_SITES = 1 << 10
DRAWS_SITE = 1  # the rows of a variant's preparation


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical shift right: PyTorch has too few ops on uint32, so int32 stands in."""
    return (x >> bits).bitwise_and_((1 << (32 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 16)).mul_(0x7FEB352D)
    x = x.bitwise_xor_(_shifted(x, 15)).mul_(0x846CA68B - 2**32)
    return x.bitwise_xor_(_shifted(x, 16))


def random_bits(clock: Tensor, site: int, count: int) -> Tensor:
    """[count] int32, for the indices from 0."""
    seed, step = clock.to(torch.int32)
    key = _mix(_mix(_mix(seed) + step) + site)
    index = torch.arange(count, dtype=torch.int32, device=clock.device)
    return _mix(index.mul_(0x9E3779B9 - 2**32).add_(key))


def uniform(source: Dropout, shape: tuple[int, ...]) -> Tensor:
    """In (0, 1), from the bits of that site."""
    assert source.clock is not None
    bits = random_bits(source.clock, source.site, math.prod(shape))
    return _shifted(bits, 9).float().add_(0.5).mul_(2**-23).view(shape)


def keep_mask(dropout: Dropout, shape: torch.Size) -> Tensor:
    assert dropout.clock is not None
    bits = random_bits(dropout.clock, dropout.site, math.prod(shape))
    return (_shifted(bits, 8) >= dropout.threshold).view(shape)
