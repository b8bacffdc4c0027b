"""Noticing that a run is given other data than it was trained on, wherever that data now lies."""

import dataclasses
import logging
import math
import operator
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import InputError
from engine.training.data import contents
from engine.training.data.batch import Batch, BatchIndices
from engine.training.data.datasets import Datasets
from engine.training.devices import ranks

log = logging.getLogger(__name__)

SAMPLES = 8  # from each split that is not in memory
ROWS_IN_MEMORY = 4096
_INSIDE = " (inside objects)"

Sums = list[int | float]
Fingerprint = dict[str, Sums]


class OtherData(InputError):
    """Says that the data is not what a run began with. Its argument is the parts that differ."""

    def __str__(self) -> str:
        return (
            f"This is other data than the run was trained on. It differs in {self.args[0]}.\n"
            "Set data.path to where that data is now. Other data needs a new run or a branch."
        )


def recognise(datasets: Datasets, earlier: Fingerprint) -> Fingerprint:
    """Return the data's fingerprint, unless it is other data than an `earlier` one describes."""
    refuse_other_data(now := datasets.without_trace(lambda: _fingerprint(datasets)), earlier)
    return now


def warn_of_other_data(split: str) -> None:
    """Say that a score is not of the run's own data."""
    log.warning(
        f"This is other data than the run was trained on, and the score is of its {split} split. "
        "It is honest only if the run has trained on none of those samples."
    )


def refuse_other_names(info: Mapping[str, Any], trained_with: Mapping[str, Any]) -> None:
    """Refuse other data that numbers its classes or tokens differently, by the texts in `info`."""

    def texts(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [text for pair in value.items() for text in texts(pair)]
        if isinstance(value, list | tuple):
            return [text for item in value for text in texts(item)]
        is_name = isinstance(value, str) and not re.fullmatch("[0-9a-f]{8,}", value)  # a checksum
        return [value] if is_name else []

    if other := [key for key in trained_with if texts(info.get(key)) != texts(trained_with[key])]:
        raise InputError(
            f"This data gives the task other {', '.join(other)} than the model has learned, so its "
            "numbers would mean something else. Give it the same ones, or use predict.py."
        )


def refuse_other_checksum(now: str | None, then: str | None) -> None:
    """Compare two results of `Task.prepare` as fingerprints."""
    if now and then:
        part = "the task's checksum"
        refuse_other_data({part: list(now.encode())}, {part: list(then.encode())})


def _fingerprint(datasets: Datasets) -> Fingerprint:
    # This comes first, since reading a sample may fill a cache or open a file.
    whole = contents.parts_of(
        {k: v for k, v in datasets.splits.items() if k not in datasets.streams}
    )
    parts = sums_of("info", datasets.task.info)
    for split in datasets.streams if ranks.rank() == 0 else ():
        # Only the first sample of the first rank is the same however a stream divides itself.
        first, second = (sums_of_batch(split, datasets.head(split, 1, epoch)) for epoch in (0, 1))
        parts |= {name: sums for name, sums in first.items() if sums == second.get(name)}
    for split in [split for split in datasets.splits if split not in datasets.streams]:
        size, in_memory = datasets.size(split), split in datasets.in_memory
        count = min(size, ROWS_IN_MEMORY if in_memory else SAMPLES)
        groups = np.array_split(np.linspace(0, size - 1, count, dtype="i8"), min(count, SAMPLES))
        first = second = _sample(datasets, split, groups, epoch=0)
        if split == "train" and not in_memory:  # what a data set augments differs between reads
            second = _sample(datasets, split, groups, epoch=1)
        parts |= {name: sums for name, sums in first.items() if sums == second.get(name)}
        parts[f"{split} size"] = [size]
    return parts | whole


def differing(now: Fingerprint, then: Fingerprint) -> list[str]:
    """Return the parts that both fingerprints have, and in which they differ."""
    return [part for part in then if part in now and not _same(part, now[part], then[part])]


def has_other_times(now: Fingerprint, then: Fingerprint) -> bool:
    """Tell whether files that are too large to read seem to have been copied, or all rewritten."""
    return any(k.endswith(contents.TIMES) and now.get(k, v) != v for k, v in then.items())


def refuse_other_data(now: Fingerprint, then: Fingerprint) -> None:
    """Raise if the parts that both fingerprints have differ. A changed test set only warns."""
    if trained_on := [part for part in differing(now, then) if not part.startswith("test")]:
        what = ", ".join(dict.fromkeys(part.partition(" (")[0] for part in trained_on))
        raise OtherData(what.replace("info", "the task's info (such as classes or files)"))
    if differing(now, then):  # no weight depends on it
        log.warning("The test set is other data than it was, so its metrics will not compare.")


def _sample(datasets: Datasets, split: str, groups: list[Any], epoch: int) -> Fingerprint:
    batches = [datasets.read(BatchIndices(split, epoch, rows)) for rows in groups]
    inputs, targets = zip(*batches, strict=True)
    return sums_of(f"{split} inputs", inputs) | sums_of(f"{split} targets", targets)


def sums_of_batch(name: str, batch: Batch | None) -> Fingerprint:
    """Sum up a batch's inputs and its targets, each by itself."""
    parts = {} if batch is None else {"inputs": batch.inputs, "targets": batch.targets}
    return {
        k: v for part, data in parts.items() for k, v in sums_of(f"{name} {part}", data).items()
    }


def sums_of(name: str, data: Any) -> Fingerprint:
    """Sum up `data`. What lies inside objects is a part of its own."""
    plain = list(_leaves(data))
    inside = [found for leaf in plain for found in _inside(leaf)]
    return {name: _sums(plain)} | ({f"{name}{_INSIDE}": _sums(inside)} if inside else {})


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _leaves(item)
    else:
        yield data


def _inside(value: Any, depth: int = 3) -> Iterator[Any]:
    """Yield the data in an array, a sparse tensor, a mapping, a dataclass or any other object."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value).flat[:: np.size(value) // 100_000 + 1]
        if array.dtype.kind in "biuf":
            yield torch.tensor(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
        else:
            yield from array.tolist()
    elif isinstance(value, Tensor):
        if value.is_nested:
            yield from value.unbind()
        elif value.layout != torch.strided:
            entries = value.to_sparse_coo().coalesce()
            yield from (entries.indices(), entries.values())
    elif isinstance(value, bytes):
        yield zlib.crc32(value)
    elif depth and not isinstance(value, int | float | str | type):
        if is_record := isinstance(value, Mapping) or hasattr(value, "to_dict"):  # as PyG's Data
            fields = dict(value) if isinstance(value, Mapping) else value.to_dict()
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            fields = {name: getattr(value, name, None) for name in names}
        # The plain attributes of an unknown object may be its address or the time, and not data.
        is_record = is_record or dataclasses.is_dataclass(value)
        for leaf in _leaves([fields[name] for name in sorted(fields, key=str)]):
            yield from [leaf] if is_record or isinstance(leaf, Tensor) else []
            yield from _inside(leaf, depth - 1)


def _same(part: str, now: Sums, then: Sums) -> bool:
    """Compare sums. Floats get some slack, since another machine may round them differently."""
    if part.endswith(contents.FLOATS):  # a random projection of the values, and their norm
        return abs(now[0] - then[0]) <= 2e-6 * then[1] and math.isclose(
            now[1], then[1], rel_tol=1e-6
        )
    if part.endswith(contents.TIMES):
        return now == then or all(map(operator.ne, now, then))  # A copy has all times new.
    return len(now) == len(then) and all(
        a == b if isinstance(a, int) else math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-9)
        for a, b in zip(now, then, strict=True)
    )


def _sums(leaves: list[Any]) -> Sums:
    """Return a checksum of all that is exact, then two sums for each tensor that is not."""
    checksum, sums = 0, []
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            values = leaf.detach().real.flatten()[:: leaf.numel() // 100_000 + 1].cpu()
            if values.dtype == torch.int64:  # labels and tokens are the same on every machine
                checksum = zlib.crc32(values.numpy().tobytes(), checksum)
                continue
            values = values.double().nan_to_num(0, 0, 0)
            weights = torch.linspace(1, 2, len(values), dtype=torch.float64)  # so that order counts
            sums += [float(part @ weights) for part in (values.clamp(min=0), values.clamp(max=0))]
        elif isinstance(leaf, float):
            sums.append(leaf if math.isfinite(leaf) else 0.0)
        elif isinstance(leaf, int | str):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    return [checksum, *sums]
