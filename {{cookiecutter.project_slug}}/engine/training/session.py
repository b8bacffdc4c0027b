"""From a job to a finished run: the config, the hardware, the folder, then the task's `fit`."""

import contextlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine.config import changes
from engine.config.load import check_engine_keys, check_saves, resolve, warn_of_surprises
from engine.config.sections import Config, Sweep
from engine.errors import InputError, RunError
from engine.process import stop
from engine.run.folder import RunFolder, new_folder
from engine.run.job import RUN_VARIABLE, Job
from engine.run.logs import log_to_file, log_to_stderr
from engine.run.metrics import MetricsLog, scalars
from engine.training import memory, ranks
from engine.training.attempt import Attempt, amend_after_ranks, announced
from engine.training.inference import require_metric
from engine.training.local_ranks import on_each_rank
from engine.training.placement import Placement, occupy, place
from engine.training.preparation import data_key, prepare
from engine.training.supervised import SupervisedTask
from engine.training.task import Run, Task, defines, find_task, load_task

log = logging.getLogger(__name__)


def train(job: Job) -> RunFolder:
    log_to_stderr(logging.ERROR if is_other_rank() else logging.INFO)
    task = load_task(job.layers)
    config = task.config.model_copy(update={"sweep": Sweep()}) if job.sweep_dir else task.config
    folder = RunFolder(job.run_dir.absolute()) if job.run_dir else None
    config, saved = config_for(folder, config)
    earlier: Mapping[str, Any] = {}
    trained, checksum = False, job.prepared.get(data_key(config))
    if folder and saved:
        trained = is_trained(folder, saved, config)
        if trained and folder.is_finished():
            log.info(f"{folder.path} is already complete.")
            return folder
        earlier = {} if trained else _choices_to_repeat(folder, saved, config)
        if trained or (folder.path / "last.pt").exists():
            checksum = folder.record().get("data")
    check_saves(config)
    task = type(task)(config)
    placement = place(config.hardware, job.cores, earlier, job.sweep_dir)
    if placement.devices > 1:
        require_shared_loop(task)
    if checksum or data_key(config) not in job.prepared:
        checksum = prepare(task, checksum)
    if folder and trained:
        _finish_later(task, folder, replace(placement, devices=1, strategy="single"))
        return folder
    if ranks.under_torchrun() and placement.ranks > 1:
        ranks.join(placement.device)
    if folder is None:
        path = None if ranks.rank() else new_folder(config.output_dir, config.task)
        folder = RunFolder(Path(str(ranks.gather(path)[0])))
    ranks.barrier()  # every rank has read the folder before rank 0 writes in it
    os.environ[RUN_VARIABLE] = str(folder.path)
    with amend_after_ranks(folder, placement):
        fit = partial(_fit, job, folder, config, saved, placement, checksum)
        on_each_rank(placement, config.task, fit)
    return folder


def require_shared_loop(task: Task) -> None:
    if not isinstance(task, SupervisedTask):
        raise InputError(f"The {task.config.task} task trains in its own way, on one device only.")


def is_trained(folder: RunFolder, saved: Config, config: Config) -> bool:
    return folder.status() == "completed" and config.train.epochs == saved.train.epochs


def is_other_rank() -> bool:
    """torchrun starts the same command on every rank, and only the first should speak."""
    return ranks.under_torchrun() and os.environ["RANK"] != "0"


def _fit(
    job: Job,
    folder: RunFolder,
    config: Config,
    saved: Config | None,
    placement: Placement,
    data: str | None,
) -> None:
    """On each rank. Only rank 0 writes in the folder."""
    writer = ranks.rank() == 0
    with contextlib.ExitStack() as stack:
        if writer:
            stack.enter_context(folder.owned())
            stack.enter_context(log_to_file(folder.log_file))
            attempt = stack.enter_context(Attempt(job, folder, config, saved, placement, data))
            warn_of_surprises(config)
        stop.check()
        ranks.barrier()  # the folder is ours
        metrics_log = MetricsLog(folder.path) if writer else None
        advice = "Resume with a smaller hardware.micro_batch." if ranks.count() > 1 else ""
        try:
            with memory.explained(advice):
                device = str(occupy(placement, config))
                run = Run(folder.path, device, placement.threads, placement, metrics_log)
                task = find_task(config.task)(config)
                metrics = dict(task.fit(run) or {})
                require_metric(config.select.metric, list(metrics))
                if writer and not job.sweep_dir:
                    metrics |= task.finish(run, metrics)
        except SystemExit as leaving:
            raise RunError(f"The task called sys.exit({leaving.code!r}).") from None
        if writer:
            attempt.complete(metrics, finished=not (job.sweep_dir and defines(task, "finish")))


def _finish_later(task: Task, folder: RunFolder, placement: Placement) -> None:
    """For a trial. Should this fail, the trial stays as it was: completed, with its score."""
    with folder.owned(), log_to_file(folder.log_file), memory.explained():
        metrics, metrics_log = scalars(folder.record()["metrics"]), MetricsLog(folder.path)
        metrics_log.rewind(keep=lambda row: True)  # or its first row would replace the curves
        device = str(occupy(placement, task.config))
        run = Run(folder.path, device, placement.threads, placement, metrics_log)
        folder.update(metrics=announced({**metrics, **task.finish(run, metrics)}), finished=True)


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
