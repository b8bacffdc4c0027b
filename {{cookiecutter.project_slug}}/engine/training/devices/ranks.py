"""What the ranks of one run say to each other. Alone, a process is rank 0 of 1."""

import contextlib
import importlib
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from engine.errors import RunError
from engine.process.request import STORE_VARIABLE
from engine.training.devices.rendezvous import store_across_nodes

T = TypeVar("T")

_rank, _world_size = 0, 1  # every step asks, and torch takes longer to answer
_everyone: Any = None  # These are the group of all ranks, and that of this rank alone.
_own_group: Any = None


def rank() -> int:
    """Return this process's number among the ranks."""
    return _rank


def world_size() -> int:
    """Return the number of ranks."""
    return _world_size


def join(device: str, timeout_seconds: float, local_file: str | None = None) -> None:
    """Meet the other ranks: in a file on this machine, at rank 0's port, or at torchrun's."""
    global _rank, _world_size, _everyone, _own_group
    # Its functions would otherwise keep for good the default group of the moment of their import.
    importlib.import_module("torch.distributed.nn")
    own, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout, store = timedelta(seconds=timeout_seconds), None
    if local_file:
        store = dist.FileStore(local_file, size)  # type: ignore[attr-defined]
    elif STORE_VARIABLE in os.environ:
        store = store_across_nodes(Path(os.environ[STORE_VARIABLE]), own, size, timeout)
    # Votes and metrics go over gloo on GPUs too, so that they never wait for the device.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timeout, store=store, rank=own, world_size=size)
    _rank, _world_size = own, size
    _everyone, _own_group = dist.group.WORLD, dist.new_subgroups(1)[0]


@contextlib.contextmanager
def alone(in_fork: bool = False) -> Iterator[None]:
    """Have a task's own collectives, such as a loss's `all_gather`, reach no other rank.

    In evaluation the ranks do not keep in step, and each must compute what one device would.
    A fork lacks gloo's threads, so there torch.distributed counts as not initialised.
    """
    if world_size() == 1:
        yield
        return
    dist.group.WORLD = None if in_fork else _own_group
    try:
        yield
    finally:
        dist.group.WORLD = _everyone


@contextlib.contextmanager
def timeouts_explained() -> Iterator[None]:
    """Name the key for waiting longer, when gloo gives up on another rank."""
    try:
        yield
    except RuntimeError as error:
        if world_size() == 1 or "Timed out waiting" not in str(error):
            raise
        raise RunError(
            f"Rank {rank()} has waited for another rank for hardware.rank_timeout_seconds. If that "
            "rank is only slow, as in a long validation, resume with a higher value."
        ) from None


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce_max(*votes: int) -> list[int]:
    """Return the highest of each value over the ranks. It is cheap enough for every step."""
    if world_size() == 1:
        return list(votes)
    tensor = torch.tensor(votes, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _everyone)
    return tensor.tolist()


def all_equal(value: int) -> bool:
    """Tell whether all ranks have the same value."""
    highest, negated_lowest = all_reduce_max(value, -value)
    return highest == -negated_lowest


def all_reduce_sum(value: float) -> float:
    """Return the sum over the ranks."""
    if world_size() == 1:
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor)
    return tensor.item()


def barrier() -> None:
    """Wait until every rank is here."""
    all_reduce_max(0)


def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Give all ranks rank 0's tensors, such as its BatchNorm statistics, which are those saved."""
    for tensor in tensors if world_size() > 1 else ():
        if tensor.layout != torch.strided:  # No backend sends these, and they hold fixed graphs.
            continue
        dense = tensor.detach().contiguous()  # NCCL refuses any other.
        dist.broadcast(dense, 0)
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            tensor.detach().copy_(dense)
