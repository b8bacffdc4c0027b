"""Surviving a lack of memory, by doing a batch again in smaller pieces."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from engine.errors import OutOfMemory
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.devices.memory import explain, is_oom
from engine.training.model import has_batch_norm

log = logging.getLogger(__name__)
T = TypeVar("T")

UNCUT = "this batch cannot be cut, since some part of it has no row for each sample"


class Splitter:
    """Cuts batches into pieces, and halves the pieces for as long as they do not fit."""

    def __init__(
        self, purpose: str, limit: int | str = "auto", smallest: int = 1, splittable: bool = True
    ) -> None:
        self.purpose = purpose
        self.limit = limit if isinstance(limit, int) else None
        self.smallest, self.splittable = smallest, splittable
        self.make_room: Callable[[], bool] = lambda: False  # tells whether it has freed memory

    def pieces(self, batches: Sequence[Batch]) -> list[Batch]:
        """Cut the batches at the current limit."""
        if self.limit is None or not self.splittable:
            return list(batches)
        return [piece for batch in batches for piece in batch.pieces(self.limit, self.smallest)]

    def run(
        self,
        work: Callable[[list[Batch]], T],
        batches: Sequence[Batch],
        undo: Callable[[], None] = lambda: None,
    ) -> T:
        """Call `work` with the pieces. If memory runs out, call `undo` and retry.

        The pieces are halved only if no room can be made, since that may change the result.
        """
        while True:
            pieces = self.pieces(batches)
            try:
                return work(pieces)
            except (RuntimeError, MemoryError) as error:
                if not is_oom(error):
                    raise
                if not self.make_room():
                    self._halve(batches, error)
            # Only here, outside `except`, does the traceback let go of the failed tensors.
            gc.collect()
            undo()
            torch.cuda.empty_cache()

    def _halve(self, batches: Sequence[Batch], error: BaseException) -> None:
        largest = max(piece.size for piece in self.pieces(batches))
        self.limit = (min(largest, self.limit or largest) + 1) // 2
        if max(piece.size for piece in self.pieces(batches)) == largest:
            raise self._no_smaller(error, largest) from None
        log.warning(f"Out of memory at {largest} samples, so now {self.limit} {self.purpose}.")

    def _no_smaller(self, error: BaseException, size: int) -> OutOfMemory:
        message = str(explain(error, f"with {size} sample(s) at a time"))
        if not self.splittable:
            message += "\nThe task has splittable = False, so lower the batch size."
        elif size >= 2 * self.smallest:
            message += f"\nLower the batch size: {UNCUT}."
        return OutOfMemory(message)


def training_splitter(task: SupervisedHooks, model: nn.Module) -> Splitter:
    """Return the splitter for training steps, whose warning says what smaller pieces change."""
    batch_norm = has_batch_norm(model)
    effect = (
        "at a time, accumulated: the effective batch is the same"
        f"{', but BatchNorm statistics now differ' if batch_norm else ''}. If the samples of a "
        "batch interact, as in a contrastive loss, this changes the loss: set splittable = False"
    )
    return Splitter(effect, task.config.hardware.micro_batch, 1 + batch_norm, task.splittable)
