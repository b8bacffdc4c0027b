"""The warm process. It imports libraries once, forks a child for each request, and cleans up.

It must stay fit to fork: no threads, no CUDA, no data. It lives in its own session, so that it
outlives a killed launcher just long enough to end every descendant.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

import psutil

from engine.config.project import CODE
from engine.process import child, stop, streams, trees
from engine.process.warm_up import warm_up
from engine.storage import scratch


def main(handle: int, launcher_pid: int, preload: Sequence[str]) -> None:
    pipe = getattr(connection, "PipeConnection", connection.Connection)(handle)
    trees.die_with(launcher_pid)  # an import can hang, and there are no children to end yet
    if preload and (reason := warm_up(preload)):
        pipe.send(("unsafe", reason))
        return
    trees.die_with(None)
    trees.adopt_orphans()
    pipe.send(("ready",))
    children: dict[int, subprocess.Popen[bytes] | None] = {}
    waiter, pauses = _Waiter(pipe), _Pauses(launcher_pid)
    try:
        # The pipe closes when the launcher dies, unless a fork of the launcher still holds it.
        while os.getppid() == launcher_pid:
            has_request = waiter.has_request()
            pauses.follow()
            if has_request:
                match pipe.recv():
                    case ("start", request):
                        process = None if preload else _spawn(request)
                        pid = process.pid if process else _fork(request, waiter)
                        children[pid] = process
                        pipe.send(("started", pid))
                    case ("signal", pid, signum) if pid in children:
                        os.kill(pid, signum)
                    case ("kill", pid) if pid in children:
                        trees.kill_tree(pid)
                    case ("clock",):
                        pipe.send(("clock", time.monotonic() - pauses.seconds))
                    case ("close",):
                        break
            for pid, process in list(children.items()):
                status, peak_mb = (process.poll(), 0.0) if process else _poll(pid)
                if status is not None:
                    del children[pid]
                    trees.kill_group(pid)
                    _end_strays(keep=set(children))
                    pipe.send(("exited", pid, status, peak_mb))
    finally:
        for pid in children:
            trees.kill_tree(pid)
        _end_strays(keep=set())


class _Pauses:
    """Stops all descendants while the launcher is stopped. Ctrl-Z does not reach their sessions."""

    def __init__(self, launcher_pid: int) -> None:
        self.launcher = psutil.Process(launcher_pid)
        self.stopped: set[psutil.Process] = set()
        self.seconds, self.looked = 0.0, time.monotonic()

    def follow(self) -> None:
        self.seconds += time.monotonic() - self.looked if self.stopped else 0
        self.looked = time.monotonic()
        with contextlib.suppress(psutil.Error):  # what a process's end cuts short is done next time
            if self.launcher.status() != psutil.STATUS_STOPPED:
                while self.stopped:
                    self.stopped.pop().resume()
            elif not self.stopped:
                while new := set(psutil.Process().children(recursive=True)) - self.stopped:
                    for process in new:
                        self.stopped.add(process)
                        with contextlib.suppress(psutil.Error):
                            process.suspend()


class _Waiter:
    """Sleeps until a request comes or a child ends. Polling would take CPU from the children."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        if sys.platform != "win32":
            self.ended, self.notice = os.pipe()
            os.set_blocking(self.notice, False)
            self.old_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
            self.old_wakeup = signal.set_wakeup_fd(self.notice, warn_on_full_buffer=False)

    def has_request(self) -> bool:
        if sys.platform == "win32":
            return bool(self.pipe.poll(0.01))
        ready = connection.wait([self.pipe, self.ended], timeout=0.25)
        if self.ended in ready:
            os.read(self.ended, 4096)
        return self.pipe in ready

    def close(self) -> None:
        """Undo the set-up in a fork, which must find its signals as a fresh interpreter would."""
        signal.set_wakeup_fd(self.old_wakeup)
        signal.signal(signal.SIGCHLD, self.old_handler or signal.SIG_DFL)
        os.close(self.ended)
        os.close(self.notice)
        self.pipe.close()


def _fork(request: child.Request, waiter: _Waiter) -> int:
    supervisor_pid = os.getpid()
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    child.is_fork = True
    waiter.close()
    os.setsid()
    atexit._clear()
    # Python reseeds `random` in a fork; these two would give every child the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    child.run(request, supervisor_pid)


def _spawn(request: child.Request) -> subprocess.Popen[bytes]:
    command, env = [sys.executable, "-m", child.__name__, str(os.getpid())], request.environment
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, cwd=CODE, env=env, start_new_session=True
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        pickle.dump(request, process.stdin)
    return process


def _poll(pid: int) -> tuple[int | None, float]:
    """Return a forked child's exit status and peak memory, which it cannot report in a crash."""
    done, status, usage = os.wait4(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if done else None, round(usage.ru_maxrss / 1024, 1)


def _end_strays(keep: set[int]) -> None:
    """Kill the orphans that we have adopted. A child that is still alive adopts its own."""
    for _ in range(100):  # each round brings us the children of those just killed
        strays = [each for each in psutil.Process().children() if each.pid not in keep]
        if not strays:
            return
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                stray.kill()
        if psutil.wait_procs(strays, timeout=2)[1]:
            return  # stuck in the kernel; the kill takes effect when it comes out


if __name__ == "__main__":
    if hasattr(signal, "pthread_sigmask"):  # a scheduler signals every process of a job
        signal.pthread_sigmask(signal.SIG_BLOCK, stop.SIGNALS)
    streams.protect()
    os.chdir(sys.argv[3])  # it was started in the folder of its code
    with contextlib.suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[4:])
    scratch.remove_abandoned()
    os._exit(0)
