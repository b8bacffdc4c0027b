"""The first and last code of every child, forked or fresh."""

import atexit
import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from engine.config.project import CODE, PROJECT
from engine.errors import InputError, exit_status
from engine.process import stop, streams, trees
from engine.storage import locks

is_fork = False  # of the warm process


@dataclass(frozen=True)
class Request:
    target: str  # "module:function"
    arguments: bytes  # pickled, since the supervisor must not import what they are made of
    output: tuple[str, str] | None  # files for stdout and stderr; None inherits them
    environment: dict[str, str]
    cwd: str
    sys_path: list[str]
    pins: dict[Path, int]  # the folders that it may write in only while they are the same


def run(request: Request, supervisor_pid: int) -> NoReturn:
    status = 1
    try:
        try:
            status = exit_status(lambda: _call(request, supervisor_pid))
        except SystemExit as leaving:
            code = leaving.code
            status = code if isinstance(code, int) else int(code is not None)
        _finish_threads(seconds=60 if status == 0 else 2)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        # Whatever happens: a fork must never unwind into the supervisor's code. It also saves the
        # second that tearing down torch would take.
        os._exit(status)


def _finish_threads(seconds: float) -> None:
    """Wait for the other threads, as Python does at exit. One may still be saving or uploading."""
    deadline = time.monotonic() + seconds
    # Idle thread pools end through these hooks, which come before those of atexit.
    hooks = [threading.Thread(target=hook) for hook in getattr(threading, "_threading_atexits", [])]
    for hook in hooks:
        hook.start()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


def _call(request: Request, supervisor_pid: int) -> None:
    trees.die_with(supervisor_pid)
    trees.adopt_orphans()
    streams.protect()
    locks.pins.update(request.pins)
    locks.verify()
    for descriptor, path in enumerate(request.output or (), 1):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()  # a segfault leaves its Python stack in the log
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.environment)
    added = [each for each in sys.path if each not in request.sys_path]  # by a preloaded task
    # A copy comes first, for the sake of processes that multiprocessing starts with this path.
    sys.path[:] = [*([str(CODE)] if CODE != PROJECT else []), *request.sys_path, *added]
    stop.listen()
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop.SIGNALS)
    pkgutil.resolve_name(request.target)(*pickle.loads(request.arguments))


def execute(argv: list[str], cwd: Path, environment: dict[str, str]) -> None:
    """Become another program, which gets no input."""
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(signum, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        os.chdir(cwd)
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        raise InputError(f"Cannot run {argv[0]}: {error.strerror}.") from None


if __name__ == "__main__":
    run(pickle.load(sys.stdin.buffer), int(sys.argv[1]))
