"""Tickets -> batches, in this process or through one pool of workers that serves every split."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from engine.errors import InputError, RunError
from engine.hardware import budget
from engine.process import stop, trees
from engine.training import nested
from engine.training.batches import Batch, Reader, Ticket

PREFETCH = 2  # batches that each worker keeps ready


class Loader:
    def __init__(self, reader: Reader, workers: int, device: torch.device) -> None:
        self.reader, self.workers = reader, workers
        self._pinned = device.type == "cuda"
        self._tickets: list[Ticket] = []
        self._pool: DataLoader[Any] | None = None
        self._processes: set[Any] = set()

    def __enter__(self) -> Self:
        return self

    def load(self, tickets: Sequence[Ticket]) -> Iterator[Batch]:
        if not self.workers:
            for ticket in tickets:
                batch = self.reader[ticket]
                yield nested.map_leaves(_pin, batch) if self._pinned else batch
            return
        self._tickets[:] = tickets
        others = set(multiprocessing.active_children())
        with stop.shielding_children():  # a worker must keep serving while we save and stop
            self._pool = self._pool if self._pool is not None else self._start_pool()
            batches = iter(self._pool)
        self._processes |= set(multiprocessing.active_children()) - others
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def _start_pool(self) -> DataLoader[Any]:
        class Pool(DataLoader[Any]):
            def check_worker_number_rationality(self) -> None:
                """Workers that mostly wait may outnumber the cores."""

        return Pool(
            _InWorker(self.reader),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            num_workers=self.workers,
            prefetch_factor=PREFETCH,
            persistent_workers=True,
            pin_memory=self._pinned,
            worker_init_fn=partial(_start_worker, os.getpid()),
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if iterator := getattr(self._pool, "_iterator", None):
            if pinning := getattr(iterator, "_pin_memory_thread", None):
                # First, or it would wait for ever for the rest of a killed worker's message.
                iterator._pin_memory_thread_done_event.set()
                iterator._worker_result_queue.put((None, None))  # wakes it
                pinning.join(timeout=10)
            # Kill rather than ask, or a blocked worker would hold us up. torch must stop watching
            # first, or it reports the deaths.
            torch._C._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
            for process in self._processes:
                process.kill()
            iterator._shutdown_workers()
        if self.workers and isinstance(error, RuntimeError) and (advice := _advice(str(error))):
            raise RunError(f"{str(error).strip().splitlines()[-1]}\n{advice}") from None


class _InWorker(torch.utils.data.Dataset[Any]):
    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __getitem__(self, ticket: Ticket) -> Batch | InputError:
        try:
            batch = self.reader[ticket]
        except InputError as error:
            return error  # raised, torch would put a traceback into its message
        # Left to the queue's thread, a full /dev/shm would drop the batch and hang the run.
        for leaf in nested.leaves(batch):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                leaf.share_memory_()
        return batch


def _start_worker(parent_pid: int, worker_id: int) -> None:
    trees.die_with(parent_pid)
    for signum in stop.SIGNALS:
        signal.signal(signum, signal.SIG_IGN)


def _unchanged(batch: Any) -> Any:
    return batch


def _pin(leaf: Any) -> Any:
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
