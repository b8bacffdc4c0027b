"""Running out of memory: recognising it, retrying with smaller pieces, and saying who has it."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from engine.errors import OutOfMemory
from engine.hardware import budget, gpus
from engine.training import ranks
from engine.training.batches import Batch

log = logging.getLogger(__name__)
T = TypeVar("T")

UNCUT = "this batch cannot be cut, since some part of it has no row for each sample"
_SIGNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")


def is_oom(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


class Splitter:
    """Cuts batches into pieces, and halves the pieces for as long as they do not fit."""

    def __init__(
        self, purpose: str, limit: int | str = "auto", smallest: int = 1, splittable: bool = True
    ) -> None:
        self.purpose = purpose
        self.limit = limit if isinstance(limit, int) else None
        self.smallest, self.splittable = smallest, splittable

    def pieces(self, batches: Sequence[Batch]) -> list[Batch]:
        if self.limit is None or not self.splittable:
            return list(batches)
        return [piece for batch in batches for piece in batch.pieces(self.limit, self.smallest)]

    def run(
        self,
        work: Callable[[list[Batch]], T],
        batches: Sequence[Batch],
        undo: Callable[[], None] = lambda: None,
    ) -> T:
        """`work` must be able to start over, after `undo`."""
        while True:
            pieces = self.pieces(batches)
            try:
                return work(pieces)
            except (RuntimeError, MemoryError) as error:
                if not is_oom(error):
                    raise
                largest = max(piece.size for piece in pieces)
                self.limit = (min(largest, self.limit or largest) + 1) // 2
                if max(piece.size for piece in self.pieces(batches)) == largest:
                    raise self.no_smaller(error, largest) from None
            # Only here, outside `except`, does the traceback let go of the failed tensors.
            gc.collect()
            undo()
            torch.cuda.empty_cache()
            log.warning(f"Out of memory at {largest} samples, so now {self.limit} {self.purpose}.")

    def no_smaller(self, error: BaseException, size: int) -> OutOfMemory:
        message = str(explain(error, f"with {size} sample(s) at a time"))
        if not self.splittable:
            message += "\nThe task has splittable = False, so lower the batch size."
        elif size >= 2 * self.smallest:
            message += f"\nLower the batch size: {UNCUT}."
        return OutOfMemory(message)


@contextlib.contextmanager
def explained(advice: str = "") -> Iterator[None]:
    """For what no split can cure. Only the process that ran out knows which card it was on."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        raise OutOfMemory(f"{explain(error)}\n{advice}".rstrip()) from None


def explain(error: BaseException, when: str = "") -> OutOfMemory:
    lines = [" ".join(filter(None, ["Out of memory", when])) + f": {error}".splitlines()[0]]
    if torch.cuda.is_initialized():
        cards = gpus.survey().cards
        lines += [
            share_of(card, torch.cuda.memory_reserved(index) // budget.MB)
            for index, card in enumerate(cards)
            if ranks.count() == 1 or index == torch.cuda.current_device()
        ]
    else:
        ours, free = budget.peak_memory_mb(), budget.free_memory_mb()
        others = max(0, budget.used_memory_mb() - ours)
        lines.append(
            f"RAM: {ours:,.0f} MiB ours, {others:,.0f} MiB other processes', {free:,} free."
        )
    return OutOfMemory("\n".join(lines))


def share_of(card: gpus.Card, reserved_mb: int) -> str:
    """In a container NVML's pids are the host's, and torch's own count has to do."""
    others = [holder for holder in card.holders if holder.pid != os.getpid()]
    ours = sum(holder.memory_mb or 0 for holder in card.holders if holder not in others)
    ours = ours or reserved_mb
    theirs = max(0, card.total_mb - card.free_mb - ours)
    return "\n  ".join(
        [f"{card}: {ours:,} MiB ours, {theirs:,} MiB other processes'.", *map(str, others)]
    )
