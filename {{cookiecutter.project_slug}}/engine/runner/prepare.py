"""Calling a task's `prepare`: under a lock, and noticing when its data has become other data."""

import contextlib
import hashlib
import logging
import math
from collections.abc import Iterator

from engine.config.project import PROJECT
from engine.config.sections import Config
from engine.storage import locks, scratch
from engine.task.base import Task
from engine.training.data.fingerprint import refuse_other_checksum

log = logging.getLogger(__name__)


@contextlib.contextmanager
def preparing(task: Task) -> Iterator[None]:
    """Hold the lock on the task's data, waiting for any other run that has it."""
    path = getattr(getattr(task.config, "data", None), "path", None)
    lock = scratch.cache_file("prepare", path or (PROJECT, task.config.task))
    if not locks.acquire(lock, wait_seconds=2):
        log.info("Waiting for another run that is preparing this data.")
        locks.acquire(lock, wait_seconds=math.inf)
    try:
        yield
    finally:
        locks.release(lock)


def prepare(task: Task, expected: str | None = None) -> str | None:
    """Call `Task.prepare`, and return its checksum unless that differs from the `expected` one."""
    with preparing(task):
        checksum = task.prepare()
    checksum = checksum if isinstance(checksum, str) else None
    refuse_other_checksum(checksum, expected)
    return checksum


def data_key(config: Config) -> str:
    """Return a key that configs share if their data needs preparing only once."""
    return hashlib.sha256(repr(getattr(config, "data", None)).encode()).hexdigest()[:16]
