"""What the driver asks of the place where trials run, and the two kinds of request."""

from collections.abc import Sequence
from typing import Any, Protocol

from engine.process.request import RunRequest
from engine.storage import status
from engine.sweep.records.trials import Trial


class TrialRequest:
    """A request to train a trial. It keeps the trial's record, so that a back end need not."""

    job_suffix = ""

    def __init__(self, trial: Trial, run: RunRequest) -> None:
        self.trial, self.run = trial, run
        self.failures_if_it_fails = trial.failures + 1

    def begin(self) -> None:
        self.trial.save()
        self.trial.status, self.trial.error = "running", ""

    def has_succeeded(self) -> bool:
        return self.trial.folder.record().get("status") == "completed"

    def has_result(self) -> bool:
        record = self.trial.folder.record()
        has_ended = record.get("status") in ("completed", "paused", *status.FAILURES)
        return has_ended or status.has_other_data(record.get("error"))

    def end(self, outcome: str, error: str | None, **usage: Any) -> None:
        if outcome in status.FAILURES and not status.has_other_data(error):
            self.trial.failures = self.failures_if_it_fails
            self.trial.save()
        status.ended(self.trial.folder, outcome, error, **usage)
        self.trial.refresh()


class FinishRequest(TrialRequest):
    """A request to run `Task.finish` for a winner. Whatever happens, the trial keeps its score."""

    job_suffix = "-finish"

    def begin(self) -> None:
        """Leave the trial's record as it is."""

    def has_succeeded(self) -> bool:
        return self.trial.folder.is_finished()

    has_result = has_succeeded

    def end(self, outcome: str, error: str | None, **usage: Any) -> None:
        self.trial.refresh()


def request_for(trial: Trial, run: RunRequest) -> TrialRequest:
    return (FinishRequest if trial.status == "completed" else TrialRequest)(trial, run)


class RunningTrial(Protocol):
    """A request that is under way, as a process or as a Slurm job."""

    request: TrialRequest

    def state(self) -> str: ...

    def end(self, status: str, cause: str) -> None:
        """Ask it to save and stop, and record this status for it."""

    def has_ended(self) -> bool: ...

    def conclude(self) -> str | None:
        """Once it has ended, record how. Returns what went wrong, if anything did."""


class Backend(Protocol):
    def has_job(self, request: TrialRequest) -> bool:
        """Tell whether an earlier driver left it under way, so that `start` will only find it."""

    def start(self, request: TrialRequest) -> RunningTrial: ...

    def supervise(self, running: Sequence[RunningTrial]) -> None:
        """Wait a moment and look after them, also when a signal has asked the driver to stop."""

    def leave(self, running: Sequence[RunningTrial]) -> bool:
        """After such a signal, tell whether they go on without the driver."""

    def abort(self) -> None:
        """End them at once. A second signal calls this from another thread."""
