"""A batch, and which samples make up each one. That follows from the seed and the position."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.config.sections import Config, Loader
from engine.errors import InputError
from engine.task import nested
from engine.training.data.seeding import derive
from engine.training.devices import ranks

Rows = NDArray[np.int64]


class BatchIndices(NamedTuple):
    """Names the samples of one rank's part of a batch. A loader worker needs no more."""

    split: str
    epoch: int
    rows: Rows
    global_size: int = 0  # samples in the whole batch, over all ranks
    filler: bool = False  # a rank without samples still has to take part in the step
    repeats: Rows | None = None  # how often each row has come before in this pass


class Batch(NamedTuple):
    """Holds one rank's part of a batch, or a micro-batch of that."""

    inputs: Any
    targets: Any
    size: int  # the samples here
    global_size: int = 0  # these two are as in `BatchIndices`
    filler: bool = False
    is_on_device: bool = False  # it was gathered or augmented there
    rows: Rows | None = None  # its samples' indices in their data set, if that has any

    @classmethod
    def whole(cls, inputs: Any, targets: Any = None) -> "Batch":
        """Build a Batch from bare inputs and targets."""
        size = nested.sample_count((inputs, targets))
        return cls(inputs, targets, size, size)

    def on(self, device: torch.device) -> tuple[Any, Any]:
        """Return the inputs and targets for one pass. On a GPU, that may change them in place."""
        if type(self.inputs) is type(self.targets) is torch.Tensor and not self.is_on_device:
            is_async = device.type == "cuda"  # The usual batch needs no walk through containers.
            return self.inputs.to(device, None, is_async), self.targets.to(device, None, is_async)
        pair: tuple[Any, Any] = nested.to_device(self[:2], device, clone=self.is_on_device)
        return pair

    def can_be_cut(self, sample_lists: Collection[Any] = ()) -> bool:
        """Tell whether all of its parts have a row for each sample, or are lists of samples."""
        return all(nested.has_rows(part, self.size, sample_lists) for part in self[:2])

    def split(
        self, limit: int, smallest: int = 1, sample_lists: Collection[Any] = ()
    ) -> list["Batch"]:
        """Cut it into near-equal parts of at most `limit` samples, as far as it can be cut."""
        count = min(-(-self.size // limit), self.size // smallest)
        if count <= 1 or not self.can_be_cut(sample_lists):
            return [self]
        edges = [self.size * index // count for index in range(count + 1)]
        return [
            Batch._make([*nested.take(self[:2], slice(a, b), sample_lists), b - a, *self[3:]])
            for a, b in itertools.pairwise(edges)
        ]


def batch_starts(samples: int, loader: Loader) -> range:
    """Return where training batches start. A last sample joins the one before, for BatchNorm."""
    size = loader.batch_size
    if loader.drop_last and samples < size:
        raise InputError(
            f"loader.drop_last leaves nothing of {samples} samples. Lower loader.batch_size."
        )
    is_lone = size > 1 and samples > 1 and samples % size == 1
    return range(0, samples - (samples % size if loader.drop_last else is_lone), size)


def own_part(size: int, batch_size: int) -> tuple[slice, bool]:
    """Return this rank's part of `size` samples, and whether it is only a filler."""
    rank, count = ranks.rank(), ranks.world_size()
    parts = max(1, min(count, size // (2 if batch_size >= 2 * count else 1)))
    part = rank if rank < parts else 0
    return slice(size * part // parts, size * (part + 1) // parts), rank >= parts


class Batches(Sequence[BatchIndices]):
    """Makes each batch's indices when they are asked for. A list of millions takes seconds."""

    def __init__(self, make: Callable[[int], BatchIndices], starts: range) -> None:
        self.make, self.starts = make, starts

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[BatchIndices]:
        return map(self.make, self.starts)

    def __getitem__(self, index: Any) -> Any:
        starts = self.starts[index]
        return Batches(self.make, starts) if isinstance(starts, range) else self.make(starts)


def training_order(config: Config, samples: int, epoch: int, order: Rows | None = None) -> Batches:
    """Return this rank's part of each batch of a pass, in the task's `order` or else shuffled."""
    repeats, batch_size = None, config.loader.batch_size
    if order is None:
        generator = torch.Generator().manual_seed(derive(config.seed, "order", epoch))
        order = torch.randperm(samples, generator=generator).numpy()
    elif np.bincount(order).max() > 1:  # a sample that comes twice must be augmented anew
        by_row, repeats = order.argsort(kind="stable"), np.empty_like(order)
        repeats[by_row] = np.arange(len(order)) - order[by_row].searchsorted(order[by_row])
    starts = batch_starts(len(order), config.loader)
    used = starts.stop if config.loader.drop_last else len(order)
    last, full = starts[-1], own_part(batch_size, batch_size)

    def batch(start: int) -> BatchIndices:
        end = used if start == last else start + batch_size
        part, filler = own_part(end - start, batch_size) if start == last else full
        again = None if repeats is None else repeats[start:end][part]
        return BatchIndices("train", epoch, order[start:end][part], end - start, filler, again)

    return Batches(batch, starts)


def evaluation_order(config: Config, samples: int, split: str, cuts_batches: bool) -> Batches:
    """Return this rank's batches of a split. No sample is repeated to even the ranks out."""
    loader, rank, count = config.loader, ranks.rank(), ranks.world_size()
    size = loader.eval_batch_size or loader.batch_size
    if not cuts_batches:  # The ranks take turns, so that the batches are those of one device.
        starts = range(rank * size, samples, count * size)
    else:
        size, (each, more) = max(1, size // count), divmod(samples, count)
        first, end = (each * n + min(n, more) for n in (rank, rank + 1))
        starts = range(first, end, size)
    return Batches(
        lambda start: BatchIndices(split, 0, np.arange(start, min(start + size, starts.stop))),
        starts,
    )
