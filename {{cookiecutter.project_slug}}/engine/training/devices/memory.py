"""Running out of memory: recognising it, and saying who holds the memory."""

import contextlib
import gc
import os
from collections.abc import Iterator

import psutil
import torch

from engine.errors import OutOfMemory, RetryWithLessMemory
from engine.hardware import budget, gpus
from engine.training.devices import ranks

_CUDNN_GAVE_UP = ("unable to find an engine", "Unable to find a valid cuDNN algorithm")
_SIGNS = (
    *("out of memory", "OUT_OF_MEMORY", "can't allocate memory"),
    *("_ALLOC_FAILED", "_ALLOCATION_FAILED", "AllocFailed"),  # cuBLAS, cuDNN, MIOpen and the like
    *_CUDNN_GAVE_UP,  # when no algorithm's workspace fits
    "Invalid buffer size",  # MPS
    "NVML_SUCCESS == ",  # on a MIG slice, torch fails as it looks up who holds the memory
)
TO_TRAIN_WITH_LESS = (
    "If the model itself is too large, hardware.activation_checkpointing=true keeps fewer of its "
    "activations, and hardware.strategy=fsdp divides its weights among several hardware.devices."
)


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
    except RetryWithLessMemory:
        raise
    except (RuntimeError, MemoryError, OutOfMemory) as error:
        if not isinstance(error, OutOfMemory) and not is_oom(error):
            raise
        message = error if isinstance(error, OutOfMemory) else explain(error)
        raise OutOfMemory(f"{message}\n{advice}".rstrip()) from None


def free_unused() -> None:
    """Free the tensors of a failed pass. Inside `except`, its traceback still holds them."""
    gc.collect()
    torch.cuda.empty_cache()


def explain(error: BaseException, when: str = "") -> OutOfMemory:
    """Return an error that says how much memory is ours, and how much is others'."""
    lines = [" ".join(filter(None, ["Out of memory", when])) + f": {error}".splitlines()[0]]
    if any(sign in str(error) for sign in _CUDNN_GAVE_UP):
        lines += ["If memory is free, cuDNN has no kernel for this layer, or is misinstalled."]
    if torch.cuda.is_initialized():
        lines += [
            share_of(gpu, torch.cuda.memory_reserved(index) // budget.MB)
            for index, gpu in enumerate(gpus.survey().gpus)
            if ranks.world_size() == 1 or index == torch.cuda.current_device()
        ]
    else:
        ours, free = budget.peak_memory_mb(), budget.free_memory_mb()
        host = psutil.virtual_memory()
        others = max(0, (host.total - host.available) // budget.MB - ours)
        lines += [f"RAM: {ours:,.0f} MiB ours, {others:,.0f} MiB other processes', {free:,} free."]
    return OutOfMemory("\n".join(lines))


def share_of(gpu: gpus.Gpu, reserved_mb: int) -> str:
    """Describe who holds a GPU. In a container NVML's pids are the host's, so we ask torch."""
    if gpu.total_mb is None or gpu.free_mb is None:
        return f"{gpu}: {reserved_mb:,} MiB ours."
    others = [holder for holder in gpu.holders if holder.pid != os.getpid()]
    ours = sum(holder.memory_mb or 0 for holder in gpu.holders if holder not in others)
    ours = ours or reserved_mb
    theirs = max(0, gpu.total_mb - gpu.free_mb - ours)
    shares = f"{gpu}: {ours:,} MiB ours, {theirs:,} MiB other processes'."
    return "\n  ".join([shares, *map(str, others)])
