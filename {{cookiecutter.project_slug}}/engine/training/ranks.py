"""What the ranks of one run say to each other. Alone, a process is rank 0 of 1."""

import itertools
import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from engine.run.job import STORE_VARIABLE

T = TypeVar("T")

_rank, _count = 0, 1  # every step asks, and torch takes longer to answer


def rank() -> int:
    return _rank


def count() -> int:
    return _count


def under_torchrun() -> bool:
    """Or in a Slurm job of several nodes, whose tasks are started the same way."""
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
    return STORE_VARIABLE in os.environ or all(name in os.environ for name in needed)


def join(device: str, store_file: str | None = None) -> None:
    """Through a file that all ranks see, or else at torchrun's address."""
    global _rank, _count
    own, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store_file = store_file or os.environ.get(STORE_VARIABLE)
    store = dist.FileStore(store_file, size) if store_file else None  # type: ignore[attr-defined]
    # Votes and metrics go over gloo on GPUs too, so that they never wait for the device.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=own, world_size=size)
    _rank, _count = own, size


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def highest(*votes: int) -> list[int]:
    """For each vote, the highest that any rank cast. Cheap enough for every step."""
    if count() == 1:
        return list(votes)
    tensor = torch.tensor(votes, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def total(value: float) -> float:
    """The sum over the ranks."""
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor)
    return tensor.item()


def average_gradients(parameters: list[torch.nn.Parameter]) -> None:
    """Do DDP's work for parameters that were frozen when it started, and that it overlooks."""
    used = highest(*[p.grad is not None for p in parameters]) if parameters else []
    for parameter in itertools.compress(parameters, used):
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = own.div_(count())
        dist.all_reduce(own)


def barrier() -> None:
    highest(0)


def share_buffers(model: torch.nn.Module) -> None:
    """Each rank keeps its own BatchNorm statistics. Rank 0's are saved, so all evaluate those."""
    if count() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
