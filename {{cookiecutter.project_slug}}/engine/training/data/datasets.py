"""Reading a batch from a task's data sets, with the same result in any process."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from engine.errors import InputError
from engine.process import forks
from engine.task import nested
from engine.task.base import defines
from engine.task.source import BatchSource
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch, BatchIndices, Rows
from engine.training.data.seeding import reseed
from engine.training.devices import ranks

T = TypeVar("T")


class Datasets:
    """Holds what the task's `load_data` gave. Index it with `BatchIndices` to get a `Batch`."""

    def __init__(self, task: SupervisedHooks) -> None:
        reseed(task.config.seed, "data")
        self.task = task
        self.splits: dict[str, Any] = dict(task.load_data())
        _check_splits(self.splits, task)
        self.source: BatchSource | None = None
        if isinstance(self.splits["train"], BatchSource):
            self.source = self.splits.pop("train")
        self.in_memory = {
            split: found
            for split, dataset in self.splits.items()
            if not defines(task, "collate") and (found := _as_tensors(dataset))
        }
        self.augments = defines(task, "augment")
        self.can_fork = True  # until reading the data in a fork has failed

    def __str__(self) -> str:
        own = [f"{len(self.source):,} batches an epoch from the task"] if self.source else []
        return ", ".join(own + [f"{self.size(split):,} {split}" for split in self.splits])

    def example(self) -> Batch:
        """Return two samples, to call a new model with."""
        if self.source and "val" not in self.splits:
            return Batch.whole(self.source.example())
        split = "val" if "val" in self.splits else "train"
        return self[BatchIndices(split, 0, np.arange(min(2, self.size(split))))]

    def without_trace(self, reading: Callable[[], T]) -> T:
        """Read samples in a fork, so that no data set here opens a file or advances a counter."""
        if self.in_memory.keys() != self.splits.keys() and self.can_fork and forks.SUPPORTED:
            if (result := forks.in_fork(reading, patient=True)) is not None:
                return result
            self.can_fork = False
        return reading()

    def size(self, split: str) -> int:
        """Return the number of samples in a split."""
        return len(self.splits[split])

    def __getitem__(self, indices: BatchIndices) -> Batch:
        augmenting = self.augments and indices.split == "train"
        threads = torch.get_num_threads()
        if runs_task_code := augmenting or indices.split not in self.in_memory:
            torch.set_num_threads(1)  # as in a worker: the thread count changes how sums round
        try:
            inputs, targets = self.read(indices)
            if augmenting:
                reseed(self.task.config.seed, "augment", indices.epoch, int(indices.rows[0]))
                inputs, targets = nested.as_pair(self.task.augment(inputs, targets), "augment()")
        finally:
            if runs_task_code:
                torch.set_num_threads(threads)
        return Batch(inputs, targets, len(indices.rows), indices.global_size, indices.filler)

    def read(self, indices: BatchIndices) -> tuple[Any, Any]:
        """Read and collate the samples, each under its own seed, without `augment`."""
        if indices.split in self.in_memory:
            (inputs, targets), rows = self.in_memory[indices.split]
            index = torch.from_numpy(indices.rows if rows is None else rows[indices.rows])
            return inputs.index_select(0, index), targets.index_select(0, index)
        dataset, samples = self.splits[indices.split], []
        _set_epoch(dataset, indices.epoch)
        for number in indices.rows.tolist():
            reseed(self.task.config.seed, indices.split, indices.epoch, number)
            samples.append(dataset[number])
        return nested.as_pair(self.task.collate(samples), "collate()")


def _set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            _set_epoch(inner, epoch)


def _as_tensors(dataset: Dataset[Any]) -> tuple[tuple[Tensor, ...], Rows | None] | None:
    """Return the two tensors behind a TensorDataset or a subset of one, and the subset's rows."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return dataset.tensors, None
    if type(dataset) is Subset and (inner := _as_tensors(dataset.dataset)):
        rows = torch.as_tensor(dataset.indices, dtype=torch.int64).numpy()
        return inner[0], rows if inner[1] is None else inner[1][rows]
    return None


def _check_splits(splits: Mapping[str, Any], task: SupervisedHooks) -> None:
    name, needed = task.config.task, {"train"} if defines(task, "score") else {"train", "val"}
    if not needed <= set(splits) <= {"train", "val", "test"}:
        raise InputError(f'tasks/{name}: load_data() must give "train", "val" and perhaps "test".')
    if isinstance(splits["train"], BatchSource) and ranks.world_size() > 1:
        raise InputError(
            f"The {name} task makes its batches in one process, so it cannot train with ddp. "
            "For several GPUs, set hardware.strategy=dp."
        )
    for split, dataset in splits.items():
        if isinstance(dataset, IterableDataset):
            raise InputError(f"tasks/{name}: the {split} set needs a length and access by index.")
        if not len(dataset):
            raise InputError(f"The {split} set is empty.")
