"""Slurm's queue. Only `squeue` is asked, since `sacct` needs accounting.

A job is known by its name, which follows from its run folder. So no job id has to be stored, and
none can be lost between `sbatch` and a crash.
"""

import hashlib
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from engine.errors import RunError
from engine.process import stop

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"}


class Queued(NamedTuple):
    id: str
    state: str
    reason: str  # why it waits

    def is_live(self) -> bool:
        return self.state not in _ENDED


def job_name(task: str, folder: Path) -> str:
    return f"{task}-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]}"


def jobs() -> dict[str, Queued]:
    """Return this user's newest job of each name. Slurm forgets a job minutes after its end."""
    options = ["--all", "--states=all", f"--user={os.getuid()}", "--sort=V,i"]
    lines = ask("squeue", "--noheader", *options, "--format=%i|%T|%r|%j").splitlines()
    rows = [line.split("|", 3) for line in lines if line.count("|") >= 3]
    return {name: Queued(id, state, reason) for id, state, reason, name in rows}


def ask(*command: str) -> str:
    # A user's SQUEUE_PARTITION or the like would hide jobs from us.
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        with stop.shielding_children():
            done = subprocess.run(command, capture_output=True, env=clean, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace").strip()
