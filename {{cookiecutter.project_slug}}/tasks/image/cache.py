"""Checking and resizing a folder's images once, into a file that parallel trials map from disk."""

import contextlib
import fcntl
import hashlib
import inspect
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL

from engine import InputError, atomic_write
from tasks._files import cache
from tasks.image import files
from tasks.image.config import CACHE_GIB, Folder

log = logging.getLogger(__name__)

T = TypeVar("T")
THREADS = 8  # Pillow decodes in parallel, and on a network disk the time goes into waiting


class ImageCache:
    """Keeps what was made of some image files, until one of them or the reading code changes."""

    def __init__(self, data: Folder, names: list[str]) -> None:
        self.data, self.names, self.folder = data, names, cache.FOLDER / "images"
        self.gibibytes = CACHE_GIB if data.cache is True else float(data.cache)
        stamps = [_stamp(f"{data.path}/{name}") for name in names]
        self.stamp = _hash(names, stamps, inspect.getsource(files), PIL.__version__)

    def check(self) -> tuple[list[str], list[files.Depth]]:
        """Name the files that are no whole images. Return their hashes, and the 16-bit levels."""
        path = self._path(("checked", self.data.rules), ".json")
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError):
            log.info(f"Checking {len(self.names):,} images.")
            found = list(self._each(partial(files.check_image, rules=self.data.rules), self.names))
            self._write(path, [json.dumps(found).encode()], size=50 * len(found))
        return [digest for digest, _ in found], [files.Depth(*each) for _, each in found if each]

    def pixels(self, side: int, **reading: Any) -> Any:
        """Return as many of the first images as fit, as uint8 [images, side, side, 3]."""
        path, each = self._path((side, reading), ".pixels"), 3 * side**2

        def read(image: Path) -> bytes:
            return files.read_image(image, side, 3, **reading).permute(1, 2, 0).numpy().tobytes()

        def count_if_missing() -> int:
            others = sum(map(_size, {*self.folder.glob("*.pixels")} - {*_versions(path)}))
            count = min(len(self.names), max(0, int(self.gibibytes * 2**30) - others) // each)
            return count if _size(path) != count * each else 0

        if count_if_missing():
            with self._locked():  # one trial decodes, while the others wait
                if count := count_if_missing():
                    log.info(f"Caching {count:,} resized images: {count * each / 2**20:,.0f} MiB.")
                    self._write(path, self._each(read, self.names[:count]), count * each)
        held = _size(path) // each if self.gibibytes else 0
        if self.gibibytes and held < len(self.names):
            log.warning(
                f"The cache holds {held:,} of {len(self.names):,} images, so the others are "
                f"decoded in every epoch. All take {len(self.names) * each / 2**30:.3g} GiB, and "
                f"data.cache allows {self.gibibytes:g} for everything in {self.folder}."
            )
        return np.memmap(path, np.uint8, "r", shape=(held, side, side, 3)) if held else []

    def _path(self, settings: object, suffix: str) -> Path:
        subject = _hash(self.data.path, self.data.labels, settings)
        return self.folder / f"{subject}-{self.stamp}{suffix}"

    def _each(self, work: Callable[[Path], T], names: list[str]) -> Iterator[T]:
        """Yield the result for each file in order, and then raise for all that failed."""

        def attempt(some: list[str]) -> list[T]:
            results = []
            for name in some:
                try:
                    results.append(work(self.data.path / name))
                except InputError as error:
                    problems.append(str(error))
            return results

        problems: list[str] = []
        with ThreadPoolExecutor(THREADS) as pool:
            for start in range(0, len(names), 32 * THREADS):  # few results wait in memory
                parts = [names[at : at + 32] for at in range(start, start + 32 * THREADS, 32)]
                for results in pool.map(attempt, parts):
                    yield from results
        if problems:
            more = [f"... and {len(problems) - 20} more."] if problems[20:] else []
            raise InputError("\n".join([*sorted(problems)[:20], *more, "Remove or replace them."]))

    def _write(self, path: Path, parts: Iterable[bytes], size: int) -> None:
        """Replace the file's older versions. Training can do without it, so this only warns."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for old in _versions(path):
                old.unlink(missing_ok=True)
            if size > shutil.disk_usage(self.folder).free / 2:
                raise OSError("it would take more than half of the free disk")
            with atomic_write(path) as partial, partial.open("wb") as file:
                file.writelines(parts)
        except InputError:
            raise
        except Exception as error:  # a full disk comes in several types
            log.warning(f"Cannot write the cache in {self.folder}: {error}")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without a lock, the work is only done twice
                fcntl.lockf(stack.enter_context((self.folder / ".lock").open("w")), fcntl.LOCK_EX)
                for left_by_a_kill in self.folder.glob(".*.pixels.*.partial"):
                    left_by_a_kill.unlink()
            yield


def _versions(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name.partition('-')[0]}-*"))


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:  # the check will say why
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _size(path: Path) -> int:
    return (*_stamp(str(path)), 0)[0]
