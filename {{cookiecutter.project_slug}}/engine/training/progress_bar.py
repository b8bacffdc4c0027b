"""Shows a bar with an ETA on a terminal, and a plain line now and then in a log."""

import datetime
import logging
import sys
import time
from typing import Any, Self

from engine.training.devices import ranks

log = logging.getLogger(__name__)


class ProgressBar:
    """Shows how far training has come, on rank 0. A stream's `total` may be unknown."""

    def __init__(self, done: int, total: int | None, epochs: int) -> None:
        self.first, self.total, self.epochs = done, total, epochs
        self.started = self.shown = time.monotonic()
        self.bar: Any = None
        if sys.stderr.isatty() and ranks.rank() == 0:
            from rich import console, progress

            self.bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TextColumn("{task.fields[eta]}"),
                console=console.Console(stderr=True, soft_wrap=True),
                auto_refresh=False,  # its thread could hold a lock just when a worker is forked
                redirect_stdout=sys.stdout.isatty(),
                transient=True,
            )
            self.row = self.bar.add_task("starting", total=total, completed=done, eta="")

    def __enter__(self) -> Self:
        if self.bar:
            self.bar.start()
            self.bar.console.show_cursor(True)  # a kill would leave it hidden
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar:
            self.bar.stop()

    def _eta(self, done: int) -> str:
        if self.total is None:
            return f"step {done}"
        pace = (time.monotonic() - self.started) / max(1, done - self.first)
        return f"ETA {datetime.timedelta(seconds=round(pace * max(0, self.total - done)))}"

    def advance(self, done: int, epoch: int) -> None:
        """Show that `done` steps are finished, if it is time to show something."""
        if time.monotonic() - self.shown < (0.1 if self.bar else 30):
            return
        self.shown, label = time.monotonic(), f"epoch {epoch + 1}/{self.epochs}"
        if self.bar:
            eta = self._eta(done)
            self.bar.update(self.row, description=label, completed=done, eta=eta, refresh=True)
        else:
            steps = f"  step {done}/{self.total}" if self.total else ""
            log.info(f"{label}{steps}  {self._eta(done)}")

    def report(self, done: int, epoch: int, row: dict[str, float]) -> None:
        """Log the line that ends an epoch."""
        hidden = ("time/", "train/recent_loss", "train/lr/")
        values = [f"{k} {v:.4g}" for k, v in row.items() if not k.startswith(hidden)]
        waited = f"data wait {row['time/data_wait_share']:.0%}"
        line = "  ".join([f"epoch {epoch + 1}/{self.epochs}", *values, waited])
        log.info(line if self.bar else f"{line}  {self._eta(done)}")
        self.shown = self.shown if self.bar else time.monotonic()
