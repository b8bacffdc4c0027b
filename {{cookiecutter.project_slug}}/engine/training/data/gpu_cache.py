"""Keeping in-memory data on the GPU, so that a batch is gathered there and needs no upload.

The task's own tensors stay as they are, and give the same batches. So the copies can be given up
at any moment, and no result depends on them.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.hardware.budget import MB
from engine.task import nested
from engine.task.base import defines
from engine.training.data.batch import Batch, BatchIndices
from engine.training.data.datasets import Datasets, Table, as_table
from engine.training.devices.memory import is_oom

log = logging.getLogger(__name__)

SHARE = 0.25  # of the memory that is free beside a step; the rest is for other people and trials
BATCHES_PER_UPLOAD = 256  # whose row numbers travel together


class GpuCache:
    """Holds the device's copies of some splits' tables."""

    def __init__(self, tables: dict[str, Table], device: torch.device) -> None:
        self.tables, self.device = tables, device
        self.copies: dict[str, list[Tensor]] = {}
        self.versions: dict[str, list[int]] = {}  # of the task's tensors, when they were copied
        self.has_fitted = False

    def upload(self) -> None:
        """Copy the tables to the device, unless they are there already or do not fit."""
        if self.copies or not self.tables:
            return
        tensors = {_place(each): each for table in self.tables.values() for each in table.tensors}
        size = sum(each.nbytes for each in tensors.values())
        if not self.has_fitted and size > SHARE * torch.cuda.mem_get_info(self.device)[0]:
            self._give_up(f"its {size / MB:,.0f} MiB would take too much of the free GPU memory")
            return
        try:
            copies = {place: each.to(self.device) for place, each in tensors.items()}
        except RuntimeError as error:
            if not is_oom(error):
                raise
            self._give_up("GPU memory is short")
            return
        for split, table in self.tables.items():
            self.copies[split] = [copies[_place(each)] for each in table.tensors]
            self.versions[split] = _versions(table)
        if not self.has_fitted:
            log.info(f"The data is kept on the GPU: {size / MB:,.1f} MiB.")
        self.has_fitted = True

    def drop(self) -> None:
        """Free the copies until the next `upload`, since the task may now change its data."""
        self.copies = {}

    def release(self) -> bool:
        """Free the copies for good, as memory has run out. Tell whether there were any."""
        if had_copies := bool(self.copies):
            self._give_up("GPU memory is short")
        self.tables = {}
        return had_copies

    def _give_up(self, why: str) -> None:
        self.tables, self.copies = {}, {}
        log.info(f"The data is read from RAM, since {why}.")

    def read(self, order: Sequence[BatchIndices]) -> Iterator[Batch]:
        """Yield the first batches of `order`. It may end early, if the copies are given up."""
        some = list(order[:BATCHES_PER_UPLOAD])
        table = self.tables[split := some[0].split]
        rows = torch.from_numpy(table.rows_for(np.concatenate([each.rows for each in some])))
        try:
            index = nested.to_device(rows.pin_memory(), self.device)
            for each, own in zip(some, index.split([len(e.rows) for e in some]), strict=True):
                if _versions(table) != self.versions[split]:
                    self._give_up("the task changes it")
                    return
                inputs, targets = (copy.index_select(0, own) for copy in self.copies[split])
                yield Batch(
                    inputs, targets, len(own), each.global_size, each.filler, True, each.rows
                )
        except RuntimeError as error:
            if not is_oom(error):
                raise
            self.release()


def movable_tables(datasets: Datasets, device: torch.device) -> dict[str, Table]:
    """Return the tables of the splits that are read often, and that no hook needs on the CPU."""
    task, tables = datasets.task, {}
    # These hooks get their batch on the CPU, and `after_step` may change the data at any step.
    if device.type != "cuda" or any(
        defines(task, h) for h in ("collate", "loss_count", "after_step")
    ):
        return {}
    for split in ["val"] if datasets.augments else ["train", "val"]:
        dataset = datasets.splits.get(split)
        # A subclass may read its samples in another way, so this method is not inherited.
        offer = vars(type(dataset)).get("_as_tensor_dataset")
        table = as_table(offer(dataset)) if offer else datasets.in_memory.get(split)
        if table and all(map(_is_plain, table.tensors)):
            tables[split] = table
    return tables


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and not (tensor.requires_grad or tensor.is_quantized)


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Return what is equal for the tensors that several splits share."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _versions(table: Table) -> list[int]:
    """Return torch's counts of the writes to each tensor."""
    return [0 if each.is_inference() else each._version for each in table.tensors]
