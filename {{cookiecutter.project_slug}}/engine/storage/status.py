"""The one place that writes a run's status into run.json."""

import contextlib
from typing import Any

from engine.config import secrets
from engine.errors import Interrupted, OutOfMemory, Paused, RetryWithLessMemory, RunError, describe
from engine.storage.folders import RunFolder

FAILURES = ("failed", "timeout", "oom")
QUEUED = "its Slurm job has not started"  # the `error` of a run until then
DATA_CHANGED = "The sweep's data has changed"  # so begins the `error` of a trial that finds that
PROGRAM_CHANGED = "The sweep's program has changed"  # likewise


def queued(folder: RunFolder) -> None:
    if folder.record().get("status") != "completed":
        folder.update(status="interrupted", error=QUEUED)


def running(folder: RunFolder, **fields: Any) -> None:
    folder.update(status="running", error=None, metrics={}, **fields)


def completed(folder: RunFolder, metrics: dict[str, float], **fields: Any) -> None:
    folder.update(status="completed", error=None, metrics=metrics, **fields)


def ended(folder: RunFolder, status: str, error: str | None, **fields: Any) -> None:
    """Record any ending, if the disk allows. On a full one, the first error matters more."""
    status = "interrupted" if has_other_data(error) else status  # through no fault of its own
    error = error and secrets.masked_text(error)
    with contextlib.suppress(RunError):
        record, fields = folder.record(), fields | {"status": status, "error": error}
        if record | fields != record:
            folder.update(**fields)


def has_other_data(error: str | None) -> bool:
    return (error or "").startswith((DATA_CHANGED, PROGRAM_CHANGED))


def raised(folder: RunFolder, error: BaseException, **fields: Any) -> None:
    statuses = {Interrupted: "interrupted", Paused: "paused", OutOfMemory: "oom"}
    statuses[RetryWithLessMemory] = "oom"
    ended(folder, statuses.get(type(error), "failed"), describe(error), **fields)
