"""A fork of the warm process that starts as from a shell, and that nobody tidies up after.

The warm process ends whatever its child leaves behind. So that child is only a keeper here: it
forks the command, reports on it, and outlives it until the end of the test.
"""

import contextlib
import gc
import os
import pickle
import pkgutil
import signal
import sys
from dataclasses import dataclass, field

import harness

NAMES = ("stdin", "stdout", "stderr")


@dataclass
class Shell:
    """What a shell can set up for a command."""

    streams: dict = field(default_factory=dict)  # 0, 1 or 2: a descriptor of the test's, or None
    job: bool = False  # a process group without a session of its own, so that Ctrl-Z stops it
    nohup: bool = False
    owner: int = field(default_factory=os.getpid)  # of the descriptors


def serve(names, pipe):
    """Import more than the warm process has, and fork a keeper for each request in a named pipe."""
    gc.disable()
    for name in names:
        with contextlib.suppress(Exception):  # the command meets it again, and has a log to show it
            pkgutil.resolve_name(name)
    gc.freeze()
    gc.enable()
    while True:
        arguments, output, environment, folder = pickle.loads(pipe.read_bytes())
        if not os.fork():
            break
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(output, 1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), number)
    keep(*arguments)


def keep(argv, shell, pid_file, status_file):
    if not (command := os.fork()):
        start_afresh(shell)
        report(pid_file, os.getpid())
        try:
            return harness.run_script(argv, shell.nohup)
        finally:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()  # which fails the command, as it would at an interpreter's exit
    with contextlib.suppress(ChildProcessError):
        while True:  # the command's orphans come to us too
            pid, status = os.wait()
            if pid == command:
                report(status_file, os.waitstatus_to_exitcode(status))


def report(file, number):
    (draft := file.with_suffix(".draft")).write_text(str(number))
    draft.rename(file)


def start_afresh(shell):
    """Undo what the engine has done for the keeper, so that the command has to do it itself."""
    os.setpgid(0, 0) if shell.job else os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if child := sys.modules.get("engine.process.child"):
        child.is_fork = False
    for number, theirs in shell.streams.items():
        if theirs is not None:
            mode = os.O_WRONLY if number else os.O_RDONLY
            os.dup2(ours := os.open(f"/proc/{shell.owner}/fd/{theirs}", mode | os.O_NOCTTY), number)
            os.close(ours)
    for number, name in enumerate(NAMES):
        if shell.streams.get(number, number) is None:
            os.close(number)
            stream = None
        else:
            stream = open(number, "w" if number else "r", buffering=1, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
