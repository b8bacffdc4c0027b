"""The values that a checkpoint can keep of an attribute, and their form in the file.

They are numbers, texts, tensors, arrays and random generators, alone or in Python's containers.
Each but the simplest is stored as a tuple that begins with the name of its type.
"""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.training.checkpoints.checksums import SCALARS, generator_state

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}


class NotPlain(Exception):
    """Says that a value holds an object whose state is its own secret."""


def encoded(value: Any) -> Any:
    """Return the value's stored form, which shares its tensors and arrays."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value
    if isinstance(value, Tensor):
        return "tensor", value.detach(), not value.is_cpu
    if kind in _SEQUENCES.values():
        return kind.__name__, [encoded(item) for item in value], getattr(value, "maxlen", None)
    factory = getattr(value, "default_factory", int)
    if kind in _MAPPINGS.values() and factory in _FACTORIES.values():
        return kind.__name__, [encoded(pair) for pair in value.items()], factory.__name__
    if isinstance(value, torch.Generator):
        return "torch.Generator", value.get_state(), value.device.type
    if (state := generator_state(value)) is not None:
        return kind.__name__, state, None
    raise NotPlain


def decoded(stored: Any, device: torch.device) -> Any:
    """Return a new value. The tensors that were on the model's device go to `device`."""
    if not isinstance(stored, tuple):
        return stored.copy() if isinstance(stored, np.ndarray) else stored
    kind, content, detail = stored
    if kind == "tensor":
        return content.to(device if detail else "cpu", copy=True)
    if kind in _SEQUENCES or kind in _MAPPINGS:
        items = [decoded(item, device) for item in content]
        if kind == "deque":
            return deque(items, detail)
        if kind == "defaultdict":
            return defaultdict(_FACTORIES[detail], items)
        return _SEQUENCES[kind](items) if kind in _SEQUENCES else _MAPPINGS[kind](dict(items))
    generator: Any
    if kind == "torch.Generator":
        if detail not in ("cpu", device.type):  # A GPU's state means nothing to the CPU.
            return torch.Generator(device)
        generator = torch.Generator(detail)
    elif kind == "Random":
        generator = random.Random()
    else:
        algorithm = getattr(np.random, content["bit_generator"])
        generator = getattr(np.random, kind)(algorithm())
    set_generator_state(generator, content)
    return generator


def set_generator_state(generator: Any, state: Any) -> None:
    """Give a generator the state that `generator_state` has returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def fill(target: Any, value: Any) -> bool:
    """Make `target` equal to `value` in place, for those who share it. Tell whether that works."""
    if isinstance(target, Tensor) and isinstance(value, Tensor):
        if target.shape == value.shape:
            target.detach().copy_(value)
        else:
            target.data = value
    elif type(target) is not type(value):
        return False
    elif isinstance(target, np.ndarray) and target.shape == value.shape:
        target[...] = value
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, tuple) and len(target) == len(value):
        pairs = zip(target, value, strict=True)
        return all(old == new if type(old) in SCALARS else fill(old, new) for old, new in pairs)
    elif (state := generator_state(value)) is not None:
        set_generator_state(target, state)
    else:
        return False
    return True
