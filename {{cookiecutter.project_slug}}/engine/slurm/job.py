"""The code that begins and ends each task of a Slurm job."""

import contextlib
import logging
import os
import pkgutil
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from engine.config.layers import Layer
from engine.errors import RetryWithLessMemory, RunError, exit_status
from engine.hardware.gpus import mask_variable
from engine.process import stop
from engine.process.request import STORE_VARIABLE, RunRequest
from engine.slurm.queue import ask
from engine.storage import locks, logs, status
from engine.storage.folders import RunFolder
from engine.storage.provenance import provenance, requirements

log = logging.getLogger(__name__)


def run(folder: Path, max_requeues: int, target: str, *arguments: Any) -> NoReturn:
    """Call the target, and requeue the job if Slurm's SIGUSR1 or SIGTERM has stopped it."""
    code = 1
    try:
        stop.listen()  # Slurm repeats its signals, and in the end it kills
        logs.log_to_stderr()
        id, restarts = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if int(os.environ["SLURM_NTASKS"]) > 1:
            _become_rank(folder / "slurm" / f"{id}_{restarts}.store")
        with locks.pinned(RunFolder(folder).lock_file):
            code = exit_status(lambda: _call(target, arguments, id, restarts < max_requeues))
        if code and stop.requested():
            # A rank that failed would have Slurm kill the first, which may still be saving.
            is_first = os.environ["SLURM_PROCID"] == "0"
            code = _requeue(id, RunFolder(folder), restarts < max_requeues) if is_first else 0
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)  # past submitit, which would add a traceback to each failure


def _call(target: str, arguments: tuple[Any, ...], id: str, may_requeue: bool) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop.SIGNALS)
    try:
        pkgutil.resolve_name(target)(*arguments)
    except RetryWithLessMemory:  # Only Slurm can start the ranks of several nodes again.
        if may_requeue:
            with contextlib.suppress(RunError), stop.deferred():  # Another rank may have asked.
                ask("scontrol", "requeue", id)
        raise


def _become_rank(store: Path) -> None:
    """Set the variables that torchrun would. The file tells the ranks where to meet."""
    for ours, slurms in {"RANK": "PROCID", "LOCAL_RANK": "LOCALID", "WORLD_SIZE": "NTASKS"}.items():
        os.environ[ours] = os.environ[f"SLURM_{slurms}"]
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # Slurm has shared out the cores already
    os.environ[STORE_VARIABLE] = str(store)


def on_this_node(request: RunRequest, gpus: int, device: str) -> RunRequest:
    """Return the request with this machine as its provenance, on the devices that it asked for."""
    layers = list(request.layers)
    if not gpus:
        os.environ[mask_variable()] = ""  # not every cluster hides other people's
    elif device == "auto":
        layers.append(Layer("hardware.device=cuda"))  # rather than hold a GPU and use the CPU
    here = provenance() | {key: request.provenance[key] for key in ("command", "cwd", "git")}
    return replace(request, layers=layers, provenance=here, requirements=requirements())


def _requeue(id: str, folder: RunFolder, allowed: bool) -> int:
    """Requeue the job, unless Slurm has cancelled or requeued it already. Returns the exit code."""
    try:
        if ask("squeue", "--noheader", "--all", "--format=%T", f"--jobs={id}") != "RUNNING":
            return 0
    except RunError as error:
        log.warning(error)
        if stop.requested() != signal.SIGUSR1:
            return 1
    reason = "it was requeued slurm.max_requeues times"
    if allowed:
        log.info(f"Requeueing job {id}.")
        try:
            ask("scontrol", "requeue", id)
            return 0
        except RunError as error:
            reason = f"it could not be requeued ({error})"
    log.warning(message := f"Slurm job {id} ran out of time, and {reason}.")
    if folder.status() != "completed":
        status.ended(folder, "timeout", message)
    return 1
