"""Reading an `IterableDataset` in batches, from any place in a pass."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, Subset, get_worker_info

from engine.config.sections import Config
from engine.training.data.batch import Batch, own_part
from engine.training.data.seeding import reseed
from engine.training.devices import ranks


class Place(NamedTuple):
    """Says how far one reader has come in a pass. To get there, it loads `state` and skips on."""

    used: int = 0  # samples that have gone into batches
    state: Any = None  # what the stream's `state_dict` gave
    state_at: int = 0  # after so many samples
    number: int = 0  # of the pass
    following: Any = None  # a fingerprint of the samples that came after the state


def has_state(stream: Any) -> bool:
    """Tell whether a stream can continue without being replayed."""
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def set_epoch(dataset: Any, epoch: int) -> None:
    """Pass the number of the pass to any data set that takes it."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset | ConcatDataset | ChainDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            set_epoch(inner, epoch)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Compute as a worker does, since the thread count changes how sums round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def samples(
    stream: Any, position: tuple[int, str, int], place: Place, reader: tuple[int, int] = (0, 0)
) -> Iterator[Any]:
    """Yield a pass's samples from a place on. `position` is the seed, the split and the pass.

    Each is read under its own seed. Readers that divide the stream share the first one, under
    which a stream shuffles its files, and then draw their own noise.
    """
    set_epoch(stream, position[2])
    if place.state is not None:
        stream.load_state_dict(copy.deepcopy(place.state))
    reseed(*position, place.state_at, *(reader if place.state_at else ()))
    for number, sample in enumerate(stream, place.state_at + 1):
        if number > place.used:
            yield sample
        reseed(*position, number, *reader)


def peek(stream: Any, position: tuple[int, str, int], count: int) -> list[Any]:
    """Return the first samples of a pass, and put a stream that has a state back as it was."""
    before = None
    with contextlib.suppress(AttributeError):  # it has none, or not before its first sample
        before = copy.deepcopy(stream.state_dict())
    first = list(itertools.islice(samples(stream, position, Place()), count))
    if before is not None and has_state(stream):
        stream.load_state_dict(before)
    return first


@dataclass
class Reader(IterableDataset[tuple[Batch | None, Any]]):
    """Yields a pass's batches, each with the worker that read it and that worker's `Place`.

    Each new iteration is the next pass. A loader worker has its own copy of the reader.
    """

    stream: Any
    config: Config
    split: str
    make_batch: Callable[..., Batch]  # of samples, their split and a position for `augment`
    is_divided: bool  # the stream itself gives each rank other samples
    number: int = 0  # of the pass
    places: dict[int, Place] = field(default_factory=dict)  # where each worker is to begin
    turn: int = 0  # the worker whose batch is the first
    sum_up: Callable[[list[Any]], Any] = len  # makes `Place.following`

    def __iter__(self) -> Iterator[tuple[Batch | None, Any]]:
        info, rank, count = get_worker_info(), ranks.rank(), ranks.world_size()
        worker = info.id if info else 0
        number, place, waits = self.number, self.places.get(worker, Place()), worker < self.turn
        self.number, self.places, self.turn = number + 1, {}, 0
        if waits:  # torch always begins with the first worker
            yield None, None
        loader, is_training = self.config.loader, self.split == "train"
        size = loader.batch_size if is_training else loader.eval_batch_size or loader.batch_size
        if is_training and self.is_divided:
            size = max(1, size * (rank + 1) // count - size * rank // count)
        if place.number < number:  # its state is that of a pass which it has to run out first
            for _ in self.samples_from(place) if place.state_at else ():
                pass
            place = Place(number=number)
        source = self.samples_from(place)
        for turn, (chunk, place) in enumerate(self._chunks(source, size, place)):  # noqa: B020
            part, filler = slice(None), False
            if is_training and not self.is_divided:
                part, filler = own_part(len(chunk), size)
            elif not self.is_divided and turn % count != rank:
                continue  # in evaluation, the ranks take turns
            batch = self.make_batch(chunk[part], self.split, number, place.used, worker, rank)
            yield batch._replace(global_size=len(chunk), filler=filler), (worker, place)

    def samples_from(self, place: Place) -> Iterator[Any]:
        """Yield this worker's samples, from a place to the end of its pass."""
        reader = (info.id if (info := get_worker_info()) else 0, ranks.rank() * self.is_divided)
        return samples(self.stream, (self.config.seed, self.split, place.number), place, reader)

    def _chunks(
        self, source: Iterator[Any], size: int, place: Place
    ) -> Iterator[tuple[Any, Place]]:
        """Yield lists of samples, each with the place after it."""
        ahead: list[Any] = []
        drops_last = self.split == "train" and self.config.loader.drop_last
        while True:
            with one_thread():
                chunk = ahead + list(itertools.islice(source, size - len(ahead)))
                takes_state = (
                    len(chunk) == size and self.split == "train" and has_state(self.stream)
                )
                state = copy.deepcopy(self.stream.state_dict()) if takes_state else None
                ahead = list(itertools.islice(source, min(size, 2)))
                if takes_state:
                    following = (len(ahead), self.sum_up(ahead))
                    place = Place(place.used, state, place.used + size, place.number, following)
            if len(ahead) == 1 < size and not drops_last:  # BatchNorm needs two in a batch.
                chunk, ahead = chunk + ahead, []
            if len(chunk) < (size if drops_last else 1):
                return
            yield chunk, (place := place._replace(used=place.used + len(chunk)))
