"""The training process's side: it starts a follower for each tracker, and waits for it briefly."""

import contextlib
import importlib.util
import logging
import math
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from engine.errors import InputError, RunError
from engine.process import entry_points, stop
from engine.process.launcher import Child, Launcher
from engine.storage import files
from engine.storage.folders import Folder
from engine.storage.scratch import temporary_folder

log = logging.getLogger(__name__)

WAIT_SECONDS = 30.0  # for the trackers to catch up, once training has ended
STOP_SECONDS = 5.0  # likewise, after a signal


def require_clients(trackers: Sequence[str]) -> None:
    """Refuse a tracker whose library is not installed, without importing it."""
    for name in trackers:
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):  # a folder of W&B's runs has no origin
            raise InputError(
                f"tracking.send_to has {name}, which is not installed. Run pip install {name}, "
                "or go on without it by adding 'tracking.send_to=[]'."
            )


class Sending:
    """Has a run or sweep folder sent to the trackers during a block. Enter it as its owner."""

    def __init__(self, folder: Folder, trackers: Sequence[str], code: Path | None = None) -> None:
        """`code` is the saved copy that the followers start from."""
        self.folder, self.trackers, self.code = folder, list(dict.fromkeys(trackers)), code
        self.has_trained = True  # if not, sending is all that was asked for, and it may take long
        self.followers: dict[str, Child] = {}
        self.exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if not self.trackers:
            return self
        try:
            self.end_file = self.exits.enter_context(temporary_folder()) / "end"
            self.launcher = self.exits.enter_context(Launcher((), self.code))
            for name in self.trackers:
                arguments = name, self.folder.path, self.end_file
                self.followers[name] = self.launcher.start(entry_points.FOLLOW, *arguments)
        except (OSError, RunError) as error:
            log.warning(f"Cannot start sending to the trackers: {error}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.exits:
            # A mistake that was found before training has left nothing to send.
            if self.followers and not (isinstance(error, InputError) and self._is_empty()):
                with stop.deferred(), contextlib.suppress(OSError):
                    self._wait()
                self._warn_of_the_rest()

    def _is_empty(self) -> bool:
        curves = self.folder.path / "metrics.jsonl"
        return self.folder.kind == "run" and not files.size(curves)

    def _wait(self) -> None:
        self.end_file.touch()
        deadline = time.monotonic() + (WAIT_SECONDS if self.has_trained else math.inf)
        while any(child.exit_status is None for child in self.followers.values()):
            if stop.requested():
                deadline = min(deadline, time.monotonic() + STOP_SECONDS)
            if time.monotonic() >= deadline:
                break
            self.launcher.wait(0.1)

    def _warn_of_the_rest(self) -> None:
        is_sweep = self.folder.kind == "sweep"
        words = [
            "python",
            "sweep.py" if is_sweep else "train.py",
            "--resume",
            str(self.folder.path),
        ]
        words += ["--finish"] if is_sweep and not stop.requested() else []
        for name in [name for name, child in self.followers.items() if child.exit_status != 0]:
            log.warning(
                f"Not all of this {self.folder.kind} has reached {name}. "
                f"To send the rest from its folder: {shlex.join(words)}"
            )
