"""A freshly generated project in a temporary folder, with the tests' tasks in it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import harness

__all__ = ["harness", "in_project", "start", "timed"]


@contextlib.contextmanager
def in_project() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        with contextlib.chdir(harness.project_with_test_tasks(folder)):
            timed("train.py", "-c", "toy.yaml", "--dry-run")  # compiles the project's modules
            yield


def start(*arguments: object) -> subprocess.Popen[bytes]:
    with open("stderr.txt", "w") as log:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)


def timed(*arguments: object, status: int = 0) -> float:
    """Seconds for the whole command."""
    started = time.perf_counter()
    if start(*arguments).wait() != status:
        sys.exit(Path("stderr.txt").read_text())
    return time.perf_counter() - started
