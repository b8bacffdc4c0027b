"""The `Feed`: the loop's one view of its training data, whatever is behind it."""

import itertools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from engine.errors import InputError
from engine.task import nested
from engine.task.base import defines
from engine.training.checkpoints import checkpoint, checksums
from engine.training.data import augmenting
from engine.training.data.batch import Batch, BatchIndices, Rows, batch_starts, training_order
from engine.training.data.datasets import Datasets
from engine.training.data.gpu_cache import GpuCache, movable_tables
from engine.training.data.loader import Loader
from engine.training.data.seeding import reseed
from engine.training.data.worker_probes import HAS_STATE, why_no_workers
from engine.training.data.workers import StepTime, WorkerTuner
from engine.training.devices import ranks
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)

STEPS_BEFORE_UPLOAD = 2  # they show how much memory a step leaves for the data


class Feed(ABC):
    """Gives the batches of each step from any position. Its `loader` serves evaluation too.

    The data is read in passes. An epoch is one pass, or else `train.steps_per_epoch` steps.
    """

    changed_at_start: Sequence[checksums.Key] = ()  # by a hook that a resume does not call again

    def __init__(
        self, datasets: Datasets, run: TrainingRun, saved: dict[str, Any], length: int | None
    ) -> None:
        """`length` is the number of batches in the first pass, if that is known."""
        self.datasets, self.config, self.run = datasets, datasets.task.config, run
        self.device, self.length, train = torch.device(run.device), length, self.config.train
        self.augments_on_device = augmenting.augments_on(self.device, datasets)
        loaded = augmenting.without_augment(datasets) if self.augments_on_device else datasets
        self.loader = Loader(loaded, 0, self.device)
        self.gpu_cache = GpuCache(movable_tables(loaded, self.device), self.device)
        self.loader.gpu_cache = self.gpu_cache
        if saved and datasets.task.splittable is None:  # A run keeps its validation batches.
            self.loader.cuts_eval_batches = saved["cuts_eval_batches"]
        self.steps_taken = 0  # by this process
        self.batch_number = 0  # of the next batch, as if every step of the run had been full
        steps_per_pass = length and math.ceil(length / train.accumulate)
        self.steps_per_epoch = train.steps_per_epoch or steps_per_pass
        self.passes = self.taken = 0  # finished passes, and the batches taken from the next
        if saved:
            self.passes, self.taken = saved["feed"]["passes"], saved["feed"]["taken"]
        self.tuner: WorkerTuner | None = None
        self.timings: dict[str, float] = {}  # of the last epoch

    @property
    def knows_its_end(self) -> bool:
        """Whether `steps` can tell an epoch's last step, which for a stream it may not."""
        return bool(self.config.train.steps_per_epoch or self.length)

    @abstractmethod
    def start(self, model: nn.Module) -> None:
        """Get ready to give batches to this model, which is on its device."""

    def steps(self, epoch: int, step: int) -> Iterator[tuple[list[Batch], bool]]:
        """Yield the batches of each step that is left of an epoch, and whether it is the last."""
        fixed, size = self.config.train.steps_per_epoch, self.config.train.accumulate
        step -= self.run.progress.step_offset
        if not fixed and self.passes < epoch:
            self._next_pass()
        left = (epoch + 1) * fixed - step if fixed else math.inf
        batches, self.batch_number = self._batches(is_endless=bool(fixed)), step * size
        started, waited = time.perf_counter(), 0.0
        while left:
            asked, tuner = time.perf_counter(), self.tuner
            if self.steps_taken >= STEPS_BEFORE_UPLOAD and not (tuner and tuner.is_measuring):
                self.gpu_cache.upload()
            if not (group := list(itertools.islice(batches, size))):
                break
            loaded = time.perf_counter()
            waited, left = waited + loaded - asked, left - 1
            yield group, not left if fixed else self.taken == self.length
            self.steps_taken += 1
            if tuner and tuner.is_measuring:
                self._wait_for_device()
                tuner.add(StepTime(loaded - asked, time.perf_counter() - loaded))
        self._wait_for_device()
        seconds = time.perf_counter() - started
        self.timings = {"time/epoch_seconds": seconds, "time/data_wait_share": waited / seconds}

    def _wait_for_device(self) -> None:
        """Wait before a clock is read, since a GPU works through its queue long after the call."""
        torch.zeros((), device=self.device).item()

    def _batches(self, is_endless: bool) -> Iterator[Batch]:
        while True:
            for batch in self._rest_of_pass():
                self.taken, self.batch_number = self.taken + 1, self.batch_number + 1
                yield batch
            if not self.taken:
                raise InputError(
                    f"The train stream gave no samples in pass {self.passes + 1}. Its __iter__ "
                    "must start over each time that the one before has ended."
                    + " Or lower loader.batch_size, for drop_last."
                    * self.config.loader.drop_last
                )
            if not is_endless:
                return
            self._next_pass()

    @abstractmethod
    def _rest_of_pass(self) -> Iterator[Batch]: ...

    def _next_pass(self) -> None:
        self.passes, self.taken = self.passes + 1, 0

    def choices(self) -> dict[str, Any]:
        """Return what run.json is to say about how the data is read."""
        return {"num_workers": self.loader.workers}

    def state_dict(self) -> dict[str, Any]:
        """Return the feed's keys of last.pt: what does not follow from the seed."""
        return {"feed": self._place(), "cuts_eval_batches": self.loader.cuts_eval_batches}

    def _place(self) -> dict[str, Any]:
        return {"passes": self.passes, "taken": self.taken}

    def load_state_dict(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Continue from last.pt, after `start`."""


class IndexedFeed(Feed):
    """Reads a data set with a length, shuffled anew for each pass or in the task's order."""

    def __init__(self, datasets: Datasets, run: TrainingRun, saved: dict[str, Any]) -> None:
        # The task's order is saved, since it may depend on a state that has moved on.
        state, self.samples = saved.get("feed", {}), datasets.size("train")
        self.order: Rows | None = state.get("order")
        if self.order is None and defines(datasets.task, "sample_order"):
            before = datasets.versions(checksums.THOROUGH)
            self.order = _ask_order(datasets, state.get("passes", 0))
            self.changed_at_start = datasets.note_changes(before, checksums.THOROUGH)
        size = self.samples if self.order is None else len(self.order)
        self.first_size: int = state.get("first_size", size)
        starts = batch_starts(self.first_size, datasets.task.config.loader)
        super().__init__(datasets, run, saved, len(starts))
        self.indices: Sequence[BatchIndices] = ()  # of this pass's batches
        self.augmenter = augmenting.DeviceAugmenter(datasets, self.gpu_cache, run)
        self.has_warned = (
            self.config.schedule.name == "constant" or self.config.train.steps_per_epoch
        )

    def start(self, model: nn.Module) -> None:
        """Choose the number of workers, or begin to measure it."""
        self.tuner = WorkerTuner(self.loader, self.run.placement, self.steps_per_epoch or 1)
        largest = min(self.first_size, self.config.loader.batch_size)
        if largest < ranks.world_size():
            log.warning(
                f"Only {largest} of {ranks.world_size()} ranks get work. See loader.batch_size."
            )

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Find out whether the data set goes on as it would have."""
        if max(ranks.gather(why_no_workers(self.datasets, "train") == HAS_STATE)):
            self.run.note_inexact("The data set gives another sample each time that it is asked")

    def _batch_indices(self) -> Sequence[BatchIndices]:
        if not self.indices:
            self.indices = training_order(self.config, self.samples, self.passes, self.order)
            self.length = len(self.indices)
        return self.indices

    def _rest_of_pass(self) -> Iterator[Batch]:
        order = self._batch_indices()[self.taken :]
        batches = self.loader.load(order, partial(self._progress_at, self.batch_number))
        return map(self.augmenter.augment, order, batches) if self.augments_on_device else batches

    def _progress_at(self, first: int, ahead: int) -> tuple[int, int]:
        """Return the run's step and epoch at the time when a later batch will be needed."""
        train = self.config.train
        step = (first + ahead) // train.accumulate
        epoch = step // train.steps_per_epoch if train.steps_per_epoch else self.run.epoch
        return step + self.run.progress.step_offset, epoch

    def _next_pass(self) -> None:
        super()._next_pass()
        self.indices = ()
        self.order = None
        if defines(self.datasets.task, "sample_order"):
            with self.loader.during_hook():
                self.order = _ask_order(self.datasets, self.passes)
        if self.order is not None and len(self.order) != self.first_size and not self.has_warned:
            self.has_warned = True
            log.warning(
                "sample_order() gives epochs of different lengths, and the schedule goes by the "
                "first. To make them equal, set train.steps_per_epoch."
            )

    def _place(self) -> dict[str, Any]:
        own = {} if self.order is None else {"order": self.order, "first_size": self.first_size}
        return super()._place() | own


def _ask_order(datasets: Datasets, number: int) -> Rows:
    """Return what the task's `sample_order` gives for a pass on rank 0."""
    task, size = datasets.task, datasets.size("train")
    reseed(task.config.seed, "order", number)
    given = task.sample_order(number)
    if isinstance(given, torch.Tensor | np.ndarray):
        order = np.asarray(nested.to_device(given, torch.device("cpu")))
    else:
        order = np.array([*given] if hasattr(given, "__iter__") else [])
    is_flat = order.ndim == 1 and len(order) and order.dtype.kind in "iu"
    if not is_flat or order.min() < 0 or order.max() >= size:
        raise InputError(
            f"tasks/{task.config.task}: sample_order() must give whole numbers from 0 to "
            f"{size - 1} in one flat sequence, got {order!r:.80}."
        )
    return ranks.gather(order.astype(np.int64))[0]


class SourceFeed(Feed):
    """Asks a task's `BatchSource`, whose batches depend on the model."""

    def __init__(self, datasets: Datasets, run: TrainingRun, saved: dict[str, Any]) -> None:
        assert datasets.source
        self.source = datasets.source
        super().__init__(datasets, run, saved, len(self.source))

    def start(self, model: nn.Module) -> None:
        """Hand the model to the source."""
        self.source.start(model)

    def _rest_of_pass(self) -> Iterator[Batch]:
        first = self.passes * len(self.source)
        for number in range(first + self.taken, first + len(self.source)):
            reseed(self.config.seed, "source", number, device=self.device.type)
            batch = nested.as_pair(self.source.next_batch(number), "next_batch()")
            if number == 0:  # its state may be empty until now
                checkpoint.portable(self.source.state_dict(), "The BatchSource's state_dict()")
            yield Batch.whole(*batch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the source's own state."""
        return super().state_dict() | {"source": self.source.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the source's own state."""
        self.source.load_state_dict(saved["source"])
