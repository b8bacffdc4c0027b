"""Locks that die with their owner, and pins that notice when a locked folder is moved or replaced.

The locks are record locks rather than flock, since NFS honours those between hosts. On Linux they
belong to the open file, so a task that reads the lock file, as in copying its folder, keeps it.
"""

import contextlib
import errno
import logging
import os
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from engine.errors import RunError

log = logging.getLogger(__name__)

_held: dict[Path, int] = {}
pins: dict[Path, int] = {}  # the inode that each of these lock files must keep; children inherit it


def acquire(path: Path, wait_seconds: float = 0.0, trusting: bool = True) -> bool:
    """Take a lock. Where the file system has none, `trusting` says whether to go on without."""
    if (key := path.resolve()) in _held:
        return False
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + wait_seconds
    while not _try_lock(descriptor, path, trusting):
        if time.monotonic() >= deadline:
            os.close(descriptor)
            return False
        time.sleep(0.02)
    _held[key] = descriptor
    return True


def release(path: Path) -> None:
    if (descriptor := _held.pop(path.resolve(), None)) is not None:
        os.close(descriptor)


def _try_lock(descriptor: int, path: Path, trusting: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            if sys.platform == "linux":  # a struct flock for the whole file
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("h30x", fcntl.F_WRLCK))
            else:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN) or not trusting:
            return False
        log.warning(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second user out.")
    return True


def _let_go_in_fork() -> None:
    """Keep a stray loader worker from holding a dead run's lock. Its pins keep the file open."""
    while _held:
        os.close(_held.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_fork)


@contextlib.contextmanager
def pinned(path: Path) -> Iterator[None]:
    """Have every write during the block fail once this lock file is no longer the one it is now."""
    is_new = path not in pins
    with path.open("r+b") as file:  # while it is open, no other file can get its inode
        pins.setdefault(path, os.fstat(file.fileno()).st_ino)
        try:
            yield
        finally:
            if is_new:
                del pins[path]


def verify() -> None:
    """Raise if a folder that this process works in is no longer the one that it locked."""
    for path, inode in pins.items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if path.stat().st_ino == inode:
                continue
        raise RunError(
            f"{path.parent} has been moved, deleted or replaced, so nothing more is written there. "
            "If you moved it, continue it at its new place with --resume."
        )
