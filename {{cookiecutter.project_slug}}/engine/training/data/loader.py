"""Reading batches: from the GPU's copy, in this process, or through a pool of workers."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from engine.errors import InputError, RunError
from engine.hardware import budget
from engine.process import forks, stop, trees
from engine.storage.scratch import temporary_folder
from engine.task import nested
from engine.training.data.batch import Batch, BatchIndices
from engine.training.data.datasets import Datasets
from engine.training.data.resident import Resident
from engine.training.data.streams import Reader

PREFETCH = 2  # batches that each worker keeps ready
_STREAM = -1  # among the pools, which are known by their worker counts


class ReadCost(NamedTuple):
    """Records what one batch cost a worker."""

    seconds: float
    busy: float  # the share of that time spent computing rather than waiting
    megabytes: float


class Loader:
    """Reads batches. `workers` may change between two of them, since no batch depends on it."""

    def __init__(self, datasets: Datasets, workers: int, device: torch.device) -> None:
        self.datasets, self.workers = datasets, workers
        self.spare = 0  # a worker count whose pool stays alive while another is tried
        self.last_cost: ReadCost | None = None
        self.resident = Resident({}, device)  # training gives it tables
        self._pinned = device.type == "cuda"
        self._pools: dict[int, _Pool] = {}

    def __enter__(self) -> Self:
        return self

    def load(self, order: Sequence[BatchIndices]) -> Iterator[Batch]:
        """Yield the batches in order."""
        done = 0
        while done < len(order):
            workers, has_copies = self.workers, bool(self.resident.copies)
            is_resident = has_copies and order[done].split in self.resident.copies
            for unused in self._pools.keys() - {workers, self.spare, _STREAM}:
                self._pools.pop(unused).close()
            for batch in (self.resident.read if is_resident else self._read)(order[done:]):
                yield batch
                done += 1
                if self.workers != workers or bool(self.resident.copies) != has_copies:
                    break

    def _read(self, order: Sequence[BatchIndices]) -> Iterator[Batch]:
        if not self.workers:
            for batch in map(self.datasets.__getitem__, order):
                yield nested.map_leaves(_pin, batch) if self._pinned else batch
            return
        if self.workers not in self._pools:
            self._pools[self.workers] = _Pool(_InWorker(self.datasets), self.workers, self._pinned)
        (pool := self._pools[self.workers]).start(order)
        for _ in order:
            batch, self.last_cost = pool.next()
            yield batch

    def stream(self, reader: Reader, workers: int) -> Iterator[tuple[Batch | None, Any]]:
        """Yield what a reader gives in its next pass, here or through workers of its own."""
        if not workers:
            for batch, origin in reader:
                yield nested.map_leaves(_pin, batch) if self._pinned else batch, origin
            return
        if _STREAM not in self._pools:
            self._pools[_STREAM] = _Pool(_StreamInWorker(reader), workers, self._pinned)
        self._pools[_STREAM].start([])
        with contextlib.suppress(StopIteration):
            while True:
                yield self._pools[_STREAM].next()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        had_workers = bool(self._pools)
        while self._pools:
            _, pool = self._pools.popitem()
            if error:
                pool.kill()
            pool.close()
        if had_workers and isinstance(error, RuntimeError) and (advice := _advice(str(error))):
            raise RunError(f"{str(error).strip().splitlines()[-1]}\n{advice}") from None


class QuietDataLoader(DataLoader[Any]):
    """Workers that mostly wait may outnumber the cores, so this does not warn of that."""

    def check_worker_number_rationality(self) -> None:
        """Accept any number."""


class _Order:
    batches: Sequence[BatchIndices] = ()

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self.batches)


class _Pool:
    """Keeps a DataLoader's workers alive, to read whichever batches they are given next."""

    def __init__(self, dataset: Any, workers: int, pinned: bool) -> None:
        self.order = _Order()
        self.exits = contextlib.ExitStack()
        self.processes: set[Any] = set()
        self.iterator: Any = None
        sockets = self.exits.enter_context(temporary_folder())
        self.loader: Any = QuietDataLoader(
            dataset,
            batch_size=None,
            sampler=None if isinstance(dataset, IterableDataset) else self.order,
            generator=torch.Generator().manual_seed(dataset.seed),  # for get_worker_info().seed
            collate_fn=tuple,
            num_workers=workers,
            prefetch_factor=PREFETCH,
            persistent_workers=True,
            pin_memory=pinned,
            worker_init_fn=partial(_start_worker, os.getpid(), sockets),
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )

    def start(self, order: Sequence[BatchIndices]) -> None:
        self.order.batches = order
        others = set(multiprocessing.active_children())
        with stop.shielding_children():  # a worker must keep serving while we save and stop
            self.iterator = iter(self.loader)
        self.processes |= set(multiprocessing.active_children()) - others

    def next(self) -> tuple[Batch, Any]:
        batch, cost = next(self.iterator)
        if isinstance(batch, InputError):
            raise batch
        return batch, cost

    def close(self) -> None:
        self.loader = self.iterator = None  # torch ends the workers when these are dropped
        for process in self.processes:
            process.kill()  # any that is left has ignored torch's SIGTERM, as it was told to
        self.exits.close()

    def kill(self) -> None:
        """Kill the workers after an error, even blocked ones. torch has no public way for it."""
        if self.iterator is None:
            return
        if pinning := getattr(self.iterator, "_pin_memory_thread", None):
            # First, or it would wait for ever for the rest of a killed worker's message.
            self.iterator._pin_memory_thread_done_event.set()
            self.iterator._worker_result_queue.put((None, None))  # wakes it
            pinning.join(timeout=10)
        torch._C._remove_worker_pids(id(self.iterator))  # or torch would report the deaths
        self.iterator._worker_pids_set = False
        for process in self.processes:
            process.kill()
        self.iterator._shutdown_workers()


class _InWorker(torch.utils.data.Dataset[Any]):
    def __init__(self, datasets: Datasets) -> None:
        self.datasets, self.seed = datasets, datasets.task.config.seed

    def __getitem__(self, indices: BatchIndices) -> tuple[Batch | InputError, ReadCost | None]:
        waits = psutil.Process().num_ctx_switches().voluntary
        wall, cpu = time.perf_counter(), time.thread_time()
        try:
            batch = self.datasets[indices]
        except InputError as error:
            return error, None  # raised, torch would put a traceback into its message
        wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
        # Time lost to other people's jobs is not waiting: more workers would not win it back.
        has_waited = psutil.Process().num_ctx_switches().voluntary > waits
        return batch, ReadCost(wall, min(1.0, cpu / wall) if has_waited else 1.0, _share(batch))


class _StreamInWorker(IterableDataset[Any]):
    def __init__(self, reader: Reader) -> None:
        self.reader, self.seed = reader, reader.config.seed

    def __iter__(self) -> Iterator[Any]:
        try:
            for batch, origin in self.reader:
                _share(batch)
                yield batch, origin
        except InputError as error:
            yield error, None


def _share(batch: Batch | None) -> float:
    """Move a batch to /dev/shm and return its MiB. In the queue's thread, a full one would hang."""
    dense = [each for each in nested.tensors(batch) if each.layout == torch.strided]
    return sum(tensor.share_memory_().nbytes for tensor in dense) / budget.MB


def _start_worker(parent_pid: int, sockets: Path, worker_id: int) -> None:
    trees.die_with(parent_pid)
    # Tensors travel through a socket, whose own temporary folder a killed worker would leave.
    vars(multiprocessing.current_process())["_config"]["tempdir"] = str(sockets)
    forks.unshare_files()
    for signum in stop.SIGNALS:
        signal.signal(signum, signal.SIG_IGN)


def _pin(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
        return leaf
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf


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
