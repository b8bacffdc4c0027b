"""What evaluation adds up over a split: the losses, and all that the task has measured."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import InputError
from engine.task import nested
from engine.training.devices import ranks

CPU = torch.device("cpu")
LossSums = dict[str, tuple[float, float]]  # for each name, the sum of mean * count, and of count


def kept(measured: Mapping[str, Any], task_name: str) -> dict[str, Any]:
    """Return a batch's values as tensors and lists on the CPU, or refuse them."""
    values: dict[str, Any] = {}
    for name, each in measured.items():
        if isinstance(each, np.ndarray) and each.ndim:
            each = torch.tensor(each.copy()) if each.dtype.kind in "biuf" else each.tolist()
        if isinstance(each, list | tuple):  # A view would keep all of its batch's memory.
            values[name] = nested.to_device(list(each), CPU, clone=True)
        elif isinstance(each, Tensor) and each.dim():
            values[name] = each.cpu()
        else:
            raise InputError(
                f"tasks/{task_name}: measure() must give a tensor or a list with a value for each "
                f"sample, and {name} is neither. Leave the mean to summarize()."
            )
    return values


class Sums:
    """Adds up a split's batches."""

    def __init__(self, task_name: str) -> None:
        self.task_name, self.losses = task_name, LossSums()
        self.chunks = defaultdict[str, list[Any]](list)
        # For each name and batch, these hold the batch's first sample and the number of values.
        self.spans = defaultdict[str, list[tuple[int, int]]](list)

    def add(self, first: int, losses: LossSums, measured: Mapping[str, Any]) -> None:
        """Add the batch that begins at sample `first`, or one of its micro-batches."""
        for name, (total, count) in losses.items():
            before, counted = self.losses.get(name, (0.0, 0.0))
            self.losses[name] = (before + total, counted + count)
        for name, values in measured.items():
            chunks = self.chunks[name]
            if chunks and _form(chunks[0])[1:] != _form(values)[1:]:
                raise InputError(
                    f"tasks/{self.task_name}: measure() gave {name} in different lengths, as "
                    f"{_form(chunks[0])} and {_form(values)}. Give a list with a tensor for each "
                    "sample, or a flat tensor without the padding, such as right[targets != -100]."
                )
            chunks.append(values)
            self.spans[name].append((first, len(values)))
            # Thousands of small tensors between large, freed ones would fragment the heap.
            while len(chunks) > 1 and len(chunks[-2]) <= len(chunks[-1]):
                chunks[-2:] = [_joined(chunks[-2:])]

    def values(self) -> dict[str, Any]:
        """Return one tensor or list for each name that was measured."""
        return {name: _joined(chunks) for name, chunks in self.chunks.items()}

    def of_all_ranks(self) -> "Sums":
        """Return the sums of the whole split, with its values in the order of its samples."""
        if ranks.world_size() == 1:
            return self
        whole, batches = Sums(self.task_name), []
        for losses, values, spans in ranks.gather((self.losses, self.values(), self.spans)):
            whole.add(0, losses, {})
            for name, each in values.items():
                end = 0
                for first, length in spans[name]:
                    end += length
                    batches.append((first, {name: each[end - length : end]}))
        for first, measured in sorted(batches, key=itemgetter(0)):
            whole.add(first, {}, measured)
        return whole


def _form(values: Any) -> list[int]:
    return list(values.shape) if isinstance(values, Tensor) else [len(values)]


def _joined(chunks: list[Any]) -> Any:
    return torch.cat(chunks) if isinstance(chunks[0], Tensor) else [*itertools.chain(*chunks)]
