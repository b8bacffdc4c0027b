"""Noticing when other programs hold the cores that this one may use."""

import contextlib
import logging
import math
import os
import sys
import time

import psutil

from engine.hardware import budget

log = logging.getLogger(__name__)

CROWDED = 0.45  # of our cores. One busy process on two takes just under half


class Meter:
    """Measures the load since it was made. This process and its descendants do not count."""

    def __init__(self) -> None:
        self.started, self.seconds = time.monotonic(), _idle_or_own_seconds()

    def held_by_others(self) -> float:
        """Return how many of our cores other programs have kept busy, on average."""
        free = (_idle_or_own_seconds() - self.seconds) / (time.monotonic() - self.started)
        return max(0, budget.cpu_cores() - max(0, free))


class Watcher:
    """Says once that the machine is busy. Call `look` as often as you like."""

    def __init__(self) -> None:
        self.meter: Meter | None = None
        self.due = math.inf

    def start(self, seconds: float = 0.5) -> None:
        """Begin a measurement of at least this length. Until the first, `look` does nothing."""
        self.meter = Meter()
        self.due = self.meter.started + seconds

    def look(self) -> None:
        if not self.meter or time.monotonic() < self.due:
            return
        held, cores = self.meter.held_by_others(), budget.cpu_cores()
        if held < CROWDED * cores:
            return self.start(seconds=30)
        self.meter = None
        log.info(f"Other programs hold {held:.1f} of our {cores} core(s), which slows this down.")


watcher = Watcher()  # only a command starts it, since trials and ranks would count each other


def _idle_or_own_seconds() -> float:
    """Return the time for which the cores in our affinity mask have been idle or worked for us."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(cores))
    ours = [cores[number] for number in allowed] if max(allowed) < len(cores) else cores
    seconds = sum(core.idle + getattr(core, "iowait", 0) for core in ours)
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # its own, and its ended children's
    return float(seconds)
