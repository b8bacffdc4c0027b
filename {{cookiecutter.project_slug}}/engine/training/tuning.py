"""`loader.num_workers: auto`: the fewest workers that keep the model fed, by measurement."""

import contextlib
import itertools
import json
import logging
import math
import os
import platform
import time
from collections.abc import Callable, Sequence

import psutil
import torch

from engine.config.declared import PROJECT
from engine.errors import RunError
from engine.hardware import budget, locks
from engine.process import trees
from engine.run import files
from engine.training import nested
from engine.training.batches import Batch, Reader, Ticket
from engine.training.loader import PREFETCH, Loader
from engine.training.placement import Placement

log = logging.getLogger(__name__)

BUDGET_SECONDS = 3.0  # no new candidate starts after this
CANDIDATE_SECONDS = 0.5
GOOD_ENOUGH = 1.05  # fewer workers win when they are this close to the fastest
MAX_WORKERS = 32
CACHE_SECONDS = 7 * 24 * 3600

Rehearsal = Callable[[Batch], None]


def choose_workers(
    reader: Reader,
    tickets: Sequence[Ticket],
    rehearse: Rehearsal,
    placement: Placement,
    device: torch.device,
) -> int:
    config = reader.task.config
    if config.loader.num_workers != "auto":
        return config.loader.num_workers
    if "train" in reader.in_memory:
        log.info("Loader: 0 workers, since the data is in memory.")
        return 0
    beside_the_point = {"seed", "optim", "schedule", "train", "sweep", "slurm"}
    own = config.model_dump(mode="json", exclude=beside_the_point)
    subject = (placement.sweep_dir, reader.size("train")) if placement.sweep_dir else (PROJECT, own)
    cache = locks.cache_file("workers", platform.node(), placement, subject)
    # Trials and ranks that start together wait here for the first one's answer.
    with locks.holding(cache.with_suffix(".lock"), wait_seconds=60):
        with contextlib.suppress(OSError, ValueError):
            if time.time() - cache.stat().st_mtime < CACHE_SECONDS:
                workers, why = json.loads(cache.read_bytes())
                log.info(f"Loader: {workers} workers, as measured earlier: {why}.")
                return int(workers)
        workers, why = _measure(reader, tickets, rehearse, placement.cores, device)
        with contextlib.suppress(RunError):
            files.write_text(cache, json.dumps([workers, why]))
    log.info(f"Loader: {workers} workers, measured now: {why}.")
    return workers


def _measure(
    reader: Reader, tickets: Sequence[Ticket], rehearse: Rehearsal, cores: int, device: torch.device
) -> tuple[int, str]:
    deadline = time.monotonic() + BUDGET_SECONDS
    whole = tickets[0]
    reader[whole._replace(indices=whole.indices[:1])]  # the first sample pays for imports
    batch, load, busy = _time_loading(reader, tickets[-1]._replace(indices=whole.indices[-4:]))
    scale = len(whole.indices) / batch.size
    quick = load * scale < CANDIDATE_SECONDS  # otherwise a few samples have to speak for a batch
    if quick:
        (batch, load, busy), scale = _time_loading(reader, whole), 1
    deadline += _time_step(rehearse, batch)  # warming up, which a GPU can take seconds over
    step = _time_step(rehearse, batch)
    if step < CANDIDATE_SECONDS:
        step = min(step, _time_step(rehearse, batch))
    load, step = load * scale, step * scale
    batch_mb = scale * sum(getattr(leaf, "nbytes", 0) for leaf in nested.leaves(batch)) / budget.MB
    limit, bound = worker_limit(cores, busy, batch_mb, len(tickets))
    why = f"a batch loads in {load * 1e3:.1f} ms ({busy:.0%} CPU) and trains in {step * 1e3:.1f} ms"
    if load < step * (GOOD_ENOUGH - 1):
        return 0, why
    needed = math.ceil(load / step)
    if needed >= limit:
        why += f"; {bound} allow {limit}"
    if not quick or step > CANDIDATE_SECONDS or not limit:
        return min(needed, limit), why
    seconds: dict[int, float] = {}
    for workers in [min(count, limit) for count in (needed, 0, needed * 3 // 2 + 1, needed // 2)]:
        if workers not in seconds and (time.monotonic() < deadline or not seconds):
            with Loader(reader, workers, device) as loader:
                seconds[workers] = _time_together(loader, tickets, rehearse)
    fewest = min(w for w in seconds if seconds[w] <= GOOD_ENOUGH * min(seconds.values()))
    tried = ", ".join(f"{seconds[w] * 1e3:.1f} ms with {w}" for w in sorted(seconds))
    return fewest, f"{why}; together {tried}"


def worker_limit(cores: int, busy: float, batch_mb: float, batches: int) -> tuple[int, str]:
    """The most workers that fit, and what sets that limit. `busy` is a worker's use of a core."""
    spare = cores - 1  # one core is the training process's
    ours = 0.5 * min(1.0, cores / budget.cpu_cores())  # half of this process's share of the memory
    queued_mb = max((PREFETCH + 1) * batch_mb, 0.01)
    # A fork starts out sharing our memory, and copies the pages whose objects it touches.
    worker_mb = queued_mb + trees.own_mb(os.getpid()) / 4
    limits = {
        "the cores": spare if busy > 0.5 else max(spare, 0.25) / max(busy, 0.001),
        "RAM and its other users": ours * budget.free_memory_mb() / worker_mb,
        "the contents of /dev/shm": ours * budget.free_shm_mb() / queued_mb,
        "the epoch's batches": batches,
        "our own limits": MAX_WORKERS,
    }
    bound = min(limits, key=limits.__getitem__)
    return int(limits[bound]), bound


def _time_loading(reader: Reader, ticket: Ticket) -> tuple[Batch, float, float]:
    """A batch, the seconds that it took, and the share of them spent computing."""
    waits = psutil.Process().num_ctx_switches().voluntary
    wall, cpu = time.perf_counter(), time.thread_time()
    batch = reader[ticket]
    wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
    # Time lost to other people's jobs is not waiting: more workers would not win it back.
    waited = psutil.Process().num_ctx_switches().voluntary > waits
    return batch, wall, min(1.0, cpu / wall) if waited else 1.0


def _time_step(rehearse: Rehearsal, batch: Batch) -> float:
    started = time.perf_counter()
    rehearse(batch)
    return time.perf_counter() - started


def _time_together(loader: Loader, tickets: Sequence[Ticket], rehearse: Rehearsal) -> float:
    """Seconds a step. Workers deliver in rounds, so whole rounds count, after one to warm up."""
    batches = loader.load(list(itertools.islice(itertools.cycle(tickets), 4096)))
    size = max(1, loader.workers)
    marks: list[float] = []
    for number, batch in enumerate(batches, 1):
        rehearse(batch)
        if number % size == 0:
            marks.append(time.perf_counter())
            if marks[-1] - marks[0] >= CANDIDATE_SECONDS:
                break
    return (marks[-1] - marks[0]) / (size * (len(marks) - 1))
