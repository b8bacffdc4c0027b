"""Measuring and ending whole process trees, and tying a child's life to its parent's."""

import contextlib
import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable

import psutil

from engine.hardware.budget import MB

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with(parent_pid: int | None) -> None:
    """Have the kernel kill this process when its parent dies, even while it is blocked."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if parent_pid else 0)
        if parent_pid and os.getppid() != parent_pid:  # it died before we asked
            os._exit(1)


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so not even a daemon leaves the tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_tree(pid: int) -> None:
    """Kill a process that leads its own group, that group, and descendants that left it."""
    members = []
    with contextlib.suppress(psutil.Error):
        members = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    kill_group(pid)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()


def kill_group(leader_pid: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader_pid, signal.SIGKILL)


def memory_mb(pids: Iterable[int]) -> dict[int, float]:
    """For each process, its own RAM and what its descendants hold beyond the pages they share."""
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    totals = {}
    for pid in pids:
        total, family = 0, list(children[pid])
        with contextlib.suppress(psutil.Error):
            total = psutil.Process(pid).memory_info().rss
        for member in family:
            family += children[member.pid]
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().uss
        totals[pid] = round(total / MB, 1)
    return totals
