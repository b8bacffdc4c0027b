"""Trials on this machine: holding each to its limits, and recording how it ended."""

import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import Any

from engine.config.sections import Sweep
from engine.errors import InputError, Interrupted
from engine.hardware.budget import MB
from engine.process import stop, trees
from engine.process.launcher import Launcher
from engine.run import files
from engine.run.job import Job
from engine.sweep.folder import FAILURES, Trial

log = logging.getLogger(__name__)

KEPT_LOG_BYTES = 256 * 1024  # of each end of a flooded log


class LocalBackend:
    def __init__(self, launcher: Launcher, settings: Sweep) -> None:
        self.launcher, self.settings = launcher, settings
        self.next_scan, self.is_stopping = 0.0, False

    def has_job(self, trial: Trial) -> bool:
        return False

    def start(self, trial: Trial, job: Job) -> "LocalWatch":
        return LocalWatch(self.launcher, trial, job, self.settings)

    def supervise(self, watches: Sequence[Any]) -> None:
        self.launcher.wait(0.05)
        live: list[LocalWatch] = [watch for watch in watches if not watch.has_ended()]
        if signum := stop.requested():
            for watch in live:
                watch.end("interrupted", str(Interrupted(signum)), signum)
        if (started := time.monotonic()) >= self.next_scan:
            memory = trees.descendants_mb(watch.child.pid for watch in live)
            for watch in live:
                watch.descendants_mb = memory[watch.child.pid]
            # Scanning is slow on a machine with thousands of processes, so it gets a share of time.
            pause = (time.monotonic() - started) * (10 if self.settings.memory_limit_mb else 100)
            self.next_scan = started + max(0.1, pause)
        for watch in live:
            watch.measure()
            watch.enforce()

    def leave(self, watches: Sequence[Any]) -> bool:
        if not self.is_stopping:
            log.info("Stopping: the trials are saving. A second signal ends them at once.")
        self.is_stopping = True
        return False

    def abort(self) -> None:
        self.launcher.kill_all()


class LocalWatch:
    def __init__(self, launcher: Launcher, trial: Trial, job: Job, settings: Sweep) -> None:
        self.launcher, self.trial, self.settings = launcher, trial, settings
        self.verdict: tuple[str, str] | None = None  # the status and cause, if we ended it
        self.kill_at: float | None = None
        self.peak_mb = self.descendants_mb = 0.0
        self.is_finishing = trial.status == "completed"
        before = trial.folder.record()
        self.owner_before, self.seconds_before = _owner(before), before.get("seconds", 0)
        if not self.is_finishing:
            trial.save()
            trial.status, trial.error = "running", ""
        log_file = trial.folder.log_file
        self.child = launcher.start(
            "engine.training.session:train", job, output=(log_file, log_file)
        )
        self.started = time.monotonic()

    def state(self) -> str:
        return f"running {time.monotonic() - self.started:.0f} s"

    def has_ended(self) -> bool:
        return self.child.exit_status is not None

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
        return files.size(self.trial.folder.log_file) > self.settings.output_limit_mb * MB

    def conclude(self) -> str:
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
        if self.is_finishing:  # whatever became of it, the trial keeps its score
            self.trial.refresh()
            return self.verdict[1] if self.verdict else self.last_words()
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
        return self.trial.error

    def outcome(self, record: dict[str, Any]) -> tuple[str, str | None]:
        completed = record.get("status") == "completed"
        seconds = record.get("seconds", 0) - self.seconds_before
        in_time = seconds <= (self.settings.timeout or seconds)
        # Work that was finished within its limits counts, though we told its process to stop.
        if self.verdict and not (
            completed and in_time and self.verdict[0] not in ("oom", "failed")
        ):
            return self.verdict
        began = _owner(record) != self.owner_before  # or else the record is an earlier attempt's
        if completed or (began and record.get("status", "running") != "running"):
            return record["status"], record["error"]
        return "failed", f"the process {self.child.ending()}" if began else self.last_words()

    def last_words(self) -> str:
        if self.child.exit_status in (1, 2):
            return files.tail(self.trial.folder.log_file, 1)
        return f"the process {self.child.ending()}"

    def trim_log(self) -> None:
        with self.trial.folder.log_file.open("r+b") as file:
            file.seek(-KEPT_LOG_BYTES, os.SEEK_END)
            end = file.read()
            file.seek(KEPT_LOG_BYTES)
            file.write(b"\n[... cut ...]\n" + end)
            file.truncate()


def _owner(record: dict[str, Any]) -> tuple[Any, Any]:
    return record.get("host"), record.get("pid")
