"""What the driver needs of the place where trials run."""

from collections.abc import Sequence
from typing import Protocol

from engine.run.job import Job
from engine.sweep.folder import Trial


class Watch(Protocol):
    """One attempt at a trial."""

    trial: Trial
    is_finishing: bool  # the trial has completed, and this is a winner's `Task.finish`

    def state(self) -> str: ...

    def end(self, status: str, cause: str) -> None:
        """Ask it to save and stop, and record this."""

    def has_ended(self) -> bool: ...

    def conclude(self) -> str:
        """Once it has ended: bring the trial and its record up to date. Returns what went wrong."""


class Backend(Protocol):
    def has_job(self, trial: Trial) -> bool:
        """Whether it is still under way from an earlier driver, so that `start` only finds it."""

    def start(self, trial: Trial, job: Job) -> Watch: ...

    def supervise(self, watches: Sequence[Watch]) -> None:
        """Wait a moment, and look after them, also when a signal has asked the driver to stop."""

    def leave(self, watches: Sequence[Watch]) -> bool:
        """After such a signal: whether they go on without the driver, which then need not wait."""

    def abort(self) -> None:
        """On a second signal, from another thread."""
