"""Slurm from the outside: submitting through submitit, and asking the queue.

A job is known by its name, which follows from its run folder. So no job id has to be stored, and
none can be lost between `sbatch` and a crash. Only `squeue` is asked: `sacct` needs accounting.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from engine.config.declared import PROJECT
from engine.config.sections import Config
from engine.errors import InputError, RunError
from engine.process import slurm_job, stop

ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"}
_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # the user's, not a surrounding job's


class Queued(NamedTuple):
    name: str
    state: str
    reason: str  # why it waits


def require(config: Config, folder: Path) -> None:
    """Refuse, before anything is written, what could not be submitted."""
    if missing := [each for each in ("sbatch", "srun", "squeue") if not shutil.which(each)]:
        raise InputError(
            f"Slurm is not on this machine: there is no {missing[0]} command. Run this on the "
            "cluster's login node; or here, without --submit and with sweep.backend=local."
        )
    if not importlib.util.find_spec("submitit"):
        raise InputError('Slurm jobs need submitit. Install it with: pip install -e ".[slurm]"')
    if re.search(r"""[%\\'\x00-\x1f]""", os.path.realpath(folder)):
        raise InputError(f"Slurm cannot log to a path with %, \\ or ' in it: {folder}")
    gpus, hardware = config.slurm.gpus, config.hardware
    if not gpus and hardware.device.startswith("cuda"):
        raise InputError("hardware.device asks for a GPU, so set slurm.gpus.")
    if gpus and hardware.device == "cpu":
        raise InputError(f"slurm.gpus is {gpus}, but the {config.task} run would be on the CPU.")
    if gpus and config.slurm.nodes == 1 and hardware.devices not in (gpus, "all"):
        raise InputError(f"slurm.gpus is {gpus}, so set hardware.devices={gpus} or all.")


def job_name(config: Config, folder: Path) -> str:
    return f"{config.task}-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]}"


def submit(config: Config, name: str, folder: Path, target: str, *arguments: Any) -> str:
    """Call "module:function" in a job, whose logs go to `folder`/slurm. Returns the job's id."""
    import submitit

    slurm = config.slurm
    tasks = max(1, slurm.gpus) if slurm.nodes > 1 else 1  # on one node, we start the ranks
    cpus = slurm.cpus and max(1, slurm.cpus // tasks)
    executor = submitit.SlurmExecutor(folder / "slurm")
    executor.update_parameters(
        job_name=name,
        partition=slurm.partition,
        nodes=slurm.nodes,
        ntasks_per_node=tasks,
        cpus_per_task=cpus,
        gres=":".join(filter(None, ["gpu", slurm.gpu_type, str(slurm.gpus)]))
        if slurm.gpus
        else None,
        mem=slurm.memory_mb and f"{slurm.memory_mb}M",
        time=slurm.minutes,
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={
            **{flag: value for flag, value in slurm.options.items() if value is not False},
            "requeue": True,
            "signal": f"USR1@{slurm.seconds_to_save()}",
        },
        setup=[f'export PYTHONPATH={shlex.quote(str(PROJECT))}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
        # Some versions of srun do not inherit the number of cores.
        srun_args=["--kill-on-bad-exit=1", *([f"--cpus-per-task={cpus}"] if cpus else [])],
    )
    try:
        with stop.deferred(), stop.shielding_children(), _outside_any_job():
            job = executor.submit(slurm_job.run, folder, slurm.max_requeues, target, *arguments)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise InputError(f"Slurm refused the job. See the slurm keys.\n{error}".strip()) from None
    return str(job.job_id)


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """A driver may run in a job itself, and its allocation must not leak into those it submits."""
    names = [name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SUBMITIT_"))]
    names = names if "SLURM_JOB_ID" in names else []
    hidden = {name: os.environ.pop(name) for name in names if not name.startswith(_SETTINGS)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def queue() -> dict[str, Queued]:
    """Our user's jobs by id. Slurm forgets one a few minutes after its end."""
    who = f"--user={os.getuid()}"
    lines = _ask("squeue", "--noheader", "--all", "--states=all", who, "--format=%i|%T|%r|%j")
    rows = [line.split("|", 3) for line in lines.splitlines() if line.count("|") >= 3]
    return {id: Queued(name, state, reason) for id, state, reason, name in rows}


def live_jobs() -> dict[str, str]:
    """The id for each name."""
    return {job.name: id for id, job in queue().items() if job.state not in ENDED}


def cancel(id: str) -> None:
    _ask("scancel", id)


def _ask(*command: str) -> str:
    # A user's SQUEUE_PARTITION or the like would hide jobs from us.
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        with stop.shielding_children():
            done = subprocess.run(command, capture_output=True, env=clean, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
