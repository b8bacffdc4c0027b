"""`isolated()`: any function in a process of its own."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from engine.config.project import current_code
from engine.hardware import budget, threads
from engine.process import log_relay
from engine.process.calls import Call
from engine.process.entry_points import TORCH
from engine.process.launcher import Launcher
from engine.storage.scratch import temporary_folder

T = TypeVar("T")

# Launchers stay warm between calls. Each call takes one out, so threads never share it.
_idle: dict[tuple[int, bool, Path], list[Launcher]] = {}


def isolated(fn: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any) -> T:
    """Run `fn(*args, **kwargs)` in a new process and return its result.

    Its whole tree is gone afterwards, and what it prints and logs reaches the caller.
    An exception comes back with the child's traceback as its cause. Raises `ChildProcessError` if
    the child dies, and `TimeoutError` after `timeout` seconds, counted from the child's start.
    """
    return call_isolated(partial(fn, **kwargs), args, timeout, saves_on_interrupt=False)


def call_isolated(
    fn: Callable[..., T], args: tuple[Any, ...], timeout: float | None, saves_on_interrupt: bool
) -> T:
    uses_torch = "torch" in sys.modules
    idle = _idle.setdefault((os.getpid(), uses_torch, current_code()), [])
    try:
        launcher = idle.pop()
    except IndexError:
        launcher = Launcher([Call.__module__, *(TORCH if uses_torch else ())])
    launcher.warm_up()
    with temporary_folder() as folder:
        out, err, records = folder / "stdout", folder / "stderr", folder / "records"
        with (
            out.open("w+", errors="replace") as printed,
            err.open("w+", errors="replace") as log,
            records.open("w+b") as logged,
        ):

            def relay() -> None:
                """Print the child's output through our sys.stdout, which a notebook shows."""
                print(printed.read(), end="")
                print(log.read(), end="", file=sys.stderr)
                log_relay.receive(logged)

            function = partial(_in_child, fn, args, records, log_relay.settings())
            call = Call(launcher, folder, function, (out, err))
            try:
                return cast(T, call.wait(timeout, relay, saves_on_interrupt))
            finally:
                idle.append(launcher)


def _in_child(
    fn: Callable[..., T],
    args: tuple[Any, ...],
    records: Path,
    loggers: dict[str, log_relay.Setting],
) -> T:
    log_relay.send(records, loggers)
    threads.set_count(threads.default_count(budget.cpu_cores()))  # the warm process has one
    return fn(*args)
