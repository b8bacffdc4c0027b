"""Handling SIGINT, SIGTERM, SIGHUP and SIGUSR1. One asks for a clean stop; a second forces it.

The first raises `Interrupted` on the spot, except inside `deferred()`, where the code looks at
`requested()` at the points where it can stop cleanly.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from engine.errors import Interrupted

SIGNALS = [each for each in signal.Signals if each.name[3:] in ("INT", "TERM", "HUP", "USR1")]
_HANGUP = getattr(signal, "SIGHUP", None)
ECHO_SECONDS = 0.05  # `timeout` and make pass on a signal that their group has had already

_first = 0
_deferring = False
_on_second: list[Callable[[int], None]] = [lambda signum: os._exit(128 + signum)]


def listen() -> None:
    """Handle the signals for the life of a child process. Its starter answers a second signal."""
    for signum in SIGNALS:
        if signum != _HANGUP or signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
            signal.signal(signum, _handle)


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Handle the signals during a command, and then restore the handlers for a notebook's sake."""
    global _first
    earlier = {signum: signal.getsignal(signum) for signum in SIGNALS}
    # A Python handler waits while the main thread is inside a long C call. A thread need not.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier_wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    thread = threading.Thread(target=_await_second, args=(reader,), daemon=True)
    thread.start()
    try:
        listen()
        yield
    finally:
        for signum, handler in earlier.items():
            signal.signal(signum, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(earlier_wakeup)
        with reader, writer:
            writer.send(b"\0")
            thread.join()
        _first = 0


def _stop_listening() -> None:
    """Reset the handlers in a task's own forks, such as a Pool's, so that SIGTERM ends them."""
    for signum in SIGNALS:
        if signal.getsignal(signum) is _handle:
            signal.set_wakeup_fd(-1)
            signal.signal(signum, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)


def _handle(signum: int, frame: object) -> None:
    global _first
    if not _first:
        _first = signum
        if not _deferring:
            raise Interrupted(signum)


def _await_second(reader: socket.socket) -> None:
    first_at = None
    while signum := reader.recv(1)[0]:
        if signum in SIGNALS and signum != _HANGUP:  # a closing terminal sends that several times
            first_at = first_at or time.monotonic()
            if time.monotonic() - first_at > ECHO_SECONDS:
                _on_second[-1](signum)


def requested() -> int:
    """Return the number of the signal that asked us to stop, or 0."""
    return _first


def check() -> None:
    if _first:
        raise Interrupted(_first)


@contextlib.contextmanager
def deferred(deferring: bool = True) -> Iterator[None]:
    global _deferring
    before, _deferring = _deferring, deferring
    try:
        yield
    finally:
        _deferring = before


@contextlib.contextmanager
def on_second(action: Callable[[int], None]) -> Iterator[None]:
    """Have a second signal call `action`, in another thread, instead of exiting."""
    _on_second.append(action)
    try:
        yield
    finally:
        _on_second.pop()


@contextlib.contextmanager
def on_continue(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before any other code, whenever the process goes on after a suspension."""
    if not hasattr(signal, "SIGCONT"):
        yield
        return
    before = signal.signal(signal.SIGCONT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGCONT, before or signal.SIG_DFL)


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Block these signals for the processes started in the block, even if sent to the group."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
