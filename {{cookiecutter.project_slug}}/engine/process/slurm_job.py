"""Slurm from the inside: the first and last code of a job's every task."""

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
from engine.config.sections import Config
from engine.errors import RunError, exit_status
from engine.process import stop
from engine.process.slurm_queue import ask
from engine.run.folder import RunFolder
from engine.run.job import STORE_VARIABLE, Job
from engine.run.logs import log_to_stderr
from engine.run.provenance import provenance, requirements

log = logging.getLogger(__name__)


def run(folder: Path, max_requeues: int, target: str, *arguments: Any) -> NoReturn:
    """SIGUSR1 warns of the time limit, and SIGTERM of a preemption. Either stops us as usual."""
    status = 1
    try:
        stop.listen()  # Slurm repeats its signals, and in the end it kills
        log_to_stderr()
        id, restarts = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if int(os.environ["SLURM_NTASKS"]) > 1:
            _become_rank(folder / "slurm" / f"{id}_{restarts}.store")
        status = exit_status(lambda: _call(target, arguments))
        if status and stop.requested():
            # A rank that failed would have Slurm kill the first, which may still be saving.
            is_first = os.environ["SLURM_PROCID"] == "0"
            status = _requeue(id, RunFolder(folder), restarts < max_requeues) if is_first else 0
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)  # past submitit, which would add a traceback to each failure


def _call(target: str, arguments: tuple[Any, ...]) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop.SIGNALS)
    pkgutil.resolve_name(target)(*arguments)


def _become_rank(store: Path) -> None:
    """As torchrun would have it. The ranks meet through a file, so no port has to be agreed on."""
    os.environ["RANK"], os.environ["WORLD_SIZE"] = (
        os.environ["SLURM_PROCID"],
        os.environ["SLURM_NTASKS"],
    )
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # Slurm has shared out the cores already
    os.environ[STORE_VARIABLE] = str(store)


def on_this_node(job: Job, config: Config) -> Job:
    """With this machine and today's code as its provenance, on the devices that it asked for."""
    layers = list(job.layers)
    if not config.slurm.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # not every cluster hides other people's
    elif config.hardware.device == "auto":
        layers.append(Layer("hardware.device=cuda"))  # rather than hold a GPU and use the CPU
    here = provenance() | {key: job.provenance[key] for key in ("command", "cwd")}
    return replace(job, layers=layers, provenance=here, requirements=requirements())


def _requeue(id: str, folder: RunFolder, allowed: bool) -> int:
    """Unless Slurm has decided already: a cancelled job must stay so, and it requeues by itself."""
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
        folder.record_ending("timeout", message)
    return 1
