"""What a stream does not declare, found by reading its first samples in other processes."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from engine.errors import InputError
from engine.process import forks
from engine.training.data import streams
from engine.training.data.datasets import Datasets
from engine.training.data.fingerprint import Fingerprint, differing, sums_of, sums_of_batch
from engine.training.devices import ranks

log = logging.getLogger(__name__)

SAMPLES = 8
LOSSY = "The stream's state_dict() lacks some of its state, such as a shuffle buffer"


def divides_among_ranks(datasets: Datasets, split: str) -> bool:
    """Tell whether the stream gives each rank other samples. If not, the engine divides them."""
    if ranks.world_size() == 1:
        return False
    if split not in datasets.divided:
        look = _Head(datasets, split).sums
        if (found := _differ(lambda: ranks.gather(datasets.without_trace(look)))) is None:
            raise InputError(
                f"The {split} stream gives other samples each time that it starts, so the engine "
                "cannot tell whether it divides itself among the ranks. Draw from the global "
                "generators of random, NumPy or torch, which are seeded, or from a seeded one."
            )
        datasets.divided[split] = found
        how = "The stream gives each rank other samples" if found else "The engine divides it"
        log.info(f"Every rank reads the {split} stream. {how}.")
    return datasets.divided[split]


def divides_among_workers(datasets: Datasets, workers: int) -> bool:
    """Tell whether the training stream is sure to give each loader worker other samples."""
    loader = DataLoader(_Head(datasets, "train"), None, num_workers=workers, collate_fn=dict)
    return bool(_differ(lambda: list(loader)))


class _Head(IterableDataset[Fingerprint]):
    def __init__(self, datasets: Datasets, split: str) -> None:
        self.datasets, self.split = datasets, split

    def sums(self) -> Fingerprint:
        return sums_of_batch("first", self.datasets.head(self.split, SAMPLES))

    def __iter__(self) -> Iterator[Fingerprint]:
        forks.unshare_files()
        yield self.sums()


def _differ(look: Callable[[], list[Fingerprint]]) -> bool | None:
    """Tell whether readers see other samples, or give None if unseeded noise hides that."""
    first, second = look(), look()
    pairs = list(zip(first, second, strict=True))
    steady = [part for part in first[0] if all(a.get(part) == b.get(part) for a, b in pairs)]
    if any(bool(a) != bool(first[0]) or any(a[k] != first[0][k] for k in steady) for a in first):
        return True
    return False if first == second else None


def sum_up(samples: list[Any]) -> Fingerprint:
    """Describe a few samples as the stream gave them."""
    return sums_of("samples", samples)


def try_states(reader: streams.Reader, workers: int) -> list[str]:
    """Load each worker's saved state in a fork, and say whether it "fits", "differs" or "fails"."""
    trial = _Continuing(reader)
    if workers:
        return list(DataLoader(trial, None, num_workers=workers, collate_fn=str))
    return forks.in_fork(lambda: list(trial), patient=True) or ["fits"]


class _Continuing(IterableDataset[str]):
    def __init__(self, reader: streams.Reader) -> None:
        self.reader = reader

    def __iter__(self) -> Iterator[str]:
        forks.unshare_files()
        place = self.reader.places.get(info.id if (info := get_worker_info()) else 0)
        if not (place and place.state_at):
            yield "fits"
            return
        count, then = place.following
        try:
            source = self.reader.samples_from(place._replace(used=place.state_at))
            now = list(itertools.islice(source, count or 1))
        except Exception:
            yield "fails"
        else:
            yield "differs" if len(now) != count or differing(sum_up(now), then) else "fits"


def why_not_exact(datasets: Datasets, is_first_pass: bool) -> str:
    """Resume the training stream in a fork, and say why it did not go on as it would have."""
    stream, position = datasets.splits["train"], (datasets.task.config.seed, "train", 0)

    def sums(source: Iterator[Any]) -> Fingerprint:
        chunk = list(itertools.islice(source, SAMPLES))
        return sums_of_batch("next", datasets.batch_of(chunk, "train") if chunk else None)

    def unbroken() -> tuple[streams.Place, Fingerprint, bool]:
        source, place = streams.samples(stream, position, streams.Place()), streams.Place(1)
        next(source, None)
        if streams.has_state(stream):
            return streams.Place(1, copy.deepcopy(stream.state_dict()), 1), sums(source), True
        following = sums(source)
        return place, following, following == sums(streams.samples(stream, position, place))

    if (found := forks.in_fork(unbroken, patient=True)) is None:
        return "The stream cannot be checked in a forked process"
    place, following, repeats = found
    resumed = forks.in_fork(lambda: sums(streams.samples(stream, position, place)), patient=True)
    if resumed == following and (repeats or is_first_pass):
        return ""
    if streams.has_state(stream):
        return LOSSY
    return "The stream has no state_dict(), and gives other samples when it is replayed"
