"""From a job to a finished run: the config, the hardware, the folder, then the task's `fit`."""

import contextlib
import logging
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from engine.config import changes
from engine.config.declared import PROJECT
from engine.config.load import check_engine_keys, check_saves, resolve, warn_of_surprises
from engine.config.sections import Config, Sweep
from engine.errors import InputError, RunError
from engine.hardware import locks
from engine.process import stop
from engine.run.folder import RunFolder, new_folder
from engine.run.job import RUN_VARIABLE, Job
from engine.run.logs import log_to_file, log_to_stderr
from engine.run.metrics import MetricsLog
from engine.training import memory, ranks
from engine.training.attempt import Attempt, amend_after_ranks
from engine.training.inference import require_metric
from engine.training.local_ranks import on_each_rank
from engine.training.placement import Placement, occupy, place
from engine.training.supervised import SupervisedTask
from engine.training.task import Run, Task, find_task, load_task

log = logging.getLogger(__name__)


def train(job: Job) -> RunFolder:
    log_to_stderr(logging.ERROR if is_other_rank() else logging.INFO)
    task = load_task(job.layers)
    config = task.config.model_copy(update={"sweep": Sweep()}) if job.sweep_dir else task.config
    folder = RunFolder(job.run_dir.absolute()) if job.run_dir else None
    config, saved = config_for(folder, config)
    earlier: Mapping[str, Any] = {}
    if folder and saved:
        if folder.status() == "completed" and config.train.epochs == saved.train.epochs:
            log.info(f"{folder.path} is already complete.")
            return folder
        earlier = _choices_to_repeat(folder, saved, config)
    check_saves(config)
    task = type(task)(config)
    placement = place(config.hardware, job.cores, earlier, job.sweep_dir)
    if placement.devices > 1 and not isinstance(task, SupervisedTask):
        raise InputError(f"The {config.task} task trains in its own way, on one device only.")
    if data_key(config) not in job.prepared:
        prepare(task)
    if ranks.under_torchrun() and placement.ranks > 1:
        ranks.join(placement.device)
    if folder is None:
        path = None if ranks.rank() else new_folder(config.output_dir, config.task)
        folder = RunFolder(Path(str(ranks.gather(path)[0])))
    ranks.barrier()  # every rank has read the folder before rank 0 writes in it
    os.environ[RUN_VARIABLE] = str(folder.path)
    with amend_after_ranks(folder, placement):
        on_each_rank(placement, config.task, partial(_fit, job, folder, config, saved, placement))
    return folder


def is_other_rank() -> bool:
    """torchrun starts the same command on every rank, and only the first should speak."""
    return ranks.under_torchrun() and os.environ["RANK"] != "0"


def prepare(task: Task) -> None:
    path = getattr(getattr(task.config, "data", None), "path", None)
    lock = locks.cache_file("prepare", path or (PROJECT, task.config.task))
    if not locks.acquire(lock, wait_seconds=2):
        log.info("Waiting for another run that is preparing this data.")
        locks.acquire(lock, wait_seconds=math.inf)
    try:
        task.prepare()
    finally:
        locks.release(lock)


def data_key(config: Config) -> str:
    """Configs with the same key need their data prepared only once."""
    return repr(getattr(config, "data", None))


def _fit(
    job: Job, folder: RunFolder, config: Config, saved: Config | None, placement: Placement
) -> None:
    """On each rank. Only rank 0 writes in the folder."""
    writer = ranks.rank() == 0
    with contextlib.ExitStack() as stack:
        if writer:
            stack.enter_context(folder.owned())
            stack.enter_context(log_to_file(folder.log_file))
            attempt = stack.enter_context(Attempt(job, folder, config, saved, placement))
            warn_of_surprises(config)
        stop.check()
        ranks.barrier()  # the folder is ours
        metrics_log = MetricsLog(folder.path) if writer else None
        advice = "Resume with a smaller hardware.micro_batch." if ranks.count() > 1 else ""
        try:
            with memory.explained(advice):
                device = str(occupy(placement, config))
                run = Run(folder.path, device, placement.threads, placement, metrics_log)
                metrics = find_task(config.task)(config).fit(run)
        except SystemExit as leaving:
            raise RunError(f"The task called sys.exit({leaving.code!r}).") from None
        require_metric(config.select.metric, list(metrics or {}))
        if writer:
            attempt.complete({name: float(value) for name, value in metrics.items()})


def config_for(folder: RunFolder | None, wanted: Config) -> tuple[Config, Config | None]:
    """The config to run with, and the one that the folder holds if this continues a run."""
    if folder is None or not folder.config_file.exists():
        return wanted, None
    layers = folder.saved_layers()
    tasks = changes.diff({"task": check_engine_keys(layers).task}, {"task": wanted.task})
    changes.refuse_changes(tasks, [], folder.path, "Choose another folder.")
    saved = resolve(layers, type(wanted))
    return changes.continued(saved, wanted, folder.path), saved


def _choices_to_repeat(folder: RunFolder, saved: Config, config: Config) -> dict[str, Any]:
    """What `auto` became last time, unless the user has since asked for something else."""
    old, new = saved.hardware, config.hardware
    earlier: dict[str, Any] = folder.record().get("resolved", {})
    if old.device != new.device:
        return {}
    if (old.devices, old.strategy) != (new.devices, new.strategy):
        return {key: earlier[key] for key in earlier.keys() & {"device"}}
    return {k: v for k, v in earlier.items() if k != "threads" or old.threads == new.threads}
