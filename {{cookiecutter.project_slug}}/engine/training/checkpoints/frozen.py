"""`train.save_frozen: false`: leaving out the weights that `build_model` can give again.

A checkpoint leaves a weight out only while it is frozen and still has its first value. So one that
was thawed, or loaded by `train.init_from`, or that follows another as a teacher's does, is kept.
"""

import copy
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, listed
from engine.training.devices import shards

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class OtherWeights(InputError):
    """Says that `build_model` no longer gives the weights that a checkpoint has left out."""


def checksums(model: nn.Module) -> dict[str, int]:
    """Return the checksum of each dense parameter, by its name in the state dict."""
    weights = model.state_dict(keep_vars=True).items()
    plain = {k: v for k, v in weights if type(v) is nn.Parameter and v.layout == torch.strided}
    return {k: checksum(v) for k, v in plain.items() if v.element_size() in _INTEGERS}


def checksum(weight: Tensor) -> int:
    """Return a number that follows from the weight's bits, and is the same on any device.

    A matrix is first reduced to the sums of its rows and columns, so that it need not leave a GPU.
    """
    bits: Tensor = shards.whole(weight).view(_INTEGERS[weight.element_size()])
    if bits.dim() > 1:
        bits = torch.cat([bits.flatten(1).sum(axis, dtype=bits.dtype) for axis in (0, 1)])
    form = f"{weight.dtype} {list(weight.shape)}".encode()
    # NumPy gets a copy, since torch could never again free memory that it has lent to NumPy.
    return zlib.crc32(bits.to("cpu", copy=True).numpy().tobytes(), zlib.crc32(form))


def left_out(model: nn.Module, as_built: Mapping[str, int]) -> dict[str, int]:
    """Return the checksums of the weights that a checkpoint can do without now."""
    weights = model.state_dict(keep_vars=True) if as_built else {}
    frozen = {k: v for k, v in weights.items() if k in as_built and not v.requires_grad}
    return {name: as_built[name] for name in frozen if checksum(frozen[name]) == as_built[name]}


def whole_weights(saved: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return a checkpoint's state dict, with what it has left out taken from the model."""
    weights: dict[str, Any] = copy.copy(saved["model"])
    sums, own = saved["frozen"], model.state_dict() if saved["frozen"] else {}
    if other := [name for name in sums if name not in own or checksum(own[name]) != sums[name]]:
        raise OtherWeights(
            "The checkpoint has left out its frozen weights (train.save_frozen), and build_model() "
            f"now gives other ones for {listed(other)}. Have it load the very weights that the run "
            "began with, such as the same revision of a pretrained model, in the same dtype."
        )
    weights.update({name: own[name] for name in sums})
    return weights
