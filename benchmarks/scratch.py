"""A freshly generated project in a temporary folder, with the tests' tasks in it."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import harness
import ogb_folders

__all__ = ["PEERS", "harness", "in_project", "ogb_folders", "parse_arguments", "start", "timed"]

PEERS = Path(__file__).resolve().parent / "peers"


def parse_arguments(
    description: str | None, *parts: Callable[[], None], on_any_device: bool = False
) -> argparse.Namespace:
    """Its `parts` are those that the command line names, or else all."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART")
    if on_any_device:
        parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
        parser.add_argument("--repeats", type=int, help="instead of each part's own number")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - named.keys():
        parser.error(f"there is no part {unknown.pop()}, only {', '.join(named)}")
    args.parts = [named[name] for name in args.parts or named]
    return args


@contextlib.contextmanager
def in_project() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        with contextlib.chdir(harness.project_with_test_tasks(folder)):
            yield


def start(*arguments: object, env: Mapping[str, str] = {}) -> subprocess.Popen[bytes]:
    with open("stdout.txt", "w") as out, open("stderr.txt", "w") as log:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, stdout=out, stderr=log, env={**os.environ, **env})


def timed(*arguments: object, status: int = 0, env: Mapping[str, str] = {}) -> float:
    """Seconds for the whole command."""
    started = time.perf_counter()
    if start(*arguments, env=env).wait() != status:
        sys.exit(Path("stderr.txt").read_text())
    return time.perf_counter() - started
