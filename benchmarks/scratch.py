"""A freshly generated project in a temporary folder, with the tests' tasks in it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import harness
import ogb_folders

__all__ = ["chosen", "harness", "in_project", "ogb_folders", "start", "timed"]


def chosen(*parts: Callable[[], None]) -> list[Callable[[], None]]:
    """Those that the command line names, or else all."""
    named = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - named.keys():
        sys.exit(f"There is no part {unknown.pop()}, only {', '.join(named)}.")
    return [named[name] for name in sys.argv[1:] or named]


@contextlib.contextmanager
def in_project() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        with contextlib.chdir(harness.project_with_test_tasks(folder)):
            timed("train.py", "-c", "toy.yaml", "--dry-run")  # compiles the project's modules
            yield


def start(*arguments: object) -> subprocess.Popen[bytes]:
    with open("stdout.txt", "w") as out, open("stderr.txt", "w") as log:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, stdout=out, stderr=log)


def timed(*arguments: object, status: int = 0) -> float:
    """Seconds for the whole command."""
    started = time.perf_counter()
    if start(*arguments).wait() != status:
        sys.exit(Path("stderr.txt").read_text())
    return time.perf_counter() - started
