"""The one place that writes a run's status into run.json."""

import contextlib
from typing import Any

from engine.errors import Interrupted, OutOfMemory, RunError, describe
from engine.storage.folders import RunFolder

FAILURES = ("failed", "timeout", "oom")
QUEUED = "its Slurm job has not started"  # the `error` of a run until then


def queued(folder: RunFolder) -> None:
    if folder.record().get("status") != "completed":
        folder.update(status="interrupted", error=QUEUED)


def running(folder: RunFolder, **fields: Any) -> None:
    folder.update(status="running", error=None, metrics={}, **fields)


def completed(folder: RunFolder, metrics: dict[str, float], **fields: Any) -> None:
    folder.update(status="completed", error=None, metrics=metrics, **fields)


def ended(folder: RunFolder, status: str, error: str | None, **fields: Any) -> None:
    """Record any ending, if the disk allows. On a full one, the first error matters more."""
    with contextlib.suppress(RunError):
        record, fields = folder.record(), fields | {"status": status, "error": error}
        if record | fields != record:
            folder.update(**fields)


def raised(folder: RunFolder, error: BaseException, **fields: Any) -> None:
    status = {Interrupted: "interrupted", OutOfMemory: "oom"}.get(type(error), "failed")
    ended(folder, status, describe(error), **fields)
