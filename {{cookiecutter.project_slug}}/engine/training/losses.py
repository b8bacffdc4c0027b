"""The loss as a mean: how much each micro-batch counts in it, and its running means."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError, RunError
from engine.task import nested
from engine.task.base import defines
from engine.task.supervised import Loss, SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.devices import ranks

log = logging.getLogger(__name__)

IGNORE_INDEX = -100  # torch's default for the targets that a loss leaves out
BATCHES_SEARCHED = 100
MAX_OVERFLOWS = 20  # in a row, with fp16
RESERVED = {"lr", "l2", "recent_loss"}  # the engine has curves of these names under train/


class Weighting:
    """Counts what a loss is the mean of: the samples, or what the task's `loss_count` says."""

    def __init__(self, task: SupervisedHooks) -> None:
        self.task = task
        self.has_loss_count = defines(task, "loss_count")
        self.searches_left = 0 if self.has_loss_count else BATCHES_SEARCHED

    def count(self, batch: Batch) -> float:
        """Return the number of things that this batch's loss is the mean of."""
        if batch.filler:
            return 0
        if not self.has_loss_count:
            return batch.size
        given = self.task.loss_count(*nested.map_leaves(lambda leaf: leaf, batch[:2]))
        is_number = isinstance(given, int | float) or getattr(given, "ndim", None) == 0
        if not is_number or not 0 <= float(given) < math.inf:
            raise InputError(
                f"tasks/{self.task.config.task}: loss_count() must give one number that is not "
                f"negative, got {given!r:.80}."
            )
        return float(given)

    def means(self, given: Loss, count: float) -> dict[str, Tensor]:
        """Reduce what `loss` gave to a number for "loss", and one for each of its named parts."""
        if isinstance(given, Tensor):
            return {"loss": self._mean(given, count)}
        place = f"tasks/{self.task.config.task}: a loss"
        if not isinstance(given, Mapping) or not isinstance(given.get("loss"), Tensor):
            got = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise InputError(
                f'{place} must be a tensor, or a dict with one as "loss". It is {got}.'
            )
        if taken := RESERVED & given.keys():
            raise InputError(
                f"{place} has a part {min(taken)}, which is a curve of ours. Rename it."
            )
        device = given["loss"].device
        parts = {k: _as_tensor(v, device) for k, v in given.items() if v is not None}
        return {name: self._mean(part, count) for name, part in parts.items()}

    def _mean(self, loss: Tensor, count: float) -> Tensor:
        """Padding adds zeros to an unreduced loss, and does not count."""
        loss = loss if loss.is_floating_point() else loss.float()
        if not loss.dim():
            return loss
        return loss.sum() / count if self.has_loss_count and count else loss.mean()

    def warn_of_uncounted_padding(self, batch: Batch) -> None:
        """Look through the first batches for targets that the loss ignores, on the CPU only."""
        if not self.searches_left:
            return
        self.searches_left -= 1
        labels: Any = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
        for each in nested.tensors((batch.targets, labels)):
            can_hold_it = each.is_cpu and each.dtype == torch.int64 and not each.is_sparse
            if can_hold_it and (each == IGNORE_INDEX).any():
                self.searches_left = 0
                log.warning(
                    f"The targets hold {IGNORE_INDEX}, which a loss ignores, but losses are "
                    "weighted by samples, so they depend on how the batches are cut. Define "
                    f"loss_count(self, inputs, targets) as (targets != {IGNORE_INDEX}).sum()."
                )
                return


def add_weighted(sums: dict[str, Tensor], losses: dict[str, Tensor], weight: float) -> None:
    """Add a micro-batch's mean losses to those of its update."""
    if not weight:  # A mean over nothing may be NaN.
        sums.setdefault("loss", torch.zeros((), device=losses["loss"].device))
        return
    for name, loss in losses.items():
        part = loss.detach() if weight == 1 else loss.detach().float() * weight
        sums[name] = sums[name] + part if name in sums else part


def _as_tensor(part: Any, device: torch.device) -> Tensor:
    if isinstance(part, int | float):  # uploading a number would wait for the device
        return torch.full((), part, dtype=torch.as_tensor(part).dtype, device=device)
    return torch.as_tensor(part, device=device)


class LossMeter:
    """Keeps the running means of the training loss and its named parts.

    Losses stay on the device until they are needed, so that a step does not wait for it. They are
    then summed step by step and rank by rank, which gives the same bits whenever it is done.
    """

    def __init__(self, has_scaler: bool = False) -> None:
        """A loss scaler skips the update of a loss that has overflowed, so that ends no run."""
        self.overflows_allowed = MAX_OVERFLOWS if has_scaler else 0
        self.unread: list[tuple[int, dict[str, Tensor], float]] = []
        # Sums of value * count, and of count: over the "epoch", since the last row ("recent"), and
        # over the epoch for each "part <name>". "overflows" counts those in a row.
        self.sums: dict[str, tuple[float, float]] = {}
        self.gradient_norm: Tensor | None = None  # It waits there too, and then in "grad_norm".

    def add(self, step: int, losses: dict[str, Tensor], count: float) -> None:
        """Note this rank's part of an update's losses."""
        self.unread.append((step, losses, count))

    def read(self) -> None:
        """Fetch the noted losses, on all ranks together, and raise if one is not finite."""
        if self.gradient_norm is not None:
            self.sums["grad_norm"], self.gradient_norm = (self.gradient_norm.item(), 1), None
        if not self.unread:
            return
        unread, self.unread = self.unread, []
        flat = [value.float() for _, losses, _ in unread for value in losses.values()]
        values = iter(torch.stack(flat).tolist())
        own = [{name: next(values) for name in losses} for _, losses, _ in unread]
        for (step, _, count), *by_rank in zip(unread, *ranks.gather(own), strict=True):
            if self._has_overflowed(sum(each["loss"] for each in by_rank), step):
                continue
            for name in dict.fromkeys(name for each in by_rank for name in each):
                value = sum(each.get(name, 0.0) for each in by_rank)
                for key in ("epoch", "recent") if name == "loss" else (f"part {name}",):
                    total, counted = self.sums.get(key, (0.0, 0.0))
                    self.sums[key] = (total + value * count, counted + count)

    def _has_overflowed(self, loss: float, step: int) -> bool:
        in_a_row = self.sums.pop("overflows", (0, 0))[0]
        if math.isfinite(loss):
            return False
        if in_a_row >= self.overflows_allowed:
            raise Diverged(f"The loss is {loss} at step {step}.")
        self.sums["overflows"] = in_a_row + 1, 0
        return True

    def take_mean(self, span: str) -> float:
        """Return the mean since it was last taken for this span, such as "recent"."""
        self.read()
        total, count = self.sums.pop(span, (0.0, 0.0))
        return total / count if count else math.nan

    def take_recent(self) -> dict[str, float]:
        """Return the mean loss since the last row, and the last gradient's norm."""
        recent = self.take_mean("recent")
        row = {} if math.isnan(recent) else {"train/recent_loss": recent}
        norm = self.sums.pop("grad_norm", None)
        is_tasks_own = "part grad_norm" in self.sums  # as a gradient penalty may call its part
        return row | ({"train/grad_norm": norm[0]} if norm and not is_tasks_own else {})

    def take_epoch(self) -> dict[str, float]:
        """Return the epoch's train/loss and the means of its parts, and begin the next."""
        means = {"train/loss": self.take_mean("epoch")}
        parts = [key for key in self.sums if key.startswith("part ")]
        return means | {f"train/{key.removeprefix('part ')}": self.take_mean(key) for key in parts}


class Diverged(RunError):
    """Says that a loss, a gradient or a weight is not finite."""

    ADVICE = (
        "The checkpoints are from before that. Try a lower optim.lr, train.clip_norm or "
        "train.skip_nonfinite. To find the samples and the layer: {}"
    )
