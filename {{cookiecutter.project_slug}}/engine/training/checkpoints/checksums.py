"""Noticing which attributes of an object have changed, by a checksum of each one's value."""

import io
import logging
import marshal
import os
import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from engine.task.base import Run, Task

# A long sequence is compared at so many places. A tensor has four times as many, and torch also
# counts the writes to it. A thorough look takes all of a flat list and of most arrays.
THOROUGH, QUICK = 4096, 64
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_DEPTH = 6
_OF_THE_ENGINE = {"config", "info", "run", "_groups", "_saved", "_inference_batches"}
_OF_THE_ENGINE |= {"_checkpoint", "_has_other_data"}
_OF_TORCH = set(vars(nn.Module()))
NO_STATE = (type, FunctionType, MethodType, ModuleType, logging.Logger, io.IOBase)
# What is inside these is saved or compared elsewhere.
_CLOSED = (*NO_STATE, Task, Run, nn.Module, nn.Parameter, Optimizer, LRScheduler, Dataset)

Key = tuple[str, str]  # the name of an object, and that of its attribute


def attributes_of(owners: Mapping[str, object]) -> dict[Key, Any]:
    """Return the attributes that the owners' own code has set. A cached property is no state."""
    found = {}
    for owner_name, owner in owners.items():
        values, left_out = _class_attributes(type(owner)), set[str]()
        values.update(getattr(owner, "__dict__", {}))
        if isinstance(owner, nn.Module):
            values.update(owner.named_buffers(recurse=False))
            values.update(owner.named_parameters(recurse=False))
            left_out = _OF_TORCH
        elif isinstance(owner, Task):
            left_out = _OF_THE_ENGINE
        for name, value in values.items():
            declared = getattr(type(owner), name, None)
            is_fsdps = name.startswith("__composable")
            if name not in left_out and not is_fsdps and not isinstance(declared, cached_property):
                found[owner_name, name] = value
    return found


def _class_attributes(kind: type) -> dict[str, Any]:
    """Return the values in a class's body that can change in place, such as a generator."""
    return {k: v for base in reversed(kind.__mro__) for k, v in _changeable(base).items()}


@cache
def _changeable(kind: type) -> dict[str, Any]:
    fixed = (*NO_STATE, *SCALARS, tuple, frozenset, TypeVar)
    return {
        name: value
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_"))
        if not isinstance(value, fixed) and not hasattr(type(value), "__get__")  # as a property has
    }


def modules_of(task: Task) -> dict[str, nn.Module]:
    """Return the modules that a task holds itself, such as a teacher or a loss with buffers."""
    found = attributes_of({"task": task})
    return {name: value for (_, name), value in found.items() if isinstance(value, nn.Module)}


def checksum(value: Any, places: int = THOROUGH) -> int:
    """Return a number that equal values share, in any process."""
    value = value.data if isinstance(value, nn.Parameter) else value
    return zlib.crc32(ascii(_outline(value, places, _DEPTH)).encode())


def version(value: Any, places: int = THOROUGH) -> tuple[int, int]:
    """Return what changes with a value, within this process."""
    writes = value._version if isinstance(value, Tensor) and not value.is_inference() else 0
    return checksum(value, places), writes


def is_iterator(value: Any) -> bool:
    """Tell whether a value has a position that nobody can see, and that any use moves on."""
    return isinstance(value, Iterator) and not isinstance(value, _CLOSED)


def generator_state(value: Any) -> Any:
    """Return the state of a random generator of Python, NumPy or torch, or else None."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if type(value) is random.Random else None


def _outline(value: Any, places: int, depth: int) -> Any:
    """Reduce a value to numbers and texts. Its items share the `places`."""
    if isinstance(value, str | bytes):
        return len(value), value[:: len(value) // THOROUGH + 1]
    if type(value) in SCALARS:
        return value
    if isinstance(value, _CLOSED) or not depth:
        return type(value).__name__
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return tuple(value.shape), _array_checksum(value, places)
    if (state := generator_state(value)) is not None:
        return _outline(state, THOROUGH, _DEPTH)
    if isinstance(value, dict):
        return [_outline(list(part), places, depth) for part in (value, value.values())]
    if isinstance(value, set | frozenset):
        return len(value), sorted(ascii(_outline(each, 1, 2)) for each in islice(value, places))
    if isinstance(value, list | tuple | deque):
        if places == THOROUGH and SCALARS.issuperset(map(type, value)):
            return zlib.crc32(marshal.dumps(list(value), 2))
        items = list(value) if isinstance(value, deque) else value
        items = items[:: len(items) // places + 1]
        each = max(QUICK // 4, places // max(1, len(items)))
        return len(value), [_outline(item, each, depth - 1) for item in items]
    if is_iterator(value):  # No other process's is sure to be the same.
        return os.getpid()
    fields = getattr(value, "__dict__", {})
    return type(value).__name__, _outline(dict(fields), places, depth - 1)


def _array_checksum(array: Any, places: int) -> int:
    most = 4 * places
    if isinstance(array, Tensor):
        is_dense = array.layout == torch.strided and not (array.is_quantized or array.is_meta)
        if not is_dense or not (array.is_cpu or places == THOROUGH):  # A GPU would be waited for.
            return 0
    elif places == THOROUGH and not isinstance(array, np.memmap):
        most = 2**24
    elif places == QUICK and type(array) is np.ndarray and array.dtype.kind in "biuf":
        most = 2**17 if array.ndim == 1 else most  # such as labels, since NumPy counts no writes
    for dimension in range(array.ndim):
        step = int(np.prod(array.shape)) // most + 1
        array = array[(slice(None),) * dimension + (slice(None, None, step),)]
    if isinstance(array, Tensor):
        flat = array.detach().cpu().resolve_conj().flatten()
        array = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return zlib.crc32(ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
