"""Folders outside any run: the user's cache, and temporary ones that do not outlast a kill."""

import contextlib
import functools
import hashlib
import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from engine.storage import locks

log = logging.getLogger(__name__)

_PREFIX = "mlt-"  # short, since the path of a socket in it is limited


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Give a folder that goes with the block or, after a kill, with `remove_abandoned`."""
    folder = _new_folder()
    try:
        yield folder
    finally:
        locks.release(folder / ".lock")
        shutil.rmtree(folder, ignore_errors=True)


def _new_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    locks.acquire(folder / ".lock")
    (folder / f".of-{platform.node()}").touch()  # another host may not see our lock
    return folder


def remove_abandoned() -> None:
    """Remove this user's temporary folders whose process has died."""
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # it is somebody else's, or has just gone
                is_ours = not folder.is_symlink() and (folder / f".of-{platform.node()}").exists()
                if is_ours and locks.acquire(folder / ".lock", trusting=False):
                    locks.release(folder / ".lock")
                    shutil.rmtree(folder)


def cache_file(kind: str, *key: object) -> Path:
    """Return a place for a lock or a measurement, which all of this user's projects share."""
    return cache_dir(kind) / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def cache_dir(kind: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ml-template" / kind
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        (folder := _private_cache() / kind).mkdir(exist_ok=True)
    return folder


@functools.cache
def _private_cache() -> Path:
    """Make a private cache, since some clusters mount home read-only on their compute nodes."""
    log.warning("~/.cache is read-only: set XDG_CACHE_HOME so that your runs can see each other.")
    return _new_folder()
