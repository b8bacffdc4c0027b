"""Cutting batches into micro-batches, and what becomes of that when memory runs out.

Cutting changes a loss in which the samples interact, and it changes BatchNorm. So the engine cuts
unasked only where the task is `splittable` and no layer is using its batch's statistics.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from engine.errors import OutOfMemory, RetryWithLessMemory
from engine.storage import files
from engine.task import nested
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints.checksums import modules_of
from engine.training.data.batch import Batch
from engine.training.data.datasets import Datasets
from engine.training.data.gpu_cache import GpuCache
from engine.training.devices import memory, ranks

log = logging.getLogger(__name__)
T = TypeVar("T")

FILE, FORMAT_VERSION = "out_of_memory.json", 1  # One attempt leaves it for the next.
_PER_SAMPLE = nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d
_KEY = "hardware.micro_batch"
UNCUT = "this batch cannot be cut, since some part of it has no row for each sample"


class MicroBatches:
    """Knows how many samples go through the model at a time. A size of None is a whole batch."""

    def __init__(
        self,
        task: SupervisedHooks,
        model: nn.Module,
        cache: GpuCache | None,
        datasets: Datasets | None = None,
    ) -> None:
        self.task, self.model, self.cache, self.datasets = task, model, cache, datasets
        self.asked = task.config.hardware.micro_batch
        self.reduced: int | None = None  # the size since memory has run out
        modules = nn.ModuleList([model, *modules_of(task).values()]).modules()
        # Scripted and third-party BatchNorm layers have other classes, but the same buffers.
        norms = [module for module in modules if hasattr(module, "running_mean")]
        # Each detection library has a FrozenBatchNorm of its own, which ignores the training mode.
        norms = [norm for norm in norms if "FrozenBatchNorm" not in type(norm).__name__]
        self.norms = [norm for norm in norms if not isinstance(norm, _PER_SAMPLE)]

    def uses_batch_statistics(self) -> bool:
        """Tell whether a norm layer's output now depends on the other samples of the batch."""
        return any(norm.training or norm.running_mean is None for norm in self.norms)

    def may_cut_unasked(self) -> bool:
        """Tell whether a smaller size would give the same result."""
        return bool(self.task.splittable) and not self.uses_batch_statistics()

    def _cut(self, batches: Sequence[Batch], size: int | None) -> Sequence[Batch]:
        if size is None or self.task.splittable is False:
            return batches
        smallest = 2 if self.uses_batch_statistics() else 1
        parts = []
        for batch in batches:
            is_cut = batch.size > size and self.can_be_cut(batch)
            parts += batch.split(size, smallest, self.sample_lists(batch)) if is_cut else [batch]
        return parts

    def can_be_cut(self, batch: Batch) -> bool:
        """Tell whether it is known where each of the batch's samples lies."""
        if self.datasets and not self.datasets.source:
            return batch.can_be_cut(self.sample_lists(batch))
        # The task has made this batch itself, and a list's items may be samples or fields.
        return batch.can_be_cut() and not nested.holds_lists(batch[:2])

    def sample_lists(self, batch: Batch) -> list[Any]:
        """Return the batch's lists and tuples that have an item for each sample."""
        found = nested.lists_of(batch[:2], batch.size)
        places = self.datasets.sample_lists if self.datasets and found else ()
        return [each for place, each in found.items() if place in places]

    def _halve(self, failed: Sequence[Batch], error: BaseException, key: str, least: int) -> str:
        """Halve the size and say so, or else raise. `key` is the one that sets the batch size."""
        largest = max(failed, key=lambda batch: batch.size)
        half = max(least, (largest.size + 1) // 2)
        if any(batch.size == largest.size for batch in self._cut(failed, half)):
            message = memory.explain(error, f"with {largest.size} sample(s) at a time")
            raise OutOfMemory(f"{message}\n{self._advice(largest, key)}".rstrip()) from None
        self.reduced = half
        return f"Out of memory at {largest.size} samples, so now {half} at a time"

    def _advice(self, batch: Batch, key: str) -> str:
        size = batch.size
        if size < (4 if self.uses_batch_statistics() else 2):  # BatchNorm needs two in each half.
            return ""
        if not self.can_be_cut(batch):
            return f"Lower {key}: {UNCUT}."
        if self.task.splittable is False:
            return f"The task has splittable = False, which rules out {_KEY}. Lower {key}."
        if self.uses_batch_statistics():
            return (
                "Cutting the batch would change BatchNorm's statistics, so even a splittable task "
                f"is cut only on request. To accept that, resume with {_KEY}={(size + 1) // 2}. "
                f"Or lower {key}."
            )
        return (
            "If no sample's loss depends on the rest of its batch, set splittable = True in the "
            f"task, or resume with {_KEY}={(size + 1) // 2}. Otherwise, lower {key}."
        )


class TrainingBatches(MicroBatches):
    """Cuts a step's batches. A step that runs out of memory ends the attempt.

    Such a step has changed buffers and attributes, and the other ranks are waiting for it. Going
    back to last.pt undoes all of that.
    """

    def size(self) -> int | None:
        """Return the size that holds now."""
        if self.reduced and self.may_cut_unasked():
            return self.reduced
        return None if self.asked == "auto" else self.asked

    def cut(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Return a step's micro-batches."""
        return self._cut(batches, self.size())

    def end_attempt(self, batches: Sequence[Batch], error: BaseException, run_dir: Path) -> None:
        """Write down how the next attempt can use less memory, and raise."""
        if self.cache and self.cache.release():
            change = "Out of memory, so the data now stays in RAM."
        else:
            failed = self.cut(batches)
            least = 1 if self.may_cut_unasked() else max(batch.size for batch in failed)
            change = self._halve(failed, error, "loader.batch_size", least)
            change += ", accumulated: the effective batch is the same."
        limits = {"micro_batch": self.reduced, "micro_batch_asked": self.asked}
        limits["gpu_cache"] = bool(self.cache and self.cache.tables)
        files.write_record(run_dir / FILE, {"format_version": FORMAT_VERSION} | limits)
        raise RetryWithLessMemory(f"{change} The run goes back to its last checkpoint.") from None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a saved size, unless `hardware.micro_batch` has been changed since."""
        if state["micro_batch_asked"] == self.asked:
            self.reduced = state["micro_batch"]

    def follow_last_attempt(self, run_dir: Path) -> None:
        """Do as `end_attempt` has written, if it has. All ranks call this together."""
        limits = ranks.gather(files.read_record(run_dir / FILE, FORMAT_VERSION))[0]
        if limits:
            self.load_state_dict(limits)
            if self.cache and not limits["gpu_cache"]:
                self.cache.release()


class InferenceBatches(MicroBatches):
    """Cuts the batches of evaluation and prediction, whose passes can simply be repeated."""

    retries = True

    def run(self, work: Callable[[Sequence[Batch]], T], batch: Batch) -> T:
        """Call `work` with the whole batch, or with micro-batches once memory has run out."""
        while True:
            micro_batches = self._cut([batch], self.reduced)
            try:
                return work(micro_batches)
            except (RuntimeError, MemoryError) as error:
                if not memory.is_oom(error):
                    raise
                if not self.retries:
                    message = memory.explain(error, "in evaluation")
                    raise OutOfMemory(f"{message}\nLower loader.eval_batch_size.") from None
                if not (self.cache and self.cache.release()):
                    least = batch.size if self.asked == "auto" else self.asked
                    least = 1 if self.may_cut_unasked() else least
                    change = self._halve(micro_batches, error, "loader.eval_batch_size", least)
                    log.warning(f"{change} in evaluation.")
            memory.free_unused()
