"""`hardware.activation_checkpointing`: a block's activations are computed again for backward.

torch repeats a block's random draws, but no more. Here the second pass also finds the block's
buffers, attributes and arguments as the first did, and leaves no trace on them. So BatchNorm counts
a batch once, and a transformer's cache of keys and values is not filled twice.
"""

import contextlib
import copy
import logging
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from engine.config.sections import Hardware
from engine.errors import InputError
from engine.task import nested
from engine.training.devices import blocks

log = logging.getLogger(__name__)
KEY = "hardware.activation_checkpointing"


def turn_on(model: nn.Module, hardware: Hardware) -> None:
    """Replace the `forward` of each chosen block. Its class and its weights' names stay."""
    if not (asked := hardware.activation_checkpointing):
        return
    if not (chosen := blocks.find(model, hardware.shard if asked is True else asked, KEY)):
        raise InputError(f'{KEY}: the model has no repeated blocks. Name some, as in ["body.*"].')
    for block in chosen:
        vars(block)["forward"] = partial(_checkpointed, block, block.forward)
    log.info(f"The activations of {len(chosen)} block(s) are computed again in the backward pass.")


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # The compiler recomputes from its graph.
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
    states = {module: _copy_of(vars(module)) for module in block.modules()}
    draws = random.getstate(), np.random.get_state()
    first_pass, as_given = [(args, kwargs)], _structure_of((args, kwargs))

    def run(*_: Tensor) -> Any:
        if first_pass:
            args, kwargs = first_pass.pop()
            return forward(*args, **kwargs)
        args, kwargs = _structure_of(as_given)
        with _going_back_to(states, draws):
            return forward(*args, **kwargs)

    # The tensors tell torch whose random state to keep, and it sees whether they have changed.
    return checkpoint(run, *nested.tensors((args, kwargs)), use_reentrant=False)


def _copy_of(attributes: dict[str, Any]) -> dict[str, Any]:
    buffers = attributes["_buffers"].items()
    return attributes | {"_buffers": {k: v if v is None else v.clone() for k, v in buffers}}


@contextlib.contextmanager
def _going_back_to(states: dict[nn.Module, dict[str, Any]], draws: Any) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.setstate(draws[0])
    np.random.set_state(draws[1])
    present = {module: vars(module) for module in states}
    for module, state in states.items():
        module.__dict__ = _copy_of(state)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for module, state in present.items():
            module.__dict__ = state


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _structure_of(data: Any) -> Any:
    """Copy the containers and objects in `data`, with the same tensors inside."""
    modules = {id(each): each for each in nested.leaves(data) if isinstance(each, nn.Module)}
    weights = {id(each): each for each in nested.tensors(data)}
    with _SharingTensors():
        return copy.deepcopy(data, modules | weights)
