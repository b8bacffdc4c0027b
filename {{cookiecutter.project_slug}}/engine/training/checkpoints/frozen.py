"""`train.save_frozen: false`: leaving out the weights that `build_model` can give again.

A checkpoint leaves a weight out only while it is frozen and still has its first value. So one that
was thawed, or loaded by `train.init_from`, or that follows another as a teacher's does, is kept.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from engine.errors import InputError, listed
from engine.training.devices.shards import INTEGERS, checksum


class OtherWeights(InputError):
    """Says that `build_model` no longer gives the weights that a checkpoint has left out."""


def checksums(model: nn.Module) -> dict[str, int]:
    """Return the checksum of each dense parameter, by its name in the state dict."""
    weights = model.state_dict(keep_vars=True).items()
    plain = {k: v for k, v in weights if type(v) is nn.Parameter and v.layout == torch.strided}
    return {k: checksum(v) for k, v in plain.items() if v.element_size() in INTEGERS}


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
