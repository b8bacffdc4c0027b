"""Starting the ranks of a DDP run on this machine, and ending them together."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from engine.config.project import task_module
from engine.config.sections import Config
from engine.errors import Interrupted, RunError
from engine.hardware import load
from engine.process import entry_points, stop
from engine.process.calls import Call
from engine.process.launcher import Launcher
from engine.storage.logs import log_to_stderr
from engine.storage.scratch import temporary_folder
from engine.training.devices import ranks
from engine.training.devices.choosing import Placement

T = TypeVar("T")
GRACE_SECONDS = 5.0  # for the other ranks to end by themselves, once one has failed


def on_each_rank(placement: Placement, config: Config, function: Callable[[], T]) -> T:
    """Call `function` on every rank. Returns rank 0's result, or raises the first failure."""
    if not placement.starts_ranks:
        return function()
    preload = [*entry_points.RANK_IMPORTS, task_module(config.task)]
    timeout = config.hardware.rank_timeout_seconds
    with contextlib.ExitStack() as stack:
        (launcher := stack.enter_context(Launcher(preload))).warm_up()
        calls, meeting = [], stack.enter_context(temporary_folder())
        stack.callback(launcher.close)  # before their folder goes
        # They meet through a file, as torch's TCP store would listen on every interface. Their
        # own connections then take free ports on loopback.
        joined = partial(_as_rank, placement, timeout, str(meeting / "store"), function)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        shared = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
        shared["WORLD_SIZE"] = str(placement.ranks)
        for rank in range(placement.ranks):
            environment = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            (folder := meeting / str(rank)).mkdir()
            calls.append(Call(launcher, folder, joined, environment=environment))
        with stop.deferred(), stop.on_second(lambda _: launcher.kill_all()):
            ended = _wait_for(launcher, calls)
        # The other ranks' errors only follow from the first.
        for call in sorted(ended, key=Call.ended_at):
            try:
                call.result()
            except ChildProcessError:
                stop.check()
                raise RunError(f"Rank {calls.index(call)} {call.child.ending()}.") from None
        result: T = calls[0].result()
        return result


def _wait_for(launcher: Launcher, calls: list[Call]) -> list[Call]:
    """Wait for the ranks, passing signals on, and return those that ended by themselves."""
    deadline, forwarded = None, False
    while deadline is None or time.monotonic() < deadline:
        ended = [call for call in calls if call.child.exit_status is not None]
        if len(ended) == len(calls):
            break
        if stop.requested() and not forwarded:
            forwarded = True
            for call in calls:
                launcher.signal(call.child, stop.requested())
        if deadline is None and any(_has_failed(call) for call in ended):
            deadline = time.monotonic() + GRACE_SECONDS
        launcher.wait(0.05)
        load.watcher.look()
    return ended


def _has_failed(call: Call) -> bool:
    try:
        call.result()
    except (Exception, Interrupted, SystemExit):
        return True
    return False


def _as_rank(placement: Placement, timeout: float, store: str, function: Callable[[], T]) -> T:
    ranks.join(placement.device, timeout, store)
    log_to_stderr(logging.ERROR if ranks.rank() else logging.INFO)
    return function()
