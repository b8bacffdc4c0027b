"""How much each piece of a batch counts in the loss: by its samples, or by `loss_count`."""

import inspect
import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.training import nested
from engine.training.batches import Batch
from engine.training.task import defines

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask

log = logging.getLogger(__name__)

IGNORE_INDEX = -100  # torch's default for the targets that a loss leaves out
BATCHES_SEARCHED = 100


class Weighting:
    def __init__(self, task: "SupervisedTask") -> None:
        self.task = task
        self.by_task = defines(task, "loss_count")
        self.searches_left = 0 if self.by_task else BATCHES_SEARCHED

    def count(self, piece: Batch) -> float:
        """Return the number of things that this piece's loss is the mean of."""
        if piece.filler:
            return 0
        if not self.by_task:
            return piece.size
        given = self.task.loss_count(*nested.map_leaves(lambda leaf: leaf, piece[:2]))
        is_number = isinstance(given, int | float) or getattr(given, "ndim", None) == 0
        if not is_number or not 0 <= float(given) < math.inf:
            raise InputError(
                f"tasks/{self.task.config.task}: loss_count() must give one number that is not "
                f"negative, got {given!r:.80}."
            )
        return float(given)

    def mean(self, loss: Tensor, count: float) -> Tensor:
        """Reduce what `loss` gave. Padding adds zeros to an unreduced loss, and does not count."""
        if not loss.dim():
            return loss
        return loss.sum() / count if self.by_task and count else loss.mean()

    def warn_of_padding(self, batch: Batch) -> None:
        """Look through the first batches for targets that the loss ignores."""
        if not self.searches_left:
            return
        self.searches_left -= 1
        labels: Any = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
        for each in nested.tensors((batch.targets, labels)):
            if each.dtype == torch.int64 and not each.is_sparse and (each == IGNORE_INDEX).any():
                self.searches_left = 0
                log.warning(
                    f"The targets hold {IGNORE_INDEX}, which a loss ignores, but losses are "
                    "weighted by samples, so they depend on how the batches are cut. Define "
                    f"loss_count(self, inputs, targets) as (targets != {IGNORE_INDEX}).sum()."
                )
                return


def check_hooks(task: "SupervisedTask") -> None:
    """Refuse a task that uses the name `loss_count` or `splittable` for something else."""
    name = task.config.task
    if not isinstance(task.splittable, bool):
        raise InputError(f"tasks/{name}: splittable must be True or False. Rename your own.")
    try:
        if defines(task, "loss_count"):
            inspect.signature(task.loss_count).bind("inputs", "targets")
    except TypeError:
        raise InputError(
            f"tasks/{name}: the engine calls loss_count(inputs, targets). Rename your own."
        ) from None
