"""Noticing that a run is given other data than it was trained on, wherever that data now lies."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import InputError
from engine.training import nested
from engine.training.batches import Reader, Ticket

SAMPLES = 8  # from each split that is not in memory
ROWS_IN_MEMORY = 4096

Fingerprint = dict[str, list[int | float]]


def fingerprint(reader: Reader) -> Fingerprint:
    parts = {"what the task learnt from it, such as its classes": _sums(reader.task.info)}
    for split in reader.splits:
        size, in_memory = reader.size(split), split in reader.in_memory
        parts[f"the size of the {split} set"] = [size]
        # Training samples can be augmented by a generator that we cannot seed.
        if in_memory or split != "train":
            count = min(size, ROWS_IN_MEMORY if in_memory else SAMPLES)
            indices = np.linspace(0, size - 1, count).astype(np.int64)
            rows = np.array_split(indices, min(count, SAMPLES))
            parts[f"the {split} samples"] = _sums([reader.read(Ticket(split, 0, r)) for r in rows])
    return parts


def refuse_other_data(now: Fingerprint, then: Fingerprint) -> None:
    if differing := [part for part in then | now if not _same(now.get(part), then.get(part))]:
        raise InputError(
            f"This is other data than the run was trained on. These differ: {'; '.join(differing)}."
            "\nSet data.path to where that data is now. For new data, use predict.py or a new run."
        )


def _same(now: Any, then: Any) -> bool:
    """Floats get some slack: another machine may round or decode them a little differently."""
    if now is None or then is None or len(now) != len(then):
        return False
    return all(
        a == b if isinstance(a, int) else math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-9)
        for a, b in zip(now, then, strict=True)
    )


def _sums(data: Any) -> list[int | float]:
    sums: list[int | float] = [0]
    for leaf in nested.leaves(data):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            values = leaf.detach().real.flatten()[:: leaf.numel() // 100_000 + 1].cpu()
            if values.dtype == torch.int64:  # labels and tokens are the same on every machine
                sums[0] = zlib.crc32(values.numpy().tobytes(), int(sums[0]))
                continue
            values = values.double().nan_to_num(0, 0, 0)
            weights = torch.linspace(1, 2, len(values), dtype=torch.float64)  # so that order counts
            sums += [float(part @ weights) for part in (values.clamp(min=0), values.clamp(max=0))]
        elif isinstance(leaf, float):
            sums.append(leaf if math.isfinite(leaf) else 0.0)
        elif isinstance(leaf, int | str):
            sums[0] = zlib.crc32(ascii(leaf).encode(), int(sums[0]))
    return sums
