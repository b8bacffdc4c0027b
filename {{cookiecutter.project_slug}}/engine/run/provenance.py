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
    packages = {name: _version(folder) for name, folder in _installed().items()}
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
        "versions": {"python": platform.python_version(), **packages},
    }


def requirements() -> str:
    """For pip. What did not come from an index, such as this project, is only a comment."""
    lines = [f"# Python {platform.python_version()}"]
    for name, folder in _installed().items():
        mark = "# " if (folder / "direct_url.json").exists() else ""
        lines.append(f"{mark}{name}=={_version(folder)}")
    return "\n".join(lines) + "\n"


def _git(*arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=PROJECT, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def _installed() -> dict[str, Path]:
    """From the folders' names: importlib.metadata would open and parse a file for each."""
    folders = [found for entry in reversed(sys.path) for found in Path(entry).glob("*-*.dist-info")]
    return dict(
        sorted({folder.stem.lower().partition("-")[0]: folder for folder in folders}.items())
    )


def _version(folder: Path) -> str:
    return folder.stem.lower().partition("-")[2]
