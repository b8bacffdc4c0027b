"""The loss as a mean: how much each piece of a batch counts in it, and its running means."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError, RunError
from engine.task import nested
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.devices import ranks

log = logging.getLogger(__name__)

IGNORE_INDEX = -100  # torch's default for the targets that a loss leaves out
BATCHES_SEARCHED = 100


class Weighting:
    """Counts what a loss is the mean of: the samples, or what the task's `loss_count` says."""

    def __init__(self, task: SupervisedHooks) -> None:
        self.task = task
        self.has_loss_count = defines(task, "loss_count")
        self.searches_left = 0 if self.has_loss_count else BATCHES_SEARCHED

    def count(self, piece: Batch) -> float:
        """Return the number of things that this piece's loss is the mean of."""
        if piece.filler:
            return 0
        if not self.has_loss_count:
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
        return loss.sum() / count if self.has_loss_count and count else loss.mean()

    def warn_of_uncounted_padding(self, batch: Batch) -> None:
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


class LossMeter:
    """Keeps the running means of the training loss.

    Losses stay on the device until they are needed, so that a step does not wait for it. They are
    then summed step by step and rank by rank, which gives the same bits whenever it is done.
    """

    def __init__(self) -> None:
        self.unread: list[tuple[int, Tensor, float]] = []
        self.sums = {"epoch": (0.0, 0.0), "recent": (0.0, 0.0)}  # of loss * count, and of count

    def add(self, step: int, loss: Tensor, count: float) -> None:
        """Note this rank's share of a step's loss."""
        self.unread.append((step, loss, count))

    def read(self) -> None:
        """Fetch the noted losses, on all ranks together, and raise if one is not finite."""
        if not self.unread:
            return
        unread, self.unread = self.unread, []
        parts = ranks.gather(torch.stack([loss.float() for _, loss, _ in unread]).tolist())
        for (step, _, count), *shares in zip(unread, *parts, strict=True):
            if not math.isfinite(loss := sum(shares)):
                raise diverged(f"The loss is {loss} at step {step}")
            self.sums = {k: (a + loss * count, b + count) for k, (a, b) in self.sums.items()}

    def take_mean(self, span: str) -> float:
        """Return the mean since it was last taken for this span, "epoch" or "recent"."""
        self.read()
        (total, count), self.sums[span] = self.sums[span], (0.0, 0.0)
        return total / count if count else math.nan


def diverged(what: str) -> RunError:
    """Return the error for a loss or a weight that is not finite."""
    return RunError(
        f"{what}. The checkpoints are from before that. Try a lower optim.lr or train.clip_norm, "
        "and look for NaN in the data."
    )
