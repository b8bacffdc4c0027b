"""What the ranks of one run say to each other. Alone, a process is rank 0 of 1."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def join(device: str, rendezvous: str = "env://") -> None:
    # Votes and metrics go over gloo on GPUs too, so that they never wait for the device.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
        init_method=rendezvous,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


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


def barrier() -> None:
    highest(0)


def share_buffers(model: torch.nn.Module) -> None:
    """Each rank keeps its own BatchNorm statistics. Rank 0's are saved, so all evaluate those."""
    for buffer in model.buffers() if count() > 1 else ():
        dist.broadcast(buffer, 0)
