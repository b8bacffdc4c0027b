"""Reading batches: from the GPU's copy, in this process, or through a pool of workers."""

import contextlib
import itertools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch

from engine.errors import RunError, listed
from engine.hardware import budget
from engine.task import nested
from engine.task.base import defines
from engine.training.checkpoints import checksums
from engine.training.data.batch import Batch, BatchIndices
from engine.training.data.datasets import Datasets
from engine.training.data.gpu_cache import GpuCache
from engine.training.data.pool import Pool, ReadCost, Request, pinnable
from engine.training.data.streams import Reader
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)

RESTARTS = 3  # If the task changes in so many steps in a row, new workers do not pay.
_NOTHING = contextlib.nullcontext()
ProgressAt = Callable[[int], tuple[int, int]]  # from a batch's number to its step and epoch


class Loader:
    """Reads batches. `workers` may change between two of them, since no batch depends on it."""

    def __init__(self, datasets: Datasets, workers: int, device: torch.device) -> None:
        self.datasets, self.workers, task = datasets, workers, datasets.task
        self.spare = 0  # a worker count whose pool stays alive while another is tried
        self.last_cost: ReadCost | None = None
        self.gpu_cache = GpuCache({}, device)  # Training gives it tables.
        self.cuts_eval_batches = bool(task.splittable)  # among the ranks
        self._pinned = device.type == "cuda"
        self._pools: dict[int, Pool] = {}  # by their worker counts
        self._stream_pool: Pool | None = None
        self._has_step_hooks = defines(task, "after_step") or defines(task, "train_step")
        self._changes = 0  # how often the task has left the workers' copies behind
        self._restless_steps = 0  # in a row, in which it has done so

    def __enter__(self) -> Self:
        return self

    def load(
        self, order: Sequence[BatchIndices], progress_at: ProgressAt | None = None
    ) -> Iterator[Batch]:
        """Yield the batches in order. Without `progress_at`, the run stands still meanwhile."""
        done = 0
        while done < len(order):
            conditions = self.workers, self._changes, bool(self.gpu_cache.copies)
            self._close_pools(but={self.workers, self.spare})
            if self.gpu_cache.copies and order[done].split in self.gpu_cache.copies:
                batches = self.gpu_cache.read(order[done:])
            elif self.workers and self._restless_steps < RESTARTS:
                batches = self._through_workers(order, done, progress_at)
            else:
                batches = map(self.datasets.__getitem__, order[done:])
                batches = map(_pinned, batches) if self._pinned else batches
            for batch in batches:
                yield batch
                done += 1
                if conditions != (self.workers, self._changes, bool(self.gpu_cache.copies)):
                    break

    def _through_workers(
        self, order: Sequence[BatchIndices], first: int, progress_at: ProgressAt | None
    ) -> Iterator[Batch]:
        run = self.datasets.task.run
        assert isinstance(run, TrainingRun)
        times = itertools.repeat((run.step, run.epoch))
        later = map(progress_at, itertools.count(first)) if progress_at else times
        if self.workers not in self._pools:
            self._pools[self.workers] = Pool(self.datasets, self.workers, self._pinned)
        pool = self._pools[self.workers]
        pool.start(Request(each, *when) for each, when in zip(order[first:], later, strict=False))
        for _ in range(first, len(order)):
            batch, self.last_cost, uses_total_steps = pool.next()
            run.progress.uses_total_steps |= uses_total_steps
            yield batch

    def stream(self, reader: Reader, workers: int) -> Iterator[tuple[Batch | None, Any]]:
        """Yield what a reader gives in its next pass, here or through workers of its own."""
        if not workers:
            for batch, origin in reader:
                yield _pinned(batch) if self._pinned else batch, origin
            return
        self._stream_pool = self._stream_pool or Pool(reader, workers, self._pinned)
        self._stream_pool.start()
        with contextlib.suppress(StopIteration):
            while True:
                batch, origin = self._stream_pool.next()
                yield batch, origin

    @contextlib.contextmanager
    def during_hook(self) -> Iterator[None]:
        """Let the block change the task or its data. Later batches then see what it has done."""
        self.gpu_cache.drop()
        before = self.datasets.versions(checksums.THOROUGH)
        yield
        self._follow_changes(before, checksums.THOROUGH)

    def during_step(self) -> contextlib.AbstractContextManager[None]:
        """Do the same around a step, if the task has a hook there."""
        return self._during_step() if self._has_step_hooks else _NOTHING

    @contextlib.contextmanager
    def _during_step(self) -> Iterator[None]:
        before = self.datasets.versions(checksums.QUICK)
        yield
        changed = self._follow_changes(before, checksums.QUICK)
        if self._restless_steps < RESTARTS:
            self._restless_steps = self._restless_steps + 1 if changed else 0
            if self._restless_steps == RESTARTS and self.workers:
                log.warning(
                    f"{listed(changed)} changes in every step, which a worker would miss, so the "
                    "loader goes on without. Keep it in a buffer of the model, or use run.step."
                )

    def _follow_changes(self, before: dict[checksums.Key, object], places: int) -> list[str]:
        """End the workers whose copy of the task is now out of date, and return the reason."""
        changed = self.datasets.note_changes(before, places)
        if changed and self._pools:
            self._changes += 1
            self._close_pools(but=set())
        return [".".join(key) for key in changed]

    def _close_pools(self, but: set[int]) -> None:
        for workers in self._pools.keys() - but:
            self._pools.pop(workers).close()

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        had_workers = bool(self._pools or self._stream_pool)
        if had_workers:
            traceback.clear_frames(trace)  # They may hold torch's iterator, and so its workers.
        self._close_pools(but=set())
        if self._stream_pool:
            self._stream_pool.close()
        if had_workers and isinstance(error, RuntimeError) and (advice := _advice(str(error))):
            raise RunError(f"{str(error).strip().splitlines()[-1]}\n{advice}") from None


def _pinned(batch: Any) -> Any:
    def pin(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            return leaf
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf

    return nested.map_leaves(pin, pinnable(batch))


def _advice(message: str) -> str:
    if any(sign in message for sign in ("shared memory", "</torch_", "Bus error")):
        return (
            f"Shared memory ran out ({budget.free_shm_mb():,} MiB of /dev/shm are free). Enlarge "
            "it (Docker: --shm-size), or resume with a lower loader.num_workers; 0 needs none."
        )
    if message.startswith("DataLoader worker"):
        return (
            "A loader worker died. If it was killed, RAM probably ran out: resume with a lower "
            "loader.num_workers. With 0, an error in the data set shows directly."
        )
    return ""
