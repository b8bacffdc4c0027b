"""Which `Parallel` class a run gets."""

import contextlib
from collections.abc import Iterator

from torch import nn

from engine.errors import InputError
from engine.training.devices.choosing import Placement
from engine.training.devices.data_parallel import DataParallel
from engine.training.devices.ddp import Distributed
from engine.training.devices.parallel import Parallel


def strategy_for(placement: Placement) -> type[Parallel]:
    """Return the class for what `hardware.strategy` has become."""
    if placement.strategy == "fsdp":
        from engine.training.devices.fsdp import Sharded  # It takes a while to import.

        return Sharded
    if placement.strategy == "ddp":
        return Distributed
    if placement.strategy == "dp" and placement.device == "cuda":
        return DataParallel
    return Parallel


@contextlib.contextmanager
def wrappers_explained() -> Iterator[None]:
    """Name the cause if a task has looked for a part of its model on a wrapper."""
    try:
        yield
    except AttributeError as error:
        if not isinstance(error.obj, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise
        if not hasattr(error.obj.module, error.name or ""):
            raise
        raise InputError(
            f"On several devices, a task's forward() gets the model in a wrapper, which has no "
            f"`{error.name}`. Move what uses it into the model's own forward()."
        ) from None
