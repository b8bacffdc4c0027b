"""Loader workers: torch's DataLoader, kept alive to read whichever batches it is given next."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from engine.errors import InputError
from engine.hardware import budget
from engine.process import forks, stop, trees
from engine.storage.scratch import temporary_folder
from engine.task import nested
from engine.training.data.batch import Batch, BatchIndices
from engine.training.data.datasets import Datasets
from engine.training.data.streams import Reader
from engine.training.run import TrainingRun

PREFETCH = 2  # batches that each worker keeps ready

# Workers that mostly wait may well outnumber the cores.
warnings.filterwarnings("ignore", "This DataLoader will create")


class Request(NamedTuple):
    """Asks a worker for a batch, and tells it where the run will be when that is needed."""

    indices: BatchIndices
    step: int
    epoch: int


class ReadCost(NamedTuple):
    """Records what one batch cost a worker."""

    seconds: float
    busy: float  # the share of that time spent computing rather than waiting
    megabytes: float


class _Requests:
    pending: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.pending)


class Pool:
    """Holds some workers. Each has a copy of the task and its data, as they were at the start."""

    def __init__(self, source: Datasets | Reader, workers: int, pinned: bool) -> None:
        self.requests, self.exits = _Requests(), contextlib.ExitStack()
        self.processes: set[Any] = set()
        self.iterator: Any = None
        dataset = _StreamInWorker(source) if isinstance(source, Reader) else _InWorker(source)
        scratch = self.exits.enter_context(temporary_folder())
        self.loader: Any = DataLoader(
            dataset,
            batch_size=None,
            sampler=None if isinstance(source, Reader) else self.requests,
            generator=torch.Generator().manual_seed(dataset.seed),  # for get_worker_info().seed
            collate_fn=tuple,
            num_workers=workers,
            prefetch_factor=PREFETCH,
            persistent_workers=True,
            pin_memory=pinned,
            worker_init_fn=partial(_start_worker, os.getpid(), scratch),
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )

    def start(self, requests: Iterable[Request] = ()) -> None:
        """Begin to read these batches, or a stream's next pass."""
        self.requests.pending = requests
        others = set(multiprocessing.active_children())
        with stop.shielding_children():  # A worker must keep serving while we save and stop.
            self.iterator = iter(self.loader)
        self.processes |= set(multiprocessing.active_children()) - others

    def next(self) -> tuple[Any, ...]:
        """Return the next batch, and what the worker says about it."""
        answer = tuple(next(self.iterator))
        if isinstance(answer[0], InputError):
            raise answer[0]
        return answer

    def close(self) -> None:
        """End the workers. torch gives one that is blocked five seconds."""
        self.loader = self.iterator = None  # torch asks them to end when these are dropped.
        for process in self.processes:
            process.kill()  # Any that is left has ignored torch's SIGTERM, as it was told to.
        self.exits.close()


class _InWorker(Dataset[Any]):
    def __init__(self, datasets: Datasets) -> None:
        self.datasets, self.seed = datasets, datasets.task.config.seed

    def __getitem__(self, request: Request) -> tuple[Any, ...]:
        """Return the batch, its cost, and whether the task has read `run.total_steps`."""
        run = self.datasets.task.run
        assert isinstance(run, TrainingRun)
        run.progress.step, run.progress.epoch = request.step, request.epoch
        waits = psutil.Process().num_ctx_switches().voluntary
        wall, cpu = time.perf_counter(), time.thread_time()
        try:
            batch = pinnable(self.datasets[request.indices])
        except InputError as error:
            return (error,)  # If it were raised, torch would put a traceback into its message.
        wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
        # Time lost to other people's jobs is not waiting: more workers would not win it back.
        has_waited = psutil.Process().num_ctx_switches().voluntary > waits
        cost = ReadCost(wall, min(1.0, cpu / wall) if has_waited else 1.0, _share(batch))
        return batch, cost, run.progress.uses_total_steps


class _StreamInWorker(IterableDataset[Any]):
    def __init__(self, reader: Reader) -> None:
        self.reader, self.seed = reader, reader.config.seed

    def __iter__(self) -> Iterator[Any]:
        try:
            for batch, origin in self.reader:
                _share(batch := pinnable(batch))
                yield batch, origin
        except InputError as error:
            yield error, None


def pinnable(batch: Any) -> Any:
    """Give each element of an expanded tensor its own memory, or pinning the batch would fail."""

    def is_expanded(leaf: Any) -> bool:
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        return is_dense and not leaf.is_nested and 0 in leaf.stride()

    if not any(map(is_expanded, nested.leaves(batch))):
        return batch
    return nested.map_leaves(lambda leaf: leaf.contiguous() if is_expanded(leaf) else leaf, batch)


def _share(batch: Batch | None) -> float:
    """Move a batch to /dev/shm and return its MiB. In the queue's thread, a full one would hang."""
    dense = [each for each in nested.tensors(batch) if each.layout == torch.strided]
    return sum(tensor.share_memory_().nbytes for tensor in dense) / budget.MB


def _start_worker(parent_pid: int, scratch: Path, worker_id: int) -> None:
    trees.die_with(parent_pid)
    # Tensors travel through a socket, in a temporary folder that a killed worker would leave.
    tempfile.tempdir = str(scratch)
    forks.unshare_files()
    for signum in stop.SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
