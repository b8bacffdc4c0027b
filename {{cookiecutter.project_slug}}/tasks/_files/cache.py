"""Converted data, as one file of plain tensors that parallel trials map rather than load."""

import contextlib
import hashlib
import json
import linecache
import logging
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from engine import InputError, atomic_write

log = logging.getLogger(__name__)

FOLDER = Path(__file__).resolve().parents[2] / "data" / "cache"


def cached(
    sources: Iterable[Path], settings: object, code: Iterable[Path], build: Callable[[], Any]
) -> dict[str, Any]:
    """The dict that `build` gives, of tensors and of what JSON holds.

    It is built again when one of the `sources` has been touched, or the `code` edited. Other
    `settings` get a file of their own.
    """
    sources = list(sources)
    path = FOLDER / f"{hashlib.sha256(repr((sources, settings)).encode()).hexdigest()[:24]}.pt"
    stamp = [*map(_stamp, sources), *map(_checksum, code)]
    with contextlib.suppress(Exception):  # missing or damaged
        if (found := _load(path))["stamp"] == stamp:
            return found
    _save(path, build() | {"stamp": stamp})
    return _load(path)


def digest(*parts: Any) -> str:
    """Tells this data from other data, wherever it lies and however it was spelt."""
    checksum = 0
    for part in parts:
        is_tensor = isinstance(part, torch.Tensor)
        checksum = zlib.crc32(
            part.contiguous().numpy() if is_tensor else ascii(part).encode(), checksum
        )
    return f"{checksum:08x}"


def _checksum(module: Path) -> int:
    """linecache has the code that is running, which in a sweep may be a saved copy's."""
    linecache.checkcache(str(module))
    return zlib.crc32("".join(linecache.getlines(str(module))).encode())


def _stamp(path: Path) -> list[int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. See data.path.") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _load(path: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = torch.load(path, mmap=True, weights_only=True)
    rest: dict[str, Any] = json.loads(tensors.pop("json"))
    return tensors | rest


def _save(path: Path, content: dict[str, Any]) -> None:
    tensors = {k: v for k, v in content.items() if isinstance(v, torch.Tensor)}
    rest = json.dumps({k: v for k, v in content.items() if k not in tensors})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            torch.save(tensors | {"json": rest}, partial)
    except Exception as error:  # a full disk comes in several types
        raise InputError(
            f"Cannot write the cache in {path.parent}: {error}\n"
            "Make room, or make that folder a link to one that has it."
        ) from None
