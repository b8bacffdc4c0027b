"""Spares the supervisor of a sweep or of ranks its import of torch, which takes five seconds.

A command that is a fork of the tests' warm process has torch already. So its supervisor is forked
from it, and runs `python -m engine.process.supervisor` without the exec. It is still a process of
its own, which imports the engine and the task anew from the folder that it was given. The
same goes for the children that such a supervisor would start as new interpreters.
"""

import atexit
import functools
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback

LIBRARIES = (sys.prefix, sys.base_prefix)


def install():
    finders, plain_init = list(sys.meta_path), subprocess.Popen.__init__

    def init(self, args, *more, **options):
        if is_the_engines(args) and not has_native_threads():
            options["preexec_fn"] = functools.partial(run_module, args, options, finders)
        plain_init(self, args, *more, **options)

    subprocess.Popen.__init__ = init


def is_the_engines(args):
    is_module = isinstance(args, list) and args[:2] == [sys.executable, "-m"]
    return is_module and args[2].endswith((".process.supervisor", ".process.child"))


def has_native_threads():
    """A fork would hang in a thread pool that its parent has started."""
    return len(os.listdir("/proc/self/task")) > threading.active_count()


def run_module(args, options, finders):
    """Drop what an exec would, but for the libraries, and run the module. It never returns."""
    try:
        gc.freeze()  # a collected file of the parent's would close a number that is in use again
        gc.enable()
        atexit._clear()
        (kept,) = options.get("pass_fds", [2])
        os.closerange(3, kept)
        os.closerange(kept + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        signal.set_wakeup_fd(-1)
        for signum in signal.valid_signals():
            if callable(signal.getsignal(signum)):
                signal.signal(signum, signal.SIG_DFL)
        os.environ.clear()
        os.environ.update(options["env"])
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        for name in ("", "engine", "tasks", "recipes"):
            logging.getLogger(name).handlers.clear()
        _parents_modules = forget_the_project()
        sys.meta_path[:] = finders
        sys.path[:] = [os.getcwd(), *(path for path in sys.path if str(path).startswith(LIBRARIES))]
        sys.path_importer_cache.clear()
        sys.argv[:] = args[2:]
        runpy.run_module(args[2], run_name="__main__", alter_sys=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def forget_the_project():
    """Remove and return the modules that lie in the folders of the parent's code."""
    project = sys.modules.get("engine.config.project")  # The first release has none.
    roots = project.roots() if project else ()
    code = os.path.dirname(*sys.modules["engine"].__path__)
    folders = tuple(f"{folder}{os.sep}" for folder in (code, *roots))
    files = {
        name: getattr(each, "__dict__", {}).get("__file__") for name, each in sys.modules.items()
    }
    return [sys.modules.pop(name) for name, file in files.items() if str(file).startswith(folders)]
