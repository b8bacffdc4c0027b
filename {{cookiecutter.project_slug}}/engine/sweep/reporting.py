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
            nowhere = Path(os.devnull), Path(os.devnull)  # The last page shows any error.
            self.child = self.launcher.start(entry_points.WRITE_REPORT, self.path, output=nowhere)
            self.started = now

    def finish(self) -> None:
        while self.child and self.child.exit_status is None:  # Its page must not come last.
            self.launcher.wait(0.05)
        try:
            call(self.launcher, entry_points.WRITE_REPORT, self.path)
        except Exception as error:  # the results stand without it
            log.warning(f"The report could not be written; `make report` tries again. {error}")
