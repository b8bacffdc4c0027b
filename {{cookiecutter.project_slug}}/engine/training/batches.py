"""Which samples make up each batch, and reading one. Both depend on the seed and position alone."""

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from engine.config.sections import Config
from engine.errors import InputError
from engine.process import forks
from engine.training import nested, ranks
from engine.training.seeding import derive, reseed
from engine.training.source import BatchSource
from engine.training.task import defines

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask

T = TypeVar("T")
Rows = NDArray[np.int64]


class Ticket(NamedTuple):
    """An order for one rank's part of a batch. It is all that a loader worker needs to know."""

    split: str
    epoch: int
    indices: Rows
    total: int = 0  # samples in the whole batch, over all ranks
    filler: bool = False  # a rank without samples still has to take part in the step


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    size: int
    total: int = 0
    filler: bool = False

    @classmethod
    def whole(cls, inputs: Any, targets: Any = None) -> "Batch":
        """Build a Batch from bare inputs and targets. The first part with rows gives its size."""
        size = next(filter(None, map(nested.row_count, nested.leaves((inputs, targets)))), 1)
        return cls(inputs, targets, size, size)

    def can_be_cut(self) -> bool:
        return nested.has_rows(self.inputs, self.size) and nested.has_rows(self.targets, self.size)

    def pieces(self, limit: int, smallest: int = 1) -> list["Batch"]:
        """Near-equal pieces of at most `limit` samples, as far as the batch can be cut."""
        count = min(-(-self.size // limit), self.size // smallest)
        if count <= 1 or not self.can_be_cut():
            return [self]
        edges = [self.size * index // count for index in range(count + 1)]
        return [
            Batch._make([*nested.take(self[:2], slice(a, b)), b - a, self.total, self.filler])
            for a, b in itertools.pairwise(edges)
        ]


def batch_starts(samples: int, batch_size: int) -> range:
    """A last batch of one sample joins the batch before it: BatchNorm cannot train on one."""
    lone = batch_size > 1 and samples > 1 and samples % batch_size == 1
    return range(0, samples - lone, batch_size)


def training_tickets(config: Config, samples: int, epoch: int) -> list[Ticket]:
    generator = torch.Generator().manual_seed(derive(config.seed, "order", epoch))
    order = torch.randperm(samples, generator=generator).numpy()
    rank, count, batch_size = ranks.rank(), ranks.count(), config.loader.batch_size
    smallest = 2 if batch_size >= 2 * count else 1
    tickets = []
    for start, end in itertools.pairwise([*batch_starts(samples, batch_size), samples]):
        size = end - start
        parts = max(1, min(count, size // smallest))
        part = rank if rank < parts else 0
        indices = order[start + size * part // parts : start + size * (part + 1) // parts]
        tickets.append(Ticket("train", epoch, indices, size, filler=rank >= parts))
    return tickets


def evaluation_tickets(task: "SupervisedTask", samples: int, split: str) -> list[list[Ticket]]:
    """For each rank, its share of the split. No sample is repeated to even the shares out."""
    loader, count = task.config.loader, ranks.count()
    size = loader.eval_batch_size or loader.batch_size
    if not task.splittable:  # the ranks take turns, so that the batches are those of one device
        whole = np.split(np.arange(samples), range(size, samples, size))
        return [[Ticket(split, 0, rows) for rows in whole[rank::count]] for rank in range(count)]
    size = max(1, size // count)
    return [
        [Ticket(split, 0, share[start : start + size]) for start in range(0, len(share), size)]
        for share in np.array_split(np.arange(samples), count)
    ]


class Reader:
    """The task's data: ticket -> batch, the same in any process."""

    def __init__(self, task: "SupervisedTask") -> None:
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

    def batches_per_epoch(self) -> int:
        size = self.task.config.loader.batch_size
        return len(self.source or batch_starts(self.size("train"), size))

    def from_source(self, number: int, device: torch.device) -> Batch:
        assert self.source
        reseed(self.task.config.seed, "source", number, device=device.type)
        return Batch.whole(*as_pair(self.source.next_batch(number), self.task, "next_batch"))

    def example(self) -> Batch:
        """A few samples, to call a new model with."""
        if self.source and "val" not in self.splits:
            return Batch.whole(self.source.example())
        split = "val" if "val" in self.splits else "train"
        return self[Ticket(split, 0, np.arange(min(2, self.size(split))))]

    def without_trace(self, reading: Callable[[], T]) -> T:
        """Read samples in a fork, so that no data set here opens a file or advances a counter."""
        if self.in_memory.keys() != self.splits.keys() and self.can_fork and forks.SUPPORTED:
            if (result := forks.in_fork(reading, patient=True)) is not None:
                return result
            self.can_fork = False
        return reading()

    def size(self, split: str) -> int:
        return len(self.splits[split])

    def __getitem__(self, ticket: Ticket) -> Batch:
        augmenting = self.augments and ticket.split == "train"
        if ticket.split in self.in_memory and not augmenting:
            inputs, targets = self.read(ticket)
        else:
            inputs, targets = self._through_the_task(ticket, augmenting)
        return Batch(inputs, targets, len(ticket.indices), ticket.total, ticket.filler)

    def _through_the_task(self, ticket: Ticket, augmenting: bool) -> tuple[Any, Any]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker: the thread count changes how sums round
        try:
            inputs, targets = self.read(ticket)
            if augmenting:
                reseed(self.task.config.seed, "augment", ticket.epoch, int(ticket.indices[0]))
                inputs, targets = as_pair(self.task.augment(inputs, targets), self.task, "augment")
            return inputs, targets
        finally:
            torch.set_num_threads(threads)

    def read(self, ticket: Ticket) -> tuple[Any, Any]:
        if ticket.split in self.in_memory:
            (inputs, targets), rows = self.in_memory[ticket.split]
            index = torch.from_numpy(ticket.indices if rows is None else rows[ticket.indices])
            return inputs.index_select(0, index), targets.index_select(0, index)
        dataset, samples = self.splits[ticket.split], []
        _set_epoch(dataset, ticket.epoch)
        for number in ticket.indices.tolist():
            reseed(self.task.config.seed, ticket.split, ticket.epoch, number)
            samples.append(dataset[number])
        return as_pair(self.task.collate(samples), self.task, "collate")


def as_pair(given: Any, task: "SupervisedTask", method: str) -> tuple[Any, Any]:
    """Refuse anything but `(inputs, targets)`. Unpacking a dict of two would give its keys."""
    if not is_pair(given):
        raise InputError(
            f"tasks/{task.config.task}: {method}() must give (inputs, targets), not "
            f"{form_of(given)}. Either may be a tuple, a dict or a dataclass, and targets None."
        )
    return given[0], given[1]


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def form_of(value: Any) -> str:
    size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{size}"


def _set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            _set_epoch(inner, epoch)


def _as_tensors(dataset: Dataset[Any]) -> tuple[tuple[Tensor, ...], Rows | None] | None:
    """The two tensors behind a TensorDataset or a subset of one, and the subset's rows."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return dataset.tensors, None
    if type(dataset) is Subset and (inner := _as_tensors(dataset.dataset)):
        rows = torch.as_tensor(dataset.indices, dtype=torch.int64).numpy()
        return inner[0], rows if inner[1] is None else inner[1][rows]
    return None


def _check_splits(splits: Mapping[str, Any], task: "SupervisedTask") -> None:
    name, needed = task.config.task, {"train"} if defines(task, "score") else {"train", "val"}
    if not needed <= set(splits) <= {"train", "val", "test"}:
        raise InputError(f'tasks/{name}: load_data() must give "train", "val" and perhaps "test".')
    if isinstance(splits["train"], BatchSource) and ranks.count() > 1:
        raise InputError(
            f"The {name} task makes its batches in one process, so it cannot train with ddp. "
            "For several GPUs, set hardware.strategy=dp."
        )
    for split, dataset in splits.items():
        if isinstance(dataset, IterableDataset):
            raise InputError(f"tasks/{name}: the {split} set needs a length and access by index.")
        if not len(dataset):
            raise InputError(f"The {split} set is empty.")
