"""The process that follows a run's or a sweep's files, and sends what is new to one tracker."""

import contextlib
import dataclasses
import importlib
import logging
import os
import time
from pathlib import Path
from typing import Any

from engine.errors import describe
from engine.process import stop
from engine.storage.curves import Tail
from engine.storage.folders import RunFolder, is_sweep
from engine.storage.logs import log_to_stderr
from engine.tracking import snapshot

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 2.0, 30.0
MAX_FAILURES = 3  # runs in a row, after which the tracker is taken to be down

# The clients read these as they are imported. A variable that the user has set wins.
QUIET_CLIENTS = {
    "WANDB_ERROR_REPORTING": "false",  # and usage reporting
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_X_DISABLE_META": "true",  # these four would describe the follower, not the training
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "WANDB_SILENT": "true",
    "WANDB_SHOW_WARNINGS": "false",
    "WANDB_FINISH_TIMEOUT": "600",  # or it waits for ever
    "WANDB_FINISH_TIMEOUT_RAISES": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # we try again ourselves
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
}


def follow(name: str, path: Path, end_file: Path) -> None:
    """Send until `end_file` exists, and then once more. Exit status 0 says that all was sent."""
    log_to_stderr()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # stdout is for the command's result
    os.environ.update(QUIET_CLIENTS | dict(os.environ))
    with stop.deferred():  # a scheduler signals every process, but the run says when we end
        follower = Follower(name, path)
        while not end_file.exists():
            pause = POLL_SECONDS if follower.send_all(is_last=False) else RETRY_SECONDS
            until = time.monotonic() + pause
            while time.monotonic() < until and not end_file.exists():
                time.sleep(0.1)
        raise SystemExit(0 if follower.send_all(is_last=True) else 1)


class Follower:
    """Keeps an upload open for each run that is training.

    A tracker is a module with `has(snapshot)` and a class `Upload(snapshot)`. An upload is given
    the rows from the first on, and skips those that the tracker has. So after a resume, a failure
    or a rewritten metrics.jsonl it is enough to open another.
    """

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.tracker = importlib.import_module(f".to_{name}", __package__)
        self.uploads: dict[Path, Any] = {}
        self.tails: dict[Path, Tail] = {}
        self.sent: dict[Path, bytes] = {}  # the run.json with which a run had ended
        self.has_warned = self.has_begun = False

    def send_all(self, is_last: bool) -> bool:
        """Send what is new in every run, and tell whether that has worked."""
        paths = self.path.glob("trials/*/run.json") if is_sweep(self.path) else []
        trials = sorted((each.parent for each in paths), key=lambda p: (len(p.name), p.name))
        has_worked, failures = True, 0
        for path in trials if is_sweep(self.path) else [self.path]:
            try:
                self._send(RunFolder(path), is_last)
                failures = 0
            except Exception as error:
                self._drop(path, error)
                has_worked, failures = False, failures + 1
            if failures == MAX_FAILURES:
                break
        self.has_warned &= not has_worked
        return has_worked

    def _send(self, folder: RunFolder, is_last: bool) -> None:
        path, record = folder.path, b""
        with contextlib.suppress(FileNotFoundError):
            record = folder.record_file.read_bytes()
        # The status is read before the rows, so that those of an ended run are complete.
        if self.sent.get(path) == record or not (run := snapshot.read(folder)):
            return
        if is_last:  # only now, since this takes the run's lock for a moment
            run = dataclasses.replace(run, status=folder.status() or run.status)
        if not (run.curve_bytes or run.final or is_last):
            return  # it may yet be removed as a false start
        has_ended = run.status != "running"
        if path in self.uploads or not (has_ended and self.tracker.has(run)):
            self._send_rows(run)
            if has_ended or is_last:
                del self.tails[path]
                self.uploads.pop(path).close(run)
        if has_ended:
            self.sent[path] = record

    def _send_rows(self, run: snapshot.Snapshot) -> None:
        path = run.labels.path
        rows, starts_over = self.tails.setdefault(path, Tail(path / "metrics.jsonl")).read()
        if starts_over and path in self.uploads:
            self.uploads.pop(path).close(None)
        if path not in self.uploads:
            self.uploads[path] = self.tracker.Upload(run)
            if not self.has_begun:
                log.info(f"Sending to {self.name}: {self.uploads[path].place}")
            self.has_begun = True
        self.uploads[path].log(rows)

    def _drop(self, path: Path, error: Exception) -> None:
        if not self.has_warned:
            log.warning(f"Cannot send {path} to {self.name}. {describe(error).strip()[:500]}")
        self.has_warned = True
        self.tails.pop(path, None)
        with contextlib.suppress(Exception):
            self.uploads.pop(path).close(None)
