"""Submitting a Slurm job, through submitit."""

import contextlib
import importlib.util
import io
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.config.project import environment_for
from engine.config.sections import Config, Slurm
from engine.errors import InputError
from engine.process import stop
from engine.slurm.job import run
from engine.storage import locks

_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # the user's, not a surrounding job's
_OURS = ["JOB_NAME", "TIMELIMIT", "SIGNAL", "NO_REQUEUE", "OUTPUT", "ERROR", "OPEN_MODE", "GRES"]
_OURS += ["ARRAY_INX", "WAIT", "CLUSTERS"]
# With a short time limit, Slurm's warning can come before the job has a handler for it.
# -P keeps the working folder, which may hold today's code, from going before the saved copy.
_HOLDING_THE_WARNING = (
    "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); "
    "os.execv(sys.executable, [sys.executable, '-P', *sys.argv[1:]])"
)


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


def output_of(folder: Path, id: str) -> Path:
    return folder / "slurm" / f"{id}_0_log.out"


def submit(config: Config, name: str, folder: Path, code: Path, *call: Any) -> str:
    """Call a "module:function" of the saved `code` in a job, and return the job's id.

    `call` is that name and the arguments. The job's logs go to `folder`/slurm.
    """
    import submitit

    locks.verify()
    slurm, gpus = config.slurm, config.slurm.gpus
    tasks = max(1, gpus) if slurm.nodes > 1 else 1  # on one node, we start the ranks
    cpus = slurm.cpus and max(1, slurm.cpus // tasks)
    python = shlex.join([sys.executable, "-S", "-c", _HOLDING_THE_WARNING])
    executor = submitit.SlurmExecutor(folder / "slurm", python=python)
    executor.update_parameters(
        job_name=name,
        partition=slurm.partition,
        nodes=slurm.nodes,
        ntasks_per_node=tasks,
        cpus_per_task=cpus,
        gres=":".join(filter(None, ["gpu", slurm.gpu_type, str(gpus)])) if gpus else None,
        mem=slurm.memory_mb and f"{slurm.memory_mb}M",
        time=slurm.minutes,
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={
            **_flags(slurm),
            "requeue": True,
            "signal": f"USR1@{slurm.seconds_to_save()}",
        },
        setup=[
            f'export PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            *(f"export {key}={shlex.quote(text)}" for key, text in environment_for(code).items()),
        ],
        srun_args=[
            "--kill-on-bad-exit=1",
            "--export=ALL",  # Under a site's SBATCH_EXPORT=NONE, it would drop the lines above.
            *([f"--cpus-per-task={cpus}"] if cpus else []),  # Not every srun inherits this.
        ],
    )
    try:
        quiet = contextlib.redirect_stderr(io.StringIO())  # submitit would print our error first
        with stop.deferred(), stop.shielding_children(), _own_environment(slurm), quiet:
            job = executor.submit(run, folder, slurm.max_requeues, *call)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        for left in [*folder.glob(f"slurm/{'?' * 32}.pkl"), *folder.glob("slurm/.submission*")]:
            if not left.is_symlink():
                left.unlink()
        raise InputError(f"Slurm refused the job. See the slurm keys.\n{error}".strip()) from None
    return str(job.job_id)


def _flags(slurm: Slurm) -> dict[str, Any]:
    """Return `slurm.options` for sbatch. Variables that `export` lists add to the environment."""
    flags = {flag: value for flag, value in slurm.options.items() if value is not False}
    listed = flags.get("export")
    if isinstance(listed, str) and not {"ALL", "NONE", "NIL"} & set(listed.upper().split(",")):
        flags["export"] = f"ALL,{listed}"
    return flags


@contextlib.contextmanager
def _own_environment(slurm: Slurm) -> Iterator[None]:
    """Hide the variables that would overrule the script, or that describe a job around us."""
    flags = [*_OURS, *(flag.upper().replace("-", "_") for flag in slurm.options)]
    flags += ["PARTITION"] if slurm.partition else []
    flags += ["MEM_PER_NODE"] if slurm.memory_mb else []
    names = [f"SBATCH_{flag}" for flag in flags]
    if "SLURM_JOB_ID" in os.environ:
        inherited = [n for n in os.environ if n.startswith(("SLURM_", "SLURMD_", "SUBMITIT_"))]
        names += [name for name in inherited if not name.startswith(_SETTINGS)]
    hidden = {name: os.environ.pop(name) for name in set(names) & os.environ.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
