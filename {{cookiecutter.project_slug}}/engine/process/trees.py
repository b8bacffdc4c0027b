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


def die_with(parent_pid: int | None) -> None:
    """Have the kernel kill this process when its parent dies, even while it is blocked."""
    if sys.platform == "linux":
        signum = ctypes.c_ulong(signal.SIGKILL if parent_pid else 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signum, 0, 0, 0)
        if parent_pid and os.getppid() != parent_pid:  # it died before we asked
            os._exit(1)


def adopt_orphans() -> None:
    """Adopt the descendants whose parent dies, so that not even a daemon leaves the tree."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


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


def own_mb(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return float(psutil.Process(pid).memory_info().rss) / MB
    return 0.0


def descendants_mb(pids: Iterable[int]) -> dict[int, float]:
    """Return the unshared memory of each process's descendants. This reads every process."""
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    totals = dict.fromkeys(pids, 0.0)
    for pid in totals:
        family = list(children[pid])
        for member in family:
            family += children[member.pid]
            with contextlib.suppress(psutil.Error):
                totals[pid] += member.memory_full_info().uss / MB
    return totals
