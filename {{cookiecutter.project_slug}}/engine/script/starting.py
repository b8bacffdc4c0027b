"""Starting the program: as a fork of the warm process where that changes nothing, or plainly."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import logging
import multiprocessing.util
import os
import signal
import sys
import types
import weakref
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NoReturn

import psutil

from engine.config import project
from engine.hardware import budget
from engine.hardware.threads import set_count, variables
from engine.process import child, stop, trees
from engine.process.entry_points import EXECUTE
from engine.process.launcher import Child, Launcher
from engine.script import program
from engine.storage.scratch import temporary_folder

log = logging.getLogger(__name__)

_OUR_PACKAGES = ("engine", "tasks", "recipes")  # a program often has an engine.py of its own


class Process:
    """The running program. It leads a process group, and writes to two pipes."""

    def __init__(self, argv: list[str], cwd: Path, threads: int, own: Mapping[str, str]) -> None:
        variables, parent = environment(threads, cwd, own), os.getpid()
        self.exits, self.launcher = contextlib.ExitStack(), None
        folder = self.exits.enter_context(temporary_folder())
        paths = folder / "stdout", folder / "stderr"
        for path in paths:
            os.mkfifo(path)
        self.stdout, self.stderr = (os.open(path, os.O_RDONLY | os.O_NONBLOCK) for path in paths)
        pipes = [self.exits.enter_context(path.open("wb")).fileno() for path in paths]
        if _may_fork(argv, cwd):
            sys.stdout.flush()
            with stop.shielding_children():
                if not (pid := os.fork()):
                    _become(argv, cwd, threads, variables, parent, *pipes)
            self.child = Child(pid)
        else:  # A supervisor ends all its descendants, even if this process is killed.
            self.launcher = self.exits.enter_context(Launcher())
            self.child = self.launcher.start(EXECUTE, argv, cwd, variables, output=paths)
        self.pid = self.child.pid

    def poll(self) -> int | None:
        """Return its exit status once it has ended, which is -N after signal N."""
        if self.launcher:
            self.launcher.wait(0)
        elif (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.child.exit_status = os.waitstatus_to_exitcode(ended[1])
        return self.child.exit_status

    def close(self) -> None:
        """End what is left of it."""
        trees.kill_group(self.pid)
        self.exits.close()


def environment(threads: int, cwd: Path, own: Mapping[str, str]) -> dict[str, str]:
    environment = os.environ | variables(threads) | {"PWD": str(cwd), **own}
    if path := environment.pop("PYTHONPATH", ""):  # a Slurm job has the saved copy there
        saved = str(project.CODE) if project.CODE != project.PROJECT else None
        if kept := [each for each in path.split(os.pathsep) if each != saved]:
            environment["PYTHONPATH"] = os.pathsep.join(kept)
    return environment | {"PYTHONUNBUFFERED": "1"}  # so that its metrics arrive as it runs


def _may_fork(argv: list[str], cwd: Path) -> bool:
    if not (child.is_fork and (place := program.python_file(argv))):
        return False
    imports = program.Imports.of(cwd / argv[place])
    loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__", *_OUR_PACKAGES}
    reasons = [
        f"it sets variables before it imports {name}" for name in sorted(imports.late & loaded)
    ]
    reasons += [
        f"it has a {n} module of its own" for n in loaded if program.hides(imports.folder, n)
    ]
    reasons += ["the trial has threads"] if psutil.Process().num_threads() > 1 else []
    if reasons:
        log.info(f"The program gets a fresh interpreter, because {reasons[0]}.")
    return not reasons


def _become(
    argv: list[str], cwd: Path, threads: int, environment: dict[str, str], parent: int, *pipes: int
) -> NoReturn:
    """Make this fork what `python file.py` would be, run the file, and exit as Python does."""
    status = 1
    try:
        os.setpgid(0, 0)
        trees.die_with(parent)
        faulthandler.disable()  # It would bury the program's last words under the engine's stack.
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        set_count(threads)
        budget.reuse_freed_memory()
        _redirect(pipes)
        sys.orig_argv, sys.argv = argv, argv[program.python_file(argv) :]
        _forget_the_engine(Path(sys.argv[0]).resolve().parent)
        _own_exit()
        status = _run_main(os.path.abspath(sys.argv[0]))
        ctypes.pythonapi.Py_Exit(status)  # joins threads, runs atexit, and flushes unclosed files
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)  # a fork must never return into the engine


def _redirect(pipes: tuple[int, ...]) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, (name, pipe) in enumerate(zip(["stdout", "stderr"], pipes, strict=True), 1):
        os.dup2(pipe, descriptor)
        raw, first = io.FileIO(descriptor, "w", closefd=False), getattr(sys, f"__{name}__")
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, first.encoding, first.errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _forget_the_engine(folder: Path) -> None:
    sys.meta_path[:] = [f for f in sys.meta_path if type(f).__module__ != project.__name__]
    own = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    ours = {"", str(project.CODE), str(project.PROJECT), *own}
    sys.path[:] = [str(folder), *map(os.path.abspath, own), *(p for p in sys.path if p not in ours)]
    for registry in (sys.modules, logging.root.manager.loggerDict):
        for name in [name for name in registry if name.partition(".")[0] in _OUR_PACKAGES]:
            del registry[name]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop.SIGNALS)


def _own_exit() -> None:
    """Have the exit tidy up after the program alone, since other trials share the rest."""
    gc.freeze()
    atexit._clear()
    weakref.finalize._registry.clear()  # type: ignore[attr-defined]
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def _run_main(file: str) -> int:
    """Run the file as `__main__`, which unlike runpy's stays in place until the exit."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __loader__=loader, __cached__=None, __annotations__={})
    vars(main)["__builtins__"] = sys.modules["builtins"]
    try:
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__ and error.__traceback__.tb_next  # without this function
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
