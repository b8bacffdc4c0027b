"""Importing libraries in the supervisor, and finding out whether it can still fork."""

import contextlib
import gc
import os
import pkgutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

_THREADS = "/proc/self/task"  # only Linux warms up


def warm_up(names: Sequence[str]) -> str:
    """Import the modules, or names in them. Returns why forking is unsafe afterwards, if it is."""
    gc.disable()  # collections find nothing during imports, and take a fifth of their time
    for name in names:
        # The child meets any error again, and has a log to show it.
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            return f"importing {name} starts CUDA"
        if threads := _other_threads():
            return f"importing {name} starts threads ({', '.join(sorted(set(threads)))})"
    gc.freeze()  # otherwise each child's first collection copies every page that holds an object
    gc.enable()
    return ""


def _other_threads() -> list[str]:
    """Return their names: Python's, or else the system's."""
    known = {str(thread.native_id): thread.name for thread in threading.enumerate()}
    names = []
    for id in set(os.listdir(_THREADS)) - {str(os.getpid())}:
        with contextlib.suppress(OSError):  # it has just ended
            names.append(known.get(id) or Path(_THREADS, id, "comm").read_text().strip())
    return names
