"""Reading and filling a tensor, of which under FSDP each rank holds only some rows."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from engine.training.devices import ranks

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def is_sharded(tensor: object) -> bool:
    """Recognise a DTensor, whose module takes long to import."""
    return hasattr(tensor, "full_tensor")


def whole(tensor: Tensor) -> Any:
    """Return all of a tensor. All ranks must ask for a sharded one together."""
    plain: Any = tensor.detach()
    return plain.full_tensor() if is_sharded(plain) else plain


def local(tensor: Tensor) -> Any:
    """Return the rows that this rank holds."""
    plain: Any = tensor.detach()
    return plain.to_local() if is_sharded(plain) else plain


def fill(target: Tensor, value: Tensor) -> Tensor:
    """Copy a whole tensor into `target`. It reads only the rows that this rank holds."""
    if is_sharded(target) and not is_sharded(value):
        each = -(-len(value) // ranks.world_size())
        value = value[each * ranks.rank() : each * (ranks.rank() + 1)]
    local(target).copy_(local(value))
    return target


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Return a copy of `value` with a parameter's device, shards and strides."""
    return fill(torch.empty_like(parameter, dtype=value.dtype), value)


def is_finite(values: Tensor) -> bool:
    """Tell whether all values are finite. `isfinite` would take twice their memory for that."""
    if is_sharded(values):
        return not ranks.all_reduce_max(not is_finite(local(values)))[0]
    largest = torch.linalg.vector_norm(values.detach(), math.inf) if values.numel() else 0.0
    return math.isfinite(largest)


def checksum(weight: Tensor) -> int:
    """Return a number that follows from the weight's bits, and is the same on any device.

    A matrix is first reduced to the sums of its rows and columns, so that it need not leave a GPU.
    """
    bits: Tensor = whole(weight).view(INTEGERS[weight.element_size()])
    if bits.dim() > 1:
        bits = torch.cat([bits.flatten(1).sum(axis, dtype=bits.dtype) for axis in (0, 1)])
    form = f"{weight.dtype} {list(weight.shape)}".encode()
    # NumPy gets a copy, since torch could never again free memory that it has lent to NumPy.
    return zlib.crc32(bits.to("cpu", copy=True).numpy().tobytes(), zlib.crc32(form))
