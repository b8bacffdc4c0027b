"""One attempt at a trial: holding it to its limits, and recording how it ended."""

import os
import signal
import time

from engine.config.sections import Sweep
from engine.hardware.budget import MB
from engine.process.launcher import Launcher
from engine.run import files
from engine.run.job import Job
from engine.sweep.folder import Trial

KEPT_LOG_BYTES = 256 * 1024  # of each end of a flooded log


class Watch:
    def __init__(self, launcher: Launcher, trial: Trial, job: Job, settings: Sweep) -> None:
        self.launcher, self.trial, self.settings = launcher, trial, settings
        self.verdict: tuple[str, str] | None = None  # the status and cause, if we ended it
        self.kill_at: float | None = None
        self.peak_mb = 0.0
        self.validations = 0  # that the pruner has seen
        self.pid_before = trial.folder.record().get("pid")
        trial.save()
        trial.status, trial.error = "running", ""
        log_file = trial.folder.log_file
        self.child = launcher.start(
            "engine.training.session:train", job, output=(log_file, log_file)
        )
        self.started = time.monotonic()

    def end(
        self, status: str, cause: str, signum: int = signal.SIGTERM, grace: bool = True
    ) -> None:
        """With grace, the trial may save a checkpoint before it is killed."""
        if self.verdict is None:
            self.verdict = (status, cause)
            self.kill_at = time.monotonic() + self.settings.grace_seconds
            self.launcher.signal(self.child, signum)
        if not grace:
            self.kill_at = 0.0

    def enforce(self) -> None:
        settings = self.settings
        if settings.timeout and time.monotonic() - self.started > settings.timeout:
            self.end("timeout", f"ran longer than sweep.timeout, {settings.timeout:g} s")
        if settings.memory_limit_mb and self.peak_mb > settings.memory_limit_mb:
            cause = f"held {self.peak_mb:,.0f} MiB, past sweep.memory_limit_mb"
            self.end("oom", f"{cause}, {settings.memory_limit_mb:,}", grace=False)
        if self.is_flooding():
            cause = (
                f"printed more output than sweep.output_limit_mb, {settings.output_limit_mb} MiB"
            )
            self.end("failed", cause, grace=False)
        if self.kill_at is not None and time.monotonic() >= self.kill_at:
            self.kill_at = None
            self.launcher.kill(self.child)

    def is_flooding(self) -> bool:
        log_file = self.trial.folder.log_file
        return log_file.exists() and log_file.stat().st_size > self.settings.output_limit_mb * MB

    def conclude(self) -> None:
        """Once the tree is gone: complete the record with what the trial could not say itself."""
        folder = self.trial.folder
        record = folder.record()
        own_status = record.get("status") if record.get("pid") != self.pid_before else None
        own_peak = record.get("peak_memory_mb", 0)
        self.peak_mb = max(self.peak_mb, own_peak if own_status == "completed" else 0)
        self.enforce()  # a short trial can pass a limit between two looks
        if self.is_flooding():
            self.trim_log()
        completed = record.get("status") == "completed"
        if self.verdict and not (completed and self.verdict[0] in ("interrupted", "pruned")):
            status, error = self.verdict
        elif completed or own_status not in (None, "running"):
            status, error = record["status"], record["error"]
        else:
            last_words = "" if own_status else files.tail(folder.log_file, 1)
            status, error = "failed", f"the process {self.child.ending()}"
            error = last_words if last_words and self.child.exit_status in (1, 2) else error
        fields = {"status": status, "error": error, "peak_memory_mb": max(self.peak_mb, own_peak)}
        if own_status in (None, "running") and not completed:
            fields["seconds"] = round(record.get("seconds", 0) + time.monotonic() - self.started, 3)
        if record | fields != record:
            folder.update(**fields)
        self.trial.refresh()

    def trim_log(self) -> None:
        with self.trial.folder.log_file.open("r+b") as log:
            log.seek(-KEPT_LOG_BYTES, os.SEEK_END)
            end = log.read()
            log.seek(KEPT_LOG_BYTES)
            log.write(b"\n[... cut ...]\n" + end)
            log.truncate()
