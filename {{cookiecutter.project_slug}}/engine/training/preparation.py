"""Calling a task's `prepare`: under a lock, and noticing when its data has become other data."""

import contextlib
import hashlib
import logging
import math
from collections.abc import Iterator

from engine.config.declared import PROJECT
from engine.config.sections import Config
from engine.errors import InputError
from engine.hardware import locks
from engine.training.task import Task

log = logging.getLogger(__name__)


@contextlib.contextmanager
def preparing(task: Task) -> Iterator[None]:
    path = getattr(getattr(task.config, "data", None), "path", None)
    lock = locks.cache_file("prepare", path or (PROJECT, task.config.task))
    if not locks.acquire(lock, wait_seconds=2):
        log.info("Waiting for another run that is preparing this data.")
        locks.acquire(lock, wait_seconds=math.inf)
    try:
        yield
    finally:
        locks.release(lock)


def prepare(task: Task, expected: str | None = None) -> str | None:
    """Returns the data's checksum, if the task gives one."""
    with preparing(task):
        checksum = task.prepare()
    checksum = checksum if isinstance(checksum, str) else None
    refuse_other_checksum(checksum, expected)
    return checksum


def refuse_other_checksum(now: str | None, then: str | None) -> None:
    if now and then and now != then:
        raise InputError(
            "This is other data than the run or sweep began with. Set data.path to where that "
            "data is now. For new data, use predict.py or start anew."
        )


def data_key(config: Config) -> str:
    """Configs with the same key need their data prepared only once."""
    return hashlib.sha256(repr(getattr(config, "data", None)).encode()).hexdigest()[:16]
