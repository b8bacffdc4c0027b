"""Locks that die with their owner.

These are POSIX record locks rather than flock, for two reasons: NFS honours them between hosts,
and forked children do not inherit them, so a stray loader worker cannot keep a dead run locked.
"""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

log = logging.getLogger(__name__)

# A process may take its own record lock again, and loses it by closing any copy of the file.
_held: dict[tuple[int, Path], int] = {}


def acquire(path: Path, wait_seconds: float = 0.0) -> bool:
    key = (os.getpid(), path.resolve())
    if key in _held:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + wait_seconds
    while not _try_lock(descriptor, path):
        if time.monotonic() >= deadline:
            os.close(descriptor)
            return False
        time.sleep(0.02)
    _held[key] = descriptor
    return True


def release(path: Path) -> None:
    if (descriptor := _held.pop((os.getpid(), path.resolve()), None)) is not None:
        os.close(descriptor)


def _try_lock(descriptor: int, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        log.warning(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second user out.")
    return True


def cache_dir() -> Path:
    """Return the folder for this user's locks and measurements, which all projects share."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ml-template"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else _scratch_dir()


@functools.cache
def _scratch_dir() -> Path:
    """Make a private cache, since some clusters mount home read-only on their compute nodes."""
    log.warning("~/.cache is read-only: set XDG_CACHE_HOME so that your runs can see each other.")
    return Path(tempfile.mkdtemp(prefix="ml-template-"))


def cache_file(kind: str, *key: object) -> Path:
    return cache_dir() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
