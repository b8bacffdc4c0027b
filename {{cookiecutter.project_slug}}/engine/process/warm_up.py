"""Importing libraries in the supervisor, and finding out whether it can still fork."""

import builtins
import contextlib
import gc
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_THREADS = "/proc/self/task"  # only Linux warms up


def warm_up(names: Sequence[str]) -> str:
    """Import the modules, or names in them. Returns why forking is unsafe afterwards, if it is."""
    gc.disable()  # collections find nothing during imports, and take a fifth of their time
    for name in names:
        # The child meets any error again, and has a log to show it.
        with _suspects() as suspects, contextlib.suppress(Exception):
            pkgutil.resolve_name(name)
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            return f"importing {name} starts CUDA"
        if threads := _other_threads():
            culprit = suspects[0] if suspects and suspects[0] != name else ""
            through = f", through its import of {culprit}" if culprit else ""
            return f"importing {name} starts threads ({', '.join(sorted(set(threads)))}){through}"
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


def _has_threads() -> bool:
    return os.stat(_THREADS).st_nlink > 3  # 2, and 1 for each thread; far quicker than a listing


@contextlib.contextmanager
def _suspects() -> Iterator[list[str]]:
    """Collect the imports during which the first thread has started, the innermost first."""
    found: list[str] = []
    plain_import = builtins.__import__

    def watched(name: str, *arguments: Any, **options: Any) -> Any:
        if not name or name in sys.modules or _has_threads():
            return plain_import(name, *arguments, **options)
        found.clear()
        module = plain_import(name, *arguments, **options)
        if _has_threads():
            found.append(module.__name__ if name not in sys.modules else name)
        return module

    builtins.__import__ = watched
    try:
        yield found
    finally:
        builtins.__import__ = plain_import
