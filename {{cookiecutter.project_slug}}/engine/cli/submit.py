"""train.py --submit: one run as a Slurm job."""

import logging
import shlex
import time
from dataclasses import replace
from typing import Any

from engine.config.load import check_saves, to_yaml
from engine.config.sections import Config
from engine.errors import InputError, describe
from engine.process import slurm, slurm_job, slurm_queue
from engine.run import files
from engine.run.folder import RunFolder, new_folder
from engine.run.job import Job
from engine.training import session
from engine.training.preparation import prepare
from engine.training.task import Task

log = logging.getLogger(__name__)


def submit(task: Task, job: Job) -> dict[str, Any]:
    """Returns the result for stdout, without waiting for the job."""
    folder = RunFolder(job.run_dir.absolute()) if job.run_dir else None
    config, saved = session.config_for(folder, task.config)
    slurm.require(config, folder.path if folder else config.output_dir)
    if (config.slurm.nodes, config.hardware.devices) != (1, 1):
        session.require_shared_loop(task)
    check_saves(config)
    if folder and (id := _live_job(config, folder)):
        log.info(f"{folder.path} is Slurm job {id} already, so nothing is submitted or changed.")
        return {"run": str(folder.path), "job": id}
    if folder and saved and session.is_trained(folder, saved, config) and folder.is_finished():
        log.info(f"{folder.path} is already complete.")
        return {"run": str(folder.path), "metrics": folder.record()["metrics"]}
    prepare(task)  # here, since compute nodes often have no network
    folder = folder or RunFolder(new_folder(config.output_dir, config.task))
    with folder.owned():
        if not saved:  # so that it can be resumed even if the job never starts
            folder.save_originals(job.originals)
            files.write_text(folder.config_file, to_yaml(config))
        if folder.record().get("status") != "completed":
            folder.update(status="interrupted", error=slurm.WAITING)
    name, job = slurm_queue.job_name(config.task, folder.path), replace(job, run_dir=folder.path)
    id = slurm.submit(config, name, folder.path, f"{__name__}:{train.__name__}", job, config)
    follow = shlex.join(["tail", "-F", str(slurm.output_of(folder.path, id))])
    log.info(f"Submitted Slurm job {id}. Follow it with: {follow}")
    return {"run": str(folder.path), "job": id}


def _live_job(config: Config, folder: RunFolder) -> str | None:
    """One that is on its way out may have been cancelled, or may come back."""
    name, deadline = slurm_queue.job_name(config.task, folder.path), time.monotonic() + 300
    while (job := slurm_queue.jobs().get(name)) and job.state == "COMPLETING":
        if time.monotonic() > deadline:
            raise InputError(f"Slurm job {job.id} of this run is still ending. Try again later.")
        time.sleep(min(2, config.slurm.poll_seconds))
    return job.id if job and job.is_live() else None


def train(job: Job, config: Config) -> None:
    """In the job. Nobody sees its terminal, so even a mistake before training is recorded."""
    assert job.run_dir
    try:
        session.train(slurm_job.on_this_node(job, config))
    except Exception as error:
        folder = RunFolder(job.run_dir)
        if not session.is_other_rank() and folder.record().get("error") == slurm.WAITING:
            folder.record_ending("failed", describe(error))
        raise
