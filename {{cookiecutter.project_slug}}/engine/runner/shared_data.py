"""Checking that a sweep's trials all get the data that it began with.

A swept key may change what a task loads, so only one and the same config can be compared. A
reference is such a config with its fingerprint. The sweep has one for its first point, and the
first trial with another `data` section or seed leaves one in the sweep's fingerprints/.
"""

import contextlib
import itertools
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.config import load, project
from engine.config.layers import Layer
from engine.config.sections import Config
from engine.errors import InputError, listed
from engine.hardware.budget import MB
from engine.process import forks
from engine.process.request import RunRequest
from engine.runner.prepare import data_key
from engine.storage import code, files, status
from engine.storage.scratch import temporary_folder
from engine.task.base import Task
from engine.task.discovery import find_task, new_task
from engine.task.supervised import SupervisedHooks
from engine.training.data import fingerprint
from engine.training.data.contents import CACHES
from engine.training.data.datasets import Datasets
from engine.training.data.fingerprint import Fingerprint, OtherData
from engine.training.devices.choosing import Placement
from engine.training.run import silent_run

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SAMPLED = ("info", "train", "val", "test")
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_CACHES = (*CACHES, ".bin", ".cache", ".log")
MAX_FILES = 10_000  # that are listed in data.path
MAX_BYTES = 64 * MB  # that are read of each suffix


def reference(config: Config, sums: Fingerprint) -> dict[str, Any]:
    """Return what later trials are compared with."""
    return {"key": _key(config), "config": load.to_yaml(config), "fingerprint": sums}


def _key(config: Config) -> str:
    """Return what configs share if they are likely to have the same fingerprint."""
    if issubclass(find_task(config.task), SupervisedHooks):
        return f"{data_key(config)}-{config.seed if config.data_seed is None else config.data_seed}"
    return f"{zlib.crc32(os.fsencode(_path(config) or '')):08x}"


def _path(config: Config) -> Path | None:
    """Return `data.path`, or else the first path in the `data` section."""
    keys = getattr(getattr(config, "data", None), "__dict__", {})
    given = keys.get("path") or next((v for v in keys.values() if isinstance(v, Path)), None)
    return Path(given) if isinstance(given, str | Path) else None


def require_same(request: RunRequest, config: Config, sums: Fingerprint) -> None:
    """Raise if the data is not the sweep's. `sums` describe what this trial has loaded."""
    if not (request.sweep_dir and request.first_data):
        return
    path = request.sweep_dir / "fingerprints" / f"{_key(config)}.json"
    known = files.read_record(path, FORMAT_VERSION) or request.first_data
    if fingerprint.differing(sums, then := known["fingerprint"]):
        theirs = load.resolve([Layer(known["config"], str(path), is_file=True)], type(config))

        def look() -> Fingerprint:
            return forks.in_fork(lambda: _fingerprint(new_task(theirs)), patient=True) or {}

        if not (now := look()):
            log.warning("Whether the sweep's data has changed is unknown: a fork cannot load it.")
        if fingerprint.differing(now, then):
            # Some parts may differ in every load. But a size that does means that data is arriving.
            random = [k for k in fingerprint.differing(now, look()) if k.startswith(_SAMPLED)]
            random = [k for k in random if not k.endswith("size")]
            with blaming_the_sweep(request):
                fingerprint.refuse_other_data({k: now[k] for k in now.keys() - random}, then)
    if known["key"] != _key(config):
        with files.writing(path):
            path.parent.mkdir(exist_ok=True)
        files.write_record(path, {"format_version": FORMAT_VERSION} | reference(config, sums))


def require_same_resources(request: RunRequest) -> None:
    """Raise if a file in configs/ that the task may read is not as the sweep has saved it.

    The sweep's own config files are none of those, since it has their values.
    """
    copy, today = project.current_code(), project.PROJECT
    saved = code.resources({f"configs/{k}": v for k, v in _contents(copy / "configs").items()})
    others = [name for name in saved if saved[name] not in request.originals.values()]
    paths = {name: today / name for name in others if (today / name).is_file()}
    if edited := [name for name, path in paths.items() if path.read_bytes() != saved[name]]:
        raise InputError(
            f"{status.PROGRAM_CHANGED} in {listed(edited)}. To take it, add --new-code."
        )


def _contents(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".py")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextlib.contextmanager
def blaming_the_sweep(request: RunRequest) -> Iterator[None]:
    """In a trial, report other data in the one line that makes the driver start no more."""
    try:
        yield
    except OtherData as error:
        if not request.sweep_dir:
            raise
        raise InputError(f"{status.DATA_CHANGED}. It differs in {error.args[0]}.") from None


def _fingerprint(task: Task) -> Fingerprint:
    if not isinstance(task, SupervisedHooks):
        return of_files(task.config)
    with temporary_folder() as folder:
        task.run = silent_run(folder, Placement("cpu"))
        return fingerprint.recognise(Datasets(task), {})


def of_files(config: Config) -> Fingerprint:
    """Describe `data.path`, for a task that loads its data by itself and gives no checksum.

    Each suffix is a part of its own, and so is each file that may be a cache. Only the parts that
    two fingerprints share are compared, so the task can add a cache there.
    """
    if not (top := _path(config)):
        return {}
    parts = Fingerprint()
    for path in [top] if top.is_file() else itertools.islice(_files(top), MAX_FILES):
        kind = "the images" if path.suffix.lower() in _IMAGES else f"the *{path.suffix} files"
        if path.suffix in _CACHES and path != top:
            kind = f"the file {path.relative_to(top)}"
        count, size, checksum = parts.get(kind, [0, 0, 0])
        room = 4096 if kind.startswith("the file") else max(0, MAX_BYTES - int(size))
        with path.open("rb") as file:
            content = file.read(room) + os.fsencode(path.relative_to(top))
        parts[kind] = [count + 1, size + files.size(path), zlib.crc32(content, int(checksum))]
    return parts


def _files(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top, followlinks=True):
        is_output = {".run.lock", ".sweep.lock"} & set(names)
        subfolders[:] = [] if is_output else sorted(n for n in subfolders if n[0] != ".")
        paths = [] if is_output else [Path(folder, n) for n in sorted(names) if n[0] != "."]
        yield from (path for path in paths if path.is_file() and os.access(path, os.R_OK))
