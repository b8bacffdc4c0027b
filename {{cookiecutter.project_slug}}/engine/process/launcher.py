"""The one way to start a child: as a new process in its own group, under a supervisor."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engine.config import project
from engine.errors import RunError
from engine.hardware import gpus, threads
from engine.process import trees
from engine.process.child import Request
from engine.process.entry_points import LEAVE_THE_DRIVER_ALONE, SUPERVISOR
from engine.storage import locks

log = logging.getLogger(__name__)


@dataclass
class Child:
    pid: int
    exit_status: int | None = None  # -N after signal N
    peak_mb: float = 0.0  # known once a forked child has ended

    def ending(self) -> str:
        assert self.exit_status is not None
        if self.exit_status >= 0:
            return f"exited with status {self.exit_status}"
        number = -self.exit_status
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        hint = ", as the kernel does when RAM runs out" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"


class Launcher:
    """With modules to preload, children are forked from a process that has imported them.

    Without, or where that is unsafe, each is a fresh interpreter. The caller is never forked.
    They take their code from the saved copy `code`, or else from where the caller does.
    """

    def __init__(self, preload: Sequence[str] = (), code: Path | None = None) -> None:
        self.code = code or project.current_code()
        self.preload = tuple(preload) if sys.platform == "linux" else ()
        if self.preload and gpus.has_driver():  # each child imports the rest, once it has its card
            self.preload = tuple(n for n in preload if n.split(".")[0] in LEAVE_THE_DRIVER_ALONE)
        self._children: dict[int, Child] = {}
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._pipe: Any = None
        self._sending = threading.Lock()  # a second signal kills from another thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(
        self,
        target: str,
        *arguments: Any,
        output: tuple[Path, Path] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Child:
        """Call the function "module:function" in a new process."""
        files = output and (str(output[0]), str(output[1]))
        variables = self._environment(environment or {})
        request = Request(
            target, pickle.dumps(arguments), files, variables, os.getcwd(), sys.path, locks.pins
        )
        for _ in range(2):  # the supervisor itself may have been killed since its last child
            self.warm_up()
            self._send("start", request)
            while (message := self._receive()) and message[0] != "started":
                pass
            if message:
                return self._children.setdefault(message[1], Child(message[1]))
        raise RunError("Cannot start a process: its supervisor keeps dying.")

    def clock(self) -> float:
        """Return seconds that stand still while Ctrl-Z holds this process and its children."""
        if self._supervisor:
            self._send("clock")
            while message := self._receive():
                if message[0] == "clock":
                    return float(message[1])
        return time.monotonic()

    def wait(self, seconds: float) -> None:
        """Wait until a child has ended with all its descendants, but no longer than this."""
        while self._supervisor and self._pipe.poll(seconds):
            self._receive()
            seconds = 0

    def signal(self, child: Child, signum: int) -> None:
        self._send("signal", child.pid, signum)

    def kill(self, child: Child) -> None:
        self._send("kill", child.pid)

    def kill_all(self) -> None:
        for child in list(self._children.values()):
            self.kill(child)

    def close(self) -> None:
        """End every child's tree, and the supervisor."""
        if not self._supervisor:
            return
        self._send("close")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(10 if self._children else 0.1)
        self._supervisor.kill()
        self._supervisor.wait()
        self._pipe.close()
        self._supervisor = None
        while self._children:
            _, child = self._children.popitem()
            trees.kill_group(child.pid)
            child.exit_status = -9

    def warm_up(self) -> None:
        """Start the supervisor, unless it is running, and wait until it is ready."""
        if self._supervisor:
            return
        locks.verify()  # the code may lie in a folder that has been moved
        self._pipe, theirs = multiprocessing.Pipe()
        handle = theirs.fileno()
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
        inherit: Any = {"close_fds": False} if sys.platform == "win32" else {"pass_fds": [handle]}
        arguments = [str(handle), str(os.getpid()), os.getcwd(), *self.preload]
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-m", SUPERVISOR, *arguments],
                stdin=subprocess.DEVNULL,
                cwd=self.code,
                env=self._environment(_STAY_FIT_TO_FORK),
                start_new_session=True,
                **inherit,
            )
        message = self._receive() or ("unsafe", "the process that imported the libraries died")
        if message[0] == "unsafe":
            self.close()
            if not self.preload:
                raise RunError("Cannot start the supervisor process.")
            log.warning(f"Starting fresh interpreters, which is slower, because {message[1]}.")
            self.preload = ()
            self.warm_up()

    def _environment(self, own: Mapping[str, str]) -> dict[str, str]:
        inherited = {**os.environ, **threads.without_spinning()}
        return {**inherited, **own, **project.environment_for(self.code)}

    def _send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_receive` notices a dead supervisor
            self._pipe.send(message)

    def _receive(self) -> tuple[Any, ...] | None:
        try:
            message: tuple[Any, ...] = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            return None
        if message[0] == "exited":
            child = self._children.pop(message[1])
            child.exit_status, child.peak_mb = message[2:]
        return message


# No thread pools at import, and `torch.cuda.is_available()` asks NVML rather than starting CUDA.
_STAY_FIT_TO_FORK = dict.fromkeys([*threads.COUNT_VARIABLES, "PYTORCH_NVML_BASED_CUDA_CHECK"], "1")
# pandas imports pyarrow if it is installed, whose allocator would start a thread.
_STAY_FIT_TO_FORK["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
