"""The `Feed`: the loop's one view of its training data, whatever is behind it."""

import itertools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from engine.task import nested
from engine.task.source import BatchSource
from engine.training import checkpoint
from engine.training.data import loader, seeding
from engine.training.data.batch import Batch, batch_starts, training_order
from engine.training.data.datasets import Datasets
from engine.training.data.workers import StepTime, WorkerTuner
from engine.training.devices import ranks
from engine.training.devices.choosing import Placement

log = logging.getLogger(__name__)


class Feed(ABC):
    """Gives the batches of each step from any position. Its `loader` serves evaluation too."""

    def __init__(self, datasets: Datasets, device: torch.device, batches_per_epoch: int) -> None:
        self.datasets, self.config, self.device = datasets, datasets.task.config, device
        self.loader = loader.Loader(datasets, 0, device)
        self.steps_per_epoch = math.ceil(batches_per_epoch / self.config.train.accumulate)
        self.tuner: WorkerTuner | None = None
        self.timings: dict[str, float] = {}  # of the last epoch

    def steps(self, epoch: int, step: int) -> Iterator[list[Batch]]:
        """Yield the batches of each of the epoch's steps, from the run's step number `step` on."""
        size = self.config.train.accumulate
        batches = self._batches(epoch, (step - epoch * self.steps_per_epoch) * size)
        started, waited = time.perf_counter(), 0.0
        for _ in range(step, (epoch + 1) * self.steps_per_epoch):
            asked = time.perf_counter()
            group = list(itertools.islice(batches, size))
            loaded = time.perf_counter()
            waited += loaded - asked
            yield group
            if self.tuner and self.tuner.is_measuring:
                torch.zeros((), device=self.device).item()  # waits for the device
                self.tuner.add(StepTime(loaded - asked, time.perf_counter() - loaded))
        seconds = time.perf_counter() - started
        self.timings = {"time/epoch_seconds": seconds, "time/data_wait_share": waited / seconds}

    @abstractmethod
    def _batches(self, epoch: int, first: int) -> Iterator[Batch]: ...

    def example(self, devices: int = 1) -> Batch:
        """Return one device's part of a full training batch, for a step that is only a trial."""
        return next(self._batches(0, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the feed's keys of last.pt: what does not follow from the seed and the step."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Continue from last.pt."""


class _IndexedFeed(Feed):
    """A data set with a length, shuffled anew for each epoch."""

    def __init__(self, datasets: Datasets, device: torch.device, placement: Placement) -> None:
        self.samples, size = datasets.size("train"), datasets.task.config.loader.batch_size
        super().__init__(datasets, device, len(batch_starts(self.samples, size)))
        self.tuner = WorkerTuner(self.loader, placement, self.steps_per_epoch)

    def _batches(self, epoch: int, first: int) -> Iterator[Batch]:
        return self.loader.load(training_order(self.config, self.samples, epoch)[first:])

    def example(self, devices: int = 1) -> Batch:
        order = training_order(self.config, self.samples, 0)
        if (busy := max(indices.global_size for indices in order)) < (count := ranks.world_size()):
            log.warning(f"Only {busy} of {count} ranks get work. See loader.batch_size.")
        largest = max(order, key=lambda indices: len(indices.rows))
        rows = largest.rows[: max(2, len(largest.rows) // devices)]
        part = largest._replace(rows=rows, global_size=len(rows))
        return self.datasets.without_trace(lambda: self.datasets[part])


class _SourceFeed(Feed):
    """A task's `BatchSource`, whose batches depend on the model."""

    def __init__(self, datasets: Datasets, device: torch.device, source: BatchSource) -> None:
        super().__init__(datasets, device, len(source))
        self.source = source

    def _batches(self, epoch: int, first: int) -> Iterator[Batch]:
        for number in range(epoch * len(self.source) + first, (epoch + 1) * len(self.source)):
            seeding.reseed(self.config.seed, "source", number, device=self.device.type)
            batch = nested.as_pair(self.source.next_batch(number), "next_batch()")
            if number == 0:  # its state may be empty until now
                checkpoint.portable(self.source.state_dict(), "The BatchSource's state_dict()")
            yield Batch.whole(*batch)

    def state_dict(self) -> dict[str, Any]:
        return {"source": self.source.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.source.load_state_dict(saved["source"])


def feed_for(datasets: Datasets, model: nn.Module, placement: Placement) -> Feed:
    """Return the feed for whatever `load_data` gave as "train"."""
    device = next(model.parameters()).device
    if datasets.source is None:
        return _IndexedFeed(datasets, device, placement)
    datasets.source.start(model)
    return _SourceFeed(datasets, device, datasets.source)
