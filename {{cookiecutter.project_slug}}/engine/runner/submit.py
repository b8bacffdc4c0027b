"""train.py --submit: one run as a Slurm job."""

import logging
import shlex
import time
from dataclasses import replace
from typing import Any

from engine.config.load import Parsed, check_saves, to_yaml
from engine.config.project import is_script
from engine.config.sections import Config, Hardware
from engine.errors import InputError, describe
from engine.process import entry_points
from engine.process.calls import call
from engine.process.launcher import Launcher
from engine.process.request import RunRequest, is_other_rank
from engine.runner.claim import save_code
from engine.runner.decide import decide
from engine.runner.loading import load_at_once
from engine.runner.prepare import prepare
from engine.runner.train import require_shared_loop, train
from engine.slurm import queue, submit
from engine.slurm.job import on_this_node
from engine.storage import status
from engine.storage.folders import RunFolder, new_folder
from engine.storage.logs import log_to_stderr
from engine.storage.scratch import temporary_folder
from engine.task.discovery import new_task
from engine.task.supervised import SupervisedHooks
from engine.tracking.sending import require_clients
from engine.training.devices import claims
from engine.training.devices.choosing import activate_device, choose_devices
from engine.training.loop import Trainer
from engine.training.run import silent_run

log = logging.getLogger(__name__)


def submit_run(request: RunRequest, parsed: Parsed) -> dict[str, Any]:
    """Submit the run unless it is queued or complete, and return the result for stdout at once."""
    folder = RunFolder(request.run_dir.resolve()) if request.run_dir else None
    decision = decide(folder, load_at_once(parsed))
    config, task = decision.config, new_task(decision.config)
    submit.require(config, folder.path if folder else config.output_dir)
    if config.slurm.nodes > 1 and is_script(config.task):
        raise InputError("A program runs on one node, so slurm.nodes must be 1.")
    if (config.slurm.nodes, config.hardware.devices) != (1, 1):
        require_shared_loop(task)
    check_saves(config)
    require_clients(config.tracking.send_to)
    if folder and (id := _live_job(config, folder)):
        log.info(f"{folder.path} is Slurm job {id} already, so nothing is submitted or changed.")
        return {"run": str(folder.path), "job": id}
    if folder and decision.action == "complete":
        train(request, parsed)  # which only renames or sends it
        return {"run": str(folder.path), "metrics": folder.record()["metrics"]}
    prepare(task)  # This happens here, since compute nodes often have no network.
    if isinstance(task, SupervisedHooks) and not (folder and (folder.path / "last.pt").exists()):
        _download(parsed)
    folder = folder or RunFolder(new_folder(config.output_dir, config.task))
    with folder.owned():
        if decision.action == "start":  # so that it can be resumed even if the job never starts
            folder.save_originals(request.originals)
            folder.write_config(to_yaml(config))
        copy = save_code(folder, request.sources)
        status.queued(folder)
    name = queue.job_name(config.task, folder.path)
    request = replace(request, run_dir=folder.path, sources={})
    # The config itself stays here, since unpickling it would import the task before its time.
    target = (entry_points.SUBMITTED_RUN, request, config.slurm.gpus, config.hardware.device)
    claims.release()  # the job inherits our environment
    id = submit.submit(config, name, folder.path, copy, *target)
    follow = shlex.join(["tail", "-F", str(submit.output_of(folder.path, id))])
    log.info(f"Submitted Slurm job {id}. Follow it with: {follow}")
    return {"run": str(folder.path), "job": id}


def _download(parsed: Parsed) -> None:
    """Have the task fetch its pretrained weights, in a child that a login node may kill."""
    log.info("Building the model once, so that the job finds whatever that downloads.")
    try:
        with Launcher() as launcher:
            call(launcher, f"{__name__}:{assemble.__name__}", parsed)
    except InputError:
        raise
    except Exception as error:  # The model may need a GPU, or more memory than there is here.
        log.warning(f"That failed here, so it is left to the job. {describe(error)}")


def assemble(parsed: Parsed) -> None:
    """Load the data and build the model, on the CPU and without writing."""
    log_to_stderr(logging.ERROR)  # The job gives any warnings.
    task = new_task(load_at_once(parsed))
    assert isinstance(task, SupervisedHooks)
    activate_device(placement := choose_devices(Hardware(device="cpu", threads=1)), task.config)
    with temporary_folder() as folder:
        Trainer(task, silent_run(folder, placement))


def _live_job(config: Config, folder: RunFolder) -> str | None:
    """Wait out a job that is ending, since it may have been cancelled or may be requeued."""
    name, deadline = queue.job_name(config.task, folder.path), time.monotonic() + 300
    while (job := queue.jobs().get(name)) and job.state == "COMPLETING":
        if time.monotonic() > deadline:
            raise InputError(f"Slurm job {job.id} of this run is still ending. Try again later.")
        time.sleep(min(2, config.slurm.poll_seconds))
    return job.id if job and job.is_live() else None


def train_in_job(request: RunRequest, gpus: int, device: str) -> None:
    """Train inside the job. Nobody sees its terminal, so even an early mistake is recorded."""
    assert request.run_dir
    try:
        train(on_this_node(request, gpus, device))
    except Exception as error:
        folder = RunFolder(request.run_dir)
        if not is_other_rank() and folder.record().get("error") == status.QUEUED:
            status.raised(folder, error)
        raise
