"""`loader.num_workers: auto`: enough workers to keep the model fed, by timing real steps.

No batch depends on the count, so the first steps of a run can each use another one.
"""

import contextlib
import json
import logging
import math
import os
import platform
import time
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from engine.config.project import PROJECT
from engine.errors import InputError, RunError
from engine.hardware import budget
from engine.process import trees
from engine.storage import files, scratch
from engine.training.data.datasets import Datasets
from engine.training.data.loader import Loader
from engine.training.data.pool import PREFETCH
from engine.training.data.worker_probes import UNPICKLABLE, why_no_workers
from engine.training.devices import choosing, ranks

log = logging.getLogger(__name__)

CANDIDATE_SECONDS, CANDIDATE_STEPS = 1.0, 48  # a count is timed until it reaches either
GAIN = 1.05  # a count replaces the best so far if it is this much faster
HANDOVER_SECONDS = 0.0005  # about what it costs to take a batch from a worker
MAX_WORKERS = 32
CACHE_SECONDS = 7 * 24 * 3600


class StepTime(NamedTuple):
    """Records where the time of one step went."""

    waited: float  # for its batches
    trained: float


class WorkerTuner:
    """Sets `loader.workers`. While `is_measuring`, it must be told the time of every step."""

    def __init__(self, loader: Loader, placement: choosing.Placement, steps_per_epoch: int) -> None:
        self.loader, self.cores, self.steps_per_epoch = loader, placement.cores, steps_per_epoch
        self.threads = placement.threads
        datasets, config = loader.datasets, loader.datasets.task.config
        self.accumulate, self.is_measuring = config.train.accumulate, False
        if datasets.splits.keys() == {"train"} and datasets.size("train") == 1:
            log.info("Loader: 0 workers, since one sample leaves nothing to read ahead.")
            return  # a full-batch graph relies on this: a worker cannot read its copy on the GPU
        if (asked := config.loader.num_workers) != "auto":
            loader.workers = asked
            why = why_no_workers(datasets, "train") if asked else ""
            if why == UNPICKLABLE:
                raise InputError(f"Set loader.num_workers to 0, since {why}.")
            if why:
                log.warning(f"The result may depend on loader.num_workers, since {why}.")
            return
        beside_the_point = {"seed", "optim", "schedule", "train", "sweep", "slurm", "tracking"}
        own = (PROJECT, config.model_dump(mode="json", exclude=beside_the_point))
        subject = (placement.sweep_dir, datasets.size("train")) if placement.sweep_dir else own
        self.cache = scratch.cache_file("workers", platform.node(), placement, subject)
        known: tuple[int, str] | None
        if "train" in datasets.in_memory:
            known = 0, "since the data is in memory"
        elif why := max(ranks.gather(why_no_workers(datasets, "train"))):
            known = 0, f"since {why}. A number for loader.num_workers overrules this"
        elif not (known := ranks.gather(self._remembered())[0]):
            # Workers come first. Once this process has read a sample, it may hold a file or a
            # connection that later forks would share.
            loader.workers, self.is_measuring, self.search = 1, True, self._search()
            next(self.search)
            return
        loader.workers = known[0]
        log.info(f"Loader: {known[0]} workers, {known[1]}.")

    def _remembered(self) -> tuple[int, str] | None:
        with contextlib.suppress(OSError, ValueError):
            if time.time() - self.cache.stat().st_mtime < CACHE_SECONDS:
                workers, why = json.loads(self.cache.read_bytes())
                return int(workers), f"as measured earlier: {why}"
        return None

    def add(self, step: StepTime) -> None:
        """Take one step's time into account. All ranks call this together, and follow rank 0."""
        loader = self.loader
        if ranks.rank() == 0:
            try:
                self.search.send(step)
            except StopIteration as end:
                (loader.workers, why), loader.spare, self.is_measuring = end.value, 0, False
                log.info(f"Loader: {loader.workers} workers, measured now: {why}.")
                with contextlib.suppress(RunError, OSError):
                    files.write_text(self.cache, json.dumps(end.value))
        choice = (loader.workers, loader.spare, self.is_measuring)
        loader.workers, loader.spare, self.is_measuring = ranks.gather(choice)[0]

    def _search(self) -> Generator[None, StepTime, tuple[int, str]]:
        """Each `yield` lets one training step run. Returns the count, and the reason for it."""
        costs, steps = [], []
        for _ in range(3):  # the first of them pays for imports and for warming up
            steps.append((yield).trained)
            costs += [self.loader.last_cost] if self.loader.last_cost else []
        cost, step = sorted(costs)[1], min(steps)
        load = cost.seconds * self.accumulate
        why = f"a batch loads in {cost.seconds * 1e3:.1f} ms ({cost.busy:.0%} CPU) and trains in "
        why += f"{step / self.accumulate * 1e3:.1f} ms"
        batches = self.steps_per_epoch * self.accumulate
        limit, bound = worker_limit(self.cores, cost.busy, cost.megabytes, batches)
        why += f"; {bound} allow {limit}" if load / step >= limit else ""
        if not limit or cost.seconds < HANDOVER_SECONDS or load < step * (GAIN - 1):
            return 0, why

        best = min(math.ceil(load / step), limit)
        times = {best: (yield from self._time(best))}
        while best < limit and times[best].waited > times[best].trained * (GAIN - 1):
            self.loader.spare, more = best, min(best * 3 // 2 + 1, limit)
            times[more] = yield from self._time(more)
            if sum(times[more]) * GAIN > sum(times[best]):
                break
            best = more
        # Workers can cost more than they save: by taking the step's cores, or by their handover.
        is_crowded = self.threads + best * cost.busy > self.cores
        if is_crowded and load < 2 * sum(times[best]) or cost.seconds < 20 * HANDOVER_SECONDS:
            self.loader.spare = best
            times[0] = yield from self._time(0)
            best = 0 if sum(times[0]) * GAIN < sum(times[best]) else best
        tried = ", ".join(f"{sum(times[w]) * 1e3:.1f} ms with {w}" for w in sorted(times))
        return best, f"{why}; a step takes {tried}"

    def _time(self, workers: int) -> Generator[None, StepTime, StepTime]:
        """Return a typical step. Workers deliver in rounds, of which the first is not timed."""
        self.loader.workers, size = workers, math.ceil(max(1, workers) / self.accumulate)
        steps: list[StepTime] = []
        while len(steps) < 4 * size or (
            sum(map(sum, steps[size:])) < CANDIDATE_SECONDS and len(steps) < CANDIDATE_STEPS
        ):
            for _ in range(size):
                steps.append((yield))
        rounds = np.reshape(steps[size:], (-1, size, 2)).mean(axis=1)
        return StepTime(*np.median(rounds, axis=0))


def for_evaluation(datasets: Datasets, split: str) -> int:
    """Return the workers for passes over a split that are too few to repay a measurement."""
    if split not in datasets.splits.keys() - datasets.streams:
        return 0
    if (asked := datasets.task.config.loader.num_workers) != "auto":
        return asked
    spare = budget.cpu_cores() // ranks.world_size() - 1
    is_useful = spare > 0 and split not in datasets.in_memory
    return min(4, spare) if is_useful and not why_no_workers(datasets, split) else 0


def worker_limit(cores: int, busy: float, batch_mb: float, batches: int) -> tuple[int, str]:
    """Return the most workers that fit, and what sets that. `busy` is a worker's use of a core."""
    usable = cores if cores > 1 else 0.25  # a single core is the training process's
    ours = 0.5 * min(1.0, cores / budget.cpu_cores())  # half of this process's share of the memory
    queued_mb = max((PREFETCH + 1) * batch_mb, 0.01)
    # A fork starts out sharing our memory, and copies the pages whose objects it touches.
    worker_mb = queued_mb + trees.own_mb(os.getpid()) / 4
    limits = {
        "the cores": usable if busy > 0.5 else usable / max(busy, 0.001),
        "RAM and its other users": ours * budget.free_memory_mb() / worker_mb,
        "the contents of /dev/shm": ours * budget.free_shm_mb() / queued_mb,
        "the epoch's batches": batches,
        "our own limits": MAX_WORKERS,
    }
    bound = min(limits, key=limits.__getitem__)
    return int(limits[bound]), bound
