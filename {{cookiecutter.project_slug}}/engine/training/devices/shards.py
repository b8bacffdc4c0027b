"""Tensors of which each rank may hold only some rows, as under FSDP. Any other passes through."""

from typing import Any

import torch
from torch import Tensor

from engine.training.devices import ranks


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
