"""Calling `augment` on the GPU, for a task that sets `augment_on_device`.

It runs there whether or not the data is kept there, since the CPU would round differently.
"""

import copy
import logging

import torch

from engine.task import nested
from engine.task.base import defines
from engine.training.data.batch import Batch, BatchIndices
from engine.training.data.datasets import Datasets
from engine.training.data.gpu_cache import GpuCache
from engine.training.devices.memory import is_oom
from engine.training.devices.precision import tf32
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)


def augments_on(device: torch.device, datasets: Datasets) -> bool:
    """Tell whether the task's `augment` is to get its batches on this device, not the CPU."""
    task = datasets.task
    if device.type != "cuda" or not datasets.augments or defines(task, "loss_count"):
        return False
    # An override of `augment` was perhaps written for the CPU, so it must say so by itself.
    owner = next(each for each in (task, *type(task).__mro__) if "augment" in vars(each))
    is_allowed = vars(owner).get("augment_on_device") is True and task.augment_on_device
    return is_allowed and "train" in datasets.splits.keys() - datasets.streams


def without_augment(datasets: Datasets) -> Datasets:
    """Return the same data sets, for a loader that leaves its batches as they were collated."""
    plain = copy.copy(datasets)
    plain.augments = False
    return plain


class DeviceAugmenter:
    """Augments batches on the device, and makes room if memory runs out."""

    def __init__(self, datasets: Datasets, gpu_cache: GpuCache, run: TrainingRun) -> None:
        self.datasets, self.gpu_cache, self.run, self.has_warned = datasets, gpu_cache, run, False

    def augment(self, indices: BatchIndices, batch: Batch) -> Batch:
        """Return the augmented batch. If the device has no room even so, the CPU does the work."""
        device = self.gpu_cache.device
        try:
            with tf32(False):  # it would blur a sampling grid
                pair = nested.to_device(batch[:2], device)
                inputs, targets = self.datasets.augmented(pair, indices, device.type)
            return batch._replace(inputs=inputs, targets=targets, is_on_device=True)
        except RuntimeError as error:
            if not is_oom(error):
                raise
        # The batch is read again, since the attempt may have changed it in place.
        if self.gpu_cache.release():
            return self.augment(indices, without_augment(self.datasets)[indices])
        if not self.has_warned:
            self.has_warned = True
            log.warning(
                "Out of memory in augment(), so such batches are augmented on the CPU. That may "
                "give other values, so the run cannot be repeated exactly. Lower "
                "loader.batch_size, and raise train.accumulate."
            )
            if self.run.notes:
                self.run.notes.update(exact=False)
        return self.datasets[indices]
