"""One attempt at a trial: holding it to its limits, and recording how it ended."""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any

from engine.config.sections import Sweep
from engine.errors import InputError
from engine.hardware.budget import MB
from engine.process import trees
from engine.process.launcher import Launcher
from engine.run import files
from engine.run.job import Job
from engine.sweep.folder import FAILURES, Trial

KEPT_LOG_BYTES = 256 * 1024  # of each end of a flooded log


class Watch:
    def __init__(self, launcher: Launcher, trial: Trial, job: Job, settings: Sweep) -> None:
        self.launcher, self.trial, self.settings = launcher, trial, settings
        self.verdict: tuple[str, str] | None = None  # the status and cause, if we ended it
        self.kill_at: float | None = None
        self.peak_mb = self.descendants_mb = 0.0
        self.logged_bytes = 0
        before = trial.folder.record()
        self.pid_before, self.seconds_before = before.get("pid"), before.get("seconds", 0)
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

    def measure(self) -> None:
        now = round(trees.own_mb(self.child.pid) + self.descendants_mb, 1)
        self.peak_mb = max(self.peak_mb, now)

    def has_logged_more(self) -> bool:
        before, self.logged_bytes = (
            self.logged_bytes,
            _size(self.trial.folder.path / "metrics.jsonl"),
        )
        return self.logged_bytes != before

    def enforce(self) -> None:
        settings = self.settings
        is_alive = self.child.exit_status is None
        if is_alive and settings.timeout and time.monotonic() - self.started > settings.timeout:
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
        return _size(self.trial.folder.log_file) > self.settings.output_limit_mb * MB

    def conclude(self) -> None:
        """Once the tree is gone: complete the record with what the trial could not say itself."""
        folder = self.trial.folder
        try:
            record = folder.record()
        except InputError:  # the trial's own code wrote over it
            folder.record_file.unlink()
            record = {}
        self.peak_mb = max(self.peak_mb, self.child.peak_mb)
        self.enforce()  # a short trial can pass a limit between two looks
        if self.is_flooding():
            self.trim_log()
        status, error = self.outcome(record)
        peak_mb = max(self.peak_mb, record.get("peak_memory_mb", 0))
        fields = {"status": status, "error": error, "peak_memory_mb": peak_mb}
        if record.get("status") in (None, "running"):
            fields["seconds"] = round(record.get("seconds", 0) + time.monotonic() - self.started, 3)
        if status in FAILURES:
            self.trial.failures += 1
            self.trial.save()
        if record | fields != record:
            folder.update(**fields)
        self.trial.refresh()

    def outcome(self, record: dict[str, Any]) -> tuple[str, str | None]:
        completed = record.get("status") == "completed"
        seconds = record.get("seconds", 0) - self.seconds_before
        in_time = seconds <= (self.settings.timeout or seconds)
        # Work that was finished within its limits counts, though we told its process to stop.
        if self.verdict and not (
            completed and in_time and self.verdict[0] not in ("oom", "failed")
        ):
            return self.verdict
        began = record.get("pid") != self.pid_before  # or else the record is an earlier attempt's
        if completed or (began and record.get("status", "running") != "running"):
            return record["status"], record["error"]
        if not began and self.child.exit_status in (1, 2):
            return "failed", files.tail(self.trial.folder.log_file, 1)
        return "failed", f"the process {self.child.ending()}"

    def trim_log(self) -> None:
        with self.trial.folder.log_file.open("r+b") as log:
            log.seek(-KEPT_LOG_BYTES, os.SEEK_END)
            end = log.read()
            log.seek(KEPT_LOG_BYTES)
            log.write(b"\n[... cut ...]\n" + end)
            log.truncate()


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0
