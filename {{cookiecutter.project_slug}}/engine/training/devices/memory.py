"""Running out of memory: recognising it, and saying who holds the memory."""

import contextlib
import os
from collections.abc import Iterator

import torch

from engine.errors import OutOfMemory
from engine.hardware import budget, gpus
from engine.training.devices import ranks

_SIGNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")


def is_oom(error: BaseException) -> bool:
    """Tell whether an error means that RAM or GPU memory ran out."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextlib.contextmanager
def explained(advice: str = "") -> Iterator[None]:
    """Turn running out of memory into an `OutOfMemory`, in the process that knows its GPU."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        raise OutOfMemory(f"{explain(error)}\n{advice}".rstrip()) from None


def explain(error: BaseException, when: str = "") -> OutOfMemory:
    """Return an error that says how much memory is ours, and how much is others'."""
    lines = [" ".join(filter(None, ["Out of memory", when])) + f": {error}".splitlines()[0]]
    if torch.cuda.is_initialized():
        cards = gpus.survey().gpus
        lines += [
            share_of(card, torch.cuda.memory_reserved(index) // budget.MB)
            for index, card in enumerate(cards)
            if ranks.world_size() == 1 or index == torch.cuda.current_device()
        ]
    else:
        ours, free = budget.peak_memory_mb(), budget.free_memory_mb()
        others = max(0, budget.used_memory_mb() - ours)
        lines.append(
            f"RAM: {ours:,.0f} MiB ours, {others:,.0f} MiB other processes', {free:,} free."
        )
    return OutOfMemory("\n".join(lines))


def share_of(card: gpus.Gpu, reserved_mb: int) -> str:
    """Describe who holds a GPU. In a container NVML's pids are the host's, so we ask torch."""
    others = [holder for holder in card.holders if holder.pid != os.getpid()]
    ours = sum(holder.memory_mb or 0 for holder in card.holders if holder not in others)
    ours = ours or reserved_mb
    theirs = max(0, card.total_mb - card.free_mb - ours)
    return "\n  ".join(
        [f"{card}: {ours:,} MiB ours, {theirs:,} MiB other processes'.", *map(str, others)]
    )
