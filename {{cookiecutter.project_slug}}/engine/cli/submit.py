"""train.py --submit: one run as a Slurm job."""

import logging
import shlex
from dataclasses import replace
from typing import Any

from engine.config.load import check_saves, to_yaml
from engine.errors import InputError
from engine.process import slurm
from engine.run import files
from engine.run.folder import RunFolder, new_folder
from engine.run.job import Job
from engine.training import session
from engine.training.preparation import prepare
from engine.training.supervised import SupervisedTask
from engine.training.task import Task

log = logging.getLogger(__name__)


def submit(task: Task, job: Job) -> dict[str, Any]:
    """Returns the result for stdout, without waiting for the job."""
    folder = RunFolder(job.run_dir.absolute()) if job.run_dir else None
    config, saved = session.config_for(folder, task.config)
    slurm.require(config, folder.path if folder else config.output_dir)
    if config.slurm.nodes > 1 and not isinstance(task, SupervisedTask):
        raise InputError(f"The {config.task} task trains in its own way, on one node only.")
    check_saves(config)
    live = slurm.live_jobs()
    if folder and (id := live.get(slurm.job_name(config, folder.path))):
        log.info(f"{folder.path} is Slurm job {id} already.")
        return {"run": str(folder.path), "job": id}
    if folder and saved and session.is_trained(folder, saved, config) and folder.is_finished():
        log.info(f"{folder.path} is already complete.")
        return {"run": str(folder.path), "metrics": folder.record()["metrics"]}
    prepare(task)  # here, since compute nodes often have no network
    folder = folder or RunFolder(new_folder(config.output_dir, config.task))
    name = slurm.job_name(config, folder.path)
    with folder.owned():
        if not saved:  # so that it can be resumed even if the job never starts
            folder.save_originals(job.originals)
            files.write_text(folder.config_file, to_yaml(config))
        job = replace(job, run_dir=folder.path)
        id = slurm.submit(config, name, folder.path, "engine.training.session:train", job)
    log.info(
        f"Submitted Slurm job {id}. Follow it with: tail -F {shlex.quote(str(folder.log_file))}"
    )
    return {"run": str(folder.path), "job": id}
