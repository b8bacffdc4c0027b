"""Having a child process write a sweep's report.html: now and then, and at the end."""

import logging
import os
import time
from pathlib import Path

from engine.process import entry_points
from engine.process.calls import call
from engine.process.launcher import Child, Launcher

log = logging.getLogger(__name__)

FIRST_SECONDS, LATER_SECONDS = 15, 30


class Reporter:
    def __init__(self, launcher: Launcher, path: Path) -> None:
        self.launcher, self.path = launcher, path
        self.child: Child | None = None
        self.started = time.monotonic()
        self.due = self.started + FIRST_SECONDS

    def refresh(self) -> None:
        """Begin a new page if it is time. Pages get a twentieth of one core at most."""
        now = time.monotonic()
        if self.child:
            self.launcher.wait(0)
            self.due = now + max(LATER_SECONDS, 20 * (now - self.started))
            self.child = self.child if self.child.exit_status is None else None
        elif now >= self.due:
            self._begin(is_stopping=False)
            self.started = now

    def _begin(self, is_stopping: bool) -> None:
        target, nowhere = entry_points.WRITE_REPORT, Path(os.devnull)  # `finish` shows any error.
        self.child = self.launcher.start(target, self.path, is_stopping, output=(nowhere, nowhere))

    def _wait(self) -> None:
        while self.child and self.child.exit_status is None:
            self.launcher.wait(0.05)

    def stop(self) -> None:
        """Replace a page that says that the sweep is running."""
        self._wait()
        if (self.path / "report.html").exists():
            self._begin(is_stopping=True)
            self._wait()

    def finish(self, has_ended: bool) -> None:
        """Write the last page. A sweep that has given up has trials left, and so has not ended."""
        self._wait()  # An earlier page must not come last.
        try:
            call(self.launcher, entry_points.WRITE_REPORT, self.path, not has_ended)
        except Exception as error:  # the results stand without it
            log.warning(f"The report could not be written; `make report` tries again. {error}")
