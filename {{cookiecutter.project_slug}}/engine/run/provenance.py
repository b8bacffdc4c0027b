"""What a run records about the code and the machine that made it."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from engine.config.declared import PROJECT
from engine.hardware import budget


def provenance() -> dict[str, Any]:
    commit, changes = _git("rev-parse", "HEAD"), _git("status", "--porcelain")
    return {
        "command": [Path(sys.executable).name, *sys.argv],
        "cwd": os.getcwd(),
        "project": str(PROJECT),
        "git": {"commit": commit, "dirty": None if changes is None else bool(changes)},
        "hardware": {
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            "cpu_cores": budget.cpu_cores(),
            "memory_mb": psutil.virtual_memory().total // budget.MB,
        },
        "versions": {"python": platform.python_version(), **_packages()},
    }


def _git(*arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=PROJECT, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def _packages() -> dict[str, str]:
    """From the folders' names: importlib.metadata would open and parse a file for each."""
    folders = [found for entry in reversed(sys.path) for found in Path(entry).glob("*-*.dist-info")]
    versions = dict(folder.stem.lower().split("-", 1) for folder in folders)
    return dict(sorted(versions.items()))
