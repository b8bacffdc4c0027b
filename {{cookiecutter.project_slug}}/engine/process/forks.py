"""Short-lived forks of a training process, in which nothing that happens leaves a trace on it."""

import contextlib
import multiprocessing
import os
import pickle
import stat
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from engine.hardware import threads
from engine.process import trees

T = TypeVar("T")
SUPPORTED = sys.platform == "linux"
FORK_SECONDS = 30.0  # a fork has one thread and no GPU, and a library may hang in it


def in_fork(function: Callable[[], T], patient: bool = False) -> T | None:
    """Return what `function` gives in a copy of this process, or None if that fails in any way.

    The caller then calls the function itself. That shows a real error with its traceback, and it
    serves code that cannot run in a fork, such as any that uses CUDA. It fails after
    `FORK_SECONDS`, or if `patient`, once the fork has not moved for so long.
    """
    if not SUPPORTED:
        return None
    reader, writer = multiprocessing.Pipe(duplex=False)
    arguments = (function, writer, os.getpid())
    child = multiprocessing.get_context("fork").Process(target=_answer, args=arguments)
    with reader, contextlib.suppress(OSError, EOFError, pickle.PickleError, psutil.Error):
        with writer:
            child.start()
        try:
            process, seen = psutil.Process(child.pid), None
            while not reader.poll(FORK_SECONDS):
                before, seen = seen, (process.cpu_times(), process.num_ctx_switches())
                if not patient or seen == before:
                    return None
            result: T = pickle.loads(reader.recv_bytes())
            return result
        finally:
            child.kill()
            child.join()
    return None


def _answer(function: Callable[[], Any], writer: Any, parent_pid: int) -> None:
    with contextlib.suppress(BaseException):
        trees.die_with(parent_pid)
        sys.breakpointhook = lambda *_, **__: os._exit(1)  # the caller has the terminal for it
        unshare_files(close_sockets=True)
        threads.set_count(1)  # the parent's OpenMP threads do not exist here
        writer.send_bytes(pickle.dumps(function()))


def unshare_files(close_sockets: bool = False) -> None:
    """Give a fork its own position in each file that its parent has open for reading.

    Otherwise a seek in one process moves the others' next read. A socket cannot be opened anew.
    """
    if sys.platform != "linux":
        return
    import fcntl

    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2}:
        with contextlib.suppress(OSError):
            kind, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(kind) and not flags & (os.O_WRONLY | os.O_APPEND):
                own = os.open(f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISSOCK(kind) and close_sockets:
                own = os.open(os.devnull, os.O_RDONLY)
            else:
                continue
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)
