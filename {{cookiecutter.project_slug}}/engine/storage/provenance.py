"""What a run records about the code and the machine that made it."""

import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from engine.config import secrets
from engine.config.project import PROJECT
from engine.hardware import budget


def provenance() -> dict[str, Any]:
    commit, changes = git("rev-parse", "HEAD"), git("status", "--porcelain")
    if any(PROJECT.with_name(name).exists() for name in (".run.lock", ".sweep.lock")):
        commit = changes = None  # this is a saved copy, of which the repository knows nothing
    packages = {name: version for name, (version, _) in _installed().items()}
    return {
        "command": secrets.masked([Path(sys.executable).name, *sys.argv]),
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
    """Return the text of requirements.txt. Packages from a path or a URL are only comments."""
    pins = [f"{'# ' * own}{name}=={version}" for name, (version, own) in _installed().items()]
    return "\n".join([f"# Python {platform.python_version()}", *pins, ""])


def git(*arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=PROJECT, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


@functools.cache
def _installed() -> dict[str, tuple[str, bool]]:
    """Return each package's version, and whether it came from a path or a URL."""
    found: dict[str, tuple[str, bool]] = {}
    for package in importlib.metadata.distributions():  # in the order of sys.path
        place = Path(str(package.locate_file(""))).resolve()
        # An egg-info is a folder with PKG-INFO in it, or else that file itself.
        text = next(filter(None, map(package.read_text, ("METADATA", "PKG-INFO", ""))), None)
        if text and place != PROJECT:
            # `package.metadata` would parse every licence and README too, which delays each start.
            fields = re.findall(r"^(Name|Version): *(\S+)", text.partition("\n\n")[0], re.MULTILINE)
            about, is_own = dict(fields), package.read_text("direct_url.json") is not None
            is_own |= not place.name.endswith("-packages") and (place / "setup.py").exists()
            if about.keys() != {"Name", "Version"}:
                continue
            name = re.sub(r"[-.]", "_", about["Name"].lower())
            found.setdefault(name, (about["Version"], is_own))
    return dict(sorted(found.items()))
