"""Reading a batch from a task's data sets, with the same result in any process."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from engine.config.sections import Loader
from engine.errors import InputError
from engine.process import forks
from engine.task import nested
from engine.task.base import defines
from engine.task.source import BatchSource
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import checksums
from engine.training.data import streams
from engine.training.data.batch import Batch, BatchIndices, Rows, batch_starts
from engine.training.data.generators import OwnGenerators
from engine.training.data.seeding import preserved, reseed
from engine.training.devices import ranks

T = TypeVar("T")


class Table(NamedTuple):
    """Holds the inputs and the targets of a data set that is read by whole batches."""

    tensors: tuple[Tensor, ...]
    rows: Rows | None  # those of a subset

    def rows_for(self, samples: Rows) -> Rows:
        """Return the tensors' rows that hold these samples of the data set."""
        return samples if self.rows is None else self.rows[samples]


class Datasets:
    """Holds what the task's `load_data` gave. Index it with `BatchIndices` to get a `Batch`."""

    def __init__(self, task: SupervisedHooks) -> None:
        config = task.config
        reseed(config.seed if config.data_seed is None else config.data_seed, "data")
        self.task = task
        self.splits: dict[str, Any] = dict(task.load_data())
        _check_splits(self.splits, task)
        self.source: BatchSource | None = None
        if isinstance(self.splits["train"], BatchSource):
            self.source = self.splits.pop("train")
        self.streams = {k for k, each in self.splits.items() if isinstance(each, IterableDataset)}
        self.divided: dict[str, bool] = {}  # the streams that give each rank other samples
        self.has_validation = "val" in self.splits or defines(task, "score")
        self.in_memory = {
            split: found
            for split, dataset in self.splits.items()
            if not defines(task, "collate") and (found := as_table(dataset))
        }
        self.augments = defines(task, "augment")
        self.can_fork = True  # until reading the data in a fork has failed
        self.parts = {k: v for split, each in self.splits.items() for k, v in _parts(split, each)}
        self.generators = OwnGenerators(task, self.splits, self.streams)
        self.changed_by_hooks: set[tuple[str, str]] = set()  # attributes of those parts

    def __str__(self) -> str:
        own = [f"{len(self.source):,} batches an epoch from the task"] if self.source else []
        sizes = {k: "streamed" if k in self.streams else f"{self.size(k):,}" for k in self.splits}
        return ", ".join(own + [f"{size} {split}" for split, size in sizes.items()])

    def example(self) -> Batch:
        """Return two samples, to call a new model with."""
        split = "val" if "val" in self.splits.keys() - self.streams else "train"
        if self.source and split == "train":
            return Batch.whole(self.source.example())
        if (batch := self.head(split, 2)) is None:
            raise InputError(f"The {split} set is empty.")
        return batch

    def head(self, split: str, count: int, epoch: int = 0) -> Batch | None:
        """Return a batch of a split's first samples, unless it is a stream that has none."""
        if split not in self.streams:
            return self[BatchIndices(split, epoch, np.arange(min(count, self.size(split))))]
        samples = streams.peek(self.splits[split], (self.task.config.seed, split, epoch), count)
        return self.batch_of(samples, split, epoch) if samples else None

    def reader(self, split: str, is_divided: bool) -> streams.Reader:
        """Return a reader for a split that is a stream."""
        return streams.Reader(
            self.splits[split], self.task.config, split, self.batch_of, is_divided
        )

    def batch_of(self, samples: list[Any], split: str, *position: int) -> Batch:
        """Collate a stream's samples, and augment them for training."""
        with streams.one_thread():
            reseed(self.task.config.seed, "collate", split, *position)
            pair = self._collated(samples, split, *position)
            pair = self._augmented(pair, *position) if split == "train" else pair
        return Batch(*pair, len(samples), len(samples))

    def without_trace(self, reading: Callable[[], T]) -> T:
        """Read samples in a fork, so that no data set here opens a file or advances a counter."""
        if self.in_memory.keys() != self.splits.keys() and self.can_fork and forks.SUPPORTED:
            if (result := forks.in_fork(reading, patient=True)) is not None:
                return result
            self.can_fork = False
        return reading()

    @cached_property
    def sample_lists(self) -> set[nested.Place]:
        """The places in a batch of the lists and tuples that have an item for each sample."""

        def of_split(split: str) -> set[nested.Place]:
            is_tiny = split not in self.streams and self.size(split) < 3
            batches = filter(None, (self.head(split, n) for n in ((1, 2) if is_tiny else (2, 3))))
            places = [set(nested.lists_of(batch[:2], batch.size)) for batch in batches]
            return set.intersection(*places) if places else set()

        if not (self.augments or defines(self.task, "collate")):  # torch's own stacks the samples.
            return set()
        with preserved():
            return self.without_trace(lambda: set().union(*map(of_split, self.splits)))

    def versions(self, places: int) -> dict[checksums.Key, object]:
        """Return, for each attribute of the task and the data sets, what changes with it."""
        attributes = checksums.attributes_of({"task": self.task, **self.parts})
        attributes["task", "info"] = self.task.info
        return {
            key: (checksums.version(value, places), isinstance(value, Tensor) and id(value))
            for key, value in attributes.items()
        }

    def note_changes(self, before: dict[checksums.Key, object], places: int) -> list[checksums.Key]:
        """Return the attributes that a hook has changed since `versions`."""
        changed = [key for key, now in self.versions(places).items() if now != before.get(key)]
        self.changed_by_hooks.update(key for key in changed if key[0] != "task")
        return changed

    def size(self, split: str) -> int:
        """Return the number of samples in a split that is no stream."""
        return len(self.splits[split])

    def batches_in_a_pass(self, loader: Loader | None = None) -> int:
        """Return how many batches the whole training set has, or 0 for a stream."""
        if self.source:
            return len(self.source)
        samples = 0 if "train" in self.streams else self.size("train")
        return len(batch_starts(samples, loader or self.task.config.loader)) if samples else 0

    def __getitem__(self, indices: BatchIndices) -> Batch:
        split, _, rows = indices[:3]
        if split in self.in_memory and not (self.augments and split == "train"):
            pair = self.read(indices)
        else:
            with streams.one_thread():
                pair = self.read(indices)
                if split == "train":
                    pair = self.augmented(pair, indices)
        return Batch(*pair, len(rows), indices.global_size, indices.filler, rows=rows)

    def augmented(
        self, pair: tuple[Any, Any], indices: BatchIndices, device: str = "cpu"
    ) -> tuple[Any, Any]:
        """Call the task's `augment` on a training batch, under that batch's seed."""
        position = indices.epoch, int(indices.rows[0]), *_repeat(indices, 0)
        return self._augmented(pair, *position, device=device)

    def _augmented(
        self, pair: tuple[Any, Any], *position: int, device: str = "cpu"
    ) -> tuple[Any, Any]:
        if not self.augments:
            return pair
        reseed(self.task.config.seed, "augment", *position, device=device)
        with self.generators.of_task("augment", *position):
            return nested.as_pair(self.task.augment(*pair), "augment()")

    def _collated(self, samples: list[Any], *position: object) -> tuple[Any, Any]:
        with self.generators.of_task("collate", *position):
            return nested.as_pair(self.task.collate(samples), "collate()")

    def read(self, indices: BatchIndices) -> tuple[Any, Any]:
        """Read and collate the samples, without `augment`. Each call has a seed of its own."""
        if table := self.in_memory.get(indices.split):
            (inputs, targets), index = table.tensors, torch.from_numpy(table.rows_for(indices.rows))
            return _select(inputs, index), _select(targets, index)
        dataset, samples = self.splits[indices.split], []
        streams.set_epoch(dataset, indices.epoch)
        rows = indices.rows.tolist()
        at_once = self.task.config.loader.getitems and _has_getitems(dataset)
        with self.generators.of_split(indices.split) as seed_own_generators:
            for place, row in enumerate(rows[:1] if at_once else rows):
                position = indices.split, indices.epoch, row, *_repeat(indices, place)
                reseed(self.task.config.seed, *position)
                seed_own_generators(*position)
                if at_once:
                    samples = dataset.__getitems__(rows)
                else:
                    samples.append(dataset[row])
        return self._collated(samples, *position)


def _select(tensor: Tensor, index: Tensor) -> Tensor:
    """Return `tensor[index]`, which is slower."""
    return tensor.index_select(0, index if tensor.is_cpu else index.to(tensor.device))


def _parts(name: str, dataset: object) -> Iterator[tuple[str, object]]:
    """Yield a data set and those inside it, each with a name."""
    yield name, dataset
    if isinstance(dataset, Subset):
        yield from _parts(f"{name}.dataset", dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for number, inner in enumerate(dataset.datasets):
            yield from _parts(f"{name}.datasets[{number}]", inner)


def _has_getitems(dataset: object) -> bool:
    """Tell whether a data set reads whole batches. A subclass's own `__getitem__` goes first."""
    for kind in type(dataset).__mro__:
        if kind is Subset:  # It has the method, whatever the data set inside has.
            return isinstance(dataset, Subset) and _has_getitems(dataset.dataset)
        if {"__getitems__", "__getitem__"} & vars(kind).keys():
            return callable(vars(kind).get("__getitems__"))
    return False


def _repeat(indices: BatchIndices, place: int) -> list[int]:
    """Return what a sample's seed gains when the sample has come before in the same pass."""
    return [] if indices.repeats is None or not (n := int(indices.repeats[place])) else [n]


def as_table(dataset: object) -> Table | None:
    """Return the two tensors behind a TensorDataset or a subset of one, and the subset's rows."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return Table(dataset.tensors, None)
    if type(dataset) is Subset and (inner := as_table(dataset.dataset)):
        rows = torch.as_tensor(dataset.indices, dtype=torch.int64).numpy()
        rows = inner.rows_for(rows)
        return Table(inner.tensors, np.where(rows < 0, rows + len(inner.tensors[0]), rows))
    return None


def _check_splits(splits: Mapping[str, Any], task: SupervisedHooks) -> None:
    name = task.config.task
    if not {"train"} <= set(splits) <= {"train", "val", "test"}:
        raise InputError(
            f'tasks/{name}: load_data() must give "train", and perhaps "val" and "test". '
            f"It gave {', '.join(map(repr, splits)) or 'nothing'}."
        )
    if defines(task, "sample_order") and isinstance(splits["train"], BatchSource | IterableDataset):
        raise InputError(f"tasks/{name}: sample_order() needs a train set that is read by index.")
    if isinstance(splits["train"], BatchSource) and ranks.world_size() > 1:
        raise InputError(
            f"The {name} task makes its batches in one process, so it cannot train on ranks. "
            "For several GPUs, set hardware.strategy=dp."
        )
    for split, dataset in splits.items():
        if isinstance(dataset, IterableDataset):
            continue
        if not hasattr(dataset, "__len__"):
            raise InputError(
                f"tasks/{name}: the {split} set needs a length and access by index, or to be an "
                f"IterableDataset. It is a {type(dataset).__name__}."
            )
        if not len(dataset):
            raise InputError(f"The {split} set is empty.")
