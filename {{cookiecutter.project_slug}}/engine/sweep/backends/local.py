"""Trials on this machine: holding each to its limits, and recording how it ended."""

import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import Any

from engine.config.sections import Sweep
from engine.errors import InputError, Interrupted
from engine.hardware import load
from engine.hardware.budget import MB
from engine.process import entry_points, stop, trees
from engine.process.launcher import Launcher
from engine.storage import files
from engine.sweep.backends.base import TrialRequest

log = logging.getLogger(__name__)

KEPT_LOG_BYTES = 256 * 1024  # of each end of a flooded log


class LocalBackend:
    def __init__(self, launcher: Launcher, settings: Sweep) -> None:
        self.launcher, self.settings = launcher, settings
        self.next_scan, self.is_stopping = 0.0, False

    def has_job(self, request: TrialRequest) -> bool:
        return False

    def start(self, request: TrialRequest) -> "LocalTrial":
        return LocalTrial(self.launcher, request, self.settings)

    def supervise(self, running: Sequence[Any]) -> None:
        self.launcher.wait(0.05)
        load.watcher.look()
        live: list[LocalTrial] = [each for each in running if not each.has_ended()]
        if signum := stop.requested():
            for each in live:
                each.end("interrupted", str(Interrupted(signum)), signum)
        if (started := time.monotonic()) >= self.next_scan:
            memory = trees.descendants_mb(each.child.pid for each in live)
            for each in live:
                each.descendants_mb = memory[each.child.pid]
            # Scanning is slow on a machine with thousands of processes, so it gets a share of time.
            pause = (time.monotonic() - started) * (10 if self.settings.memory_limit_mb else 100)
            self.next_scan = started + max(0.1, pause)
        for each in live:
            now = round(trees.own_mb(each.child.pid) + each.descendants_mb, 1)
            each.peak_mb = max(each.peak_mb, now)
            each.enforce()

    def leave(self, running: Sequence[Any]) -> bool:
        if not self.is_stopping:
            log.info("Stopping: the trials are saving. A second signal ends them at once.")
        self.is_stopping = True
        return False

    def abort(self) -> None:
        self.launcher.kill_all()


class LocalTrial:
    def __init__(self, launcher: Launcher, request: TrialRequest, settings: Sweep) -> None:
        self.launcher, self.request, self.settings = launcher, request, settings
        self.folder = request.trial.folder
        self.verdict: tuple[str, str] | None = None  # the status and cause, if we ended it
        self.kill_at: float | None = None
        self.peak_mb = self.descendants_mb = 0.0
        self.owner_before, log_file = self.folder.owner(), self.folder.log_file
        self.seconds_before = self.folder.record().get("seconds", 0)
        request.begin()
        self.child = launcher.start(entry_points.TRAIN, request.run, output=(log_file, log_file))
        self.started = launcher.clock()

    def seconds(self) -> float:
        """Return how long it has run, without the time for which Ctrl-Z has held the sweep."""
        return self.launcher.clock() - self.started

    def state(self) -> str:
        return f"running {self.seconds():.0f} s"

    def has_ended(self) -> bool:
        return self.child.exit_status is not None

    def end(
        self, status: str, cause: str, signum: int = signal.SIGTERM, grace: bool = True
    ) -> None:
        """Stop the trial with this status. With grace, it may save before it is killed."""
        if self.verdict is None:
            self.verdict = (status, cause)
            self.kill_at = self.seconds() + self.settings.grace_seconds
            self.launcher.signal(self.child, signum)
        if not grace:
            self.kill_at = 0.0

    def enforce(self) -> None:
        settings = self.settings
        is_alive = self.child.exit_status is None
        if is_alive and settings.timeout and self.seconds() > settings.timeout:
            self.end("timeout", f"ran longer than sweep.timeout, {settings.timeout:g} s")
        if settings.memory_limit_mb and self.peak_mb > settings.memory_limit_mb:
            cause = f"held {self.peak_mb:,.0f} MiB, past sweep.memory_limit_mb"
            self.end("oom", f"{cause}, {settings.memory_limit_mb:,}", grace=False)
        if self.is_flooding():
            limit = f"sweep.output_limit_mb, {settings.output_limit_mb} MiB"
            self.end("failed", f"printed more output than {limit}", grace=False)
        if self.kill_at is not None and self.seconds() >= self.kill_at:
            self.kill_at = None
            self.launcher.kill(self.child)

    def is_flooding(self) -> bool:
        return files.size(self.folder.log_file) > self.settings.output_limit_mb * MB

    def conclude(self) -> str | None:
        """Add to the record what the trial could not say itself, once its processes are gone."""
        try:
            record = self.folder.record()
        except InputError:  # the trial's own code wrote over it
            self.folder.record_file.unlink()
            record = {}
        self.peak_mb = max(self.peak_mb, self.child.peak_mb)
        self.enforce()  # a short trial can pass a limit between two looks
        if self.is_flooding():
            self.trim_log()
        status, error = self.outcome(record)
        usage = {"peak_memory_mb": max(self.peak_mb, record.get("peak_memory_mb", 0))}
        if record.get("status") in (None, "running"):
            usage["seconds"] = round(self.seconds_before + self.seconds(), 3)
        self.request.end(status, error, **usage)
        return error

    def outcome(self, record: dict[str, Any]) -> tuple[str, str | None]:
        completed = self.request.has_succeeded()
        seconds = record.get("seconds", 0) - self.seconds_before
        in_time = seconds <= (self.settings.timeout or seconds)
        # Work that was finished within its limits counts, though we told its process to stop.
        is_done = completed or (record.get("status") == "paused" and self.has_begun())
        if self.verdict and (not (is_done and in_time) or self.verdict[0] in ("oom", "failed")):
            return self.verdict
        began = self.has_begun()
        if completed or (began and record.get("status", "running") != "running"):
            return record["status"], record["error"]
        if not began and self.child.exit_status in (1, 2):
            return "failed", files.tail(self.folder.log_file, 1) or "its folder or log has gone"
        return "failed", f"the process {self.child.ending()}"

    def has_begun(self) -> bool:
        """Tell whether the record is this attempt's, and not an earlier one's."""
        return self.folder.owner() != self.owner_before

    def trim_log(self) -> None:
        with self.folder.log_file.open("r+b") as file:
            file.seek(-KEPT_LOG_BYTES, os.SEEK_END)
            end = file.read()
            file.seek(KEPT_LOG_BYTES)
            file.write(b"\n[... cut ...]\n" + end)
            file.truncate()
