"""From a request to a finished run: the config, the hardware, the folder, then the task's `fit`."""

import contextlib
import importlib
import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from engine.config import project
from engine.config.load import Parsed, check_saves, parse, warn_of_surprises
from engine.config.sections import Config, Sweep
from engine.errors import InputError, RetryWithLessMemory, RunError
from engine.process import entry_points, stop
from engine.process.request import RUN_VARIABLE, RunRequest, is_other_rank, under_torchrun
from engine.runner import prepare, record, shared_data, spawn
from engine.runner.claim import amend_after_ranks, claimed
from engine.runner.decide import Decision, decide
from engine.runner.loading import load_when_free
from engine.script import sweeping
from engine.script.task import ScriptTask
from engine.storage import code, locks
from engine.storage.curves import Curves, read_rows, scalars
from engine.storage.folders import RunFolder, new_folder
from engine.storage.logs import log_to_file, log_to_stderr
from engine.task.base import Task, defines
from engine.task.discovery import importing_quickly, new_task
from engine.tracking.sending import Sending, require_clients
from engine.training.devices import memory, ranks
from engine.training.devices.choosing import Placement, activate_device, choose_devices
from engine.training.devices.strategies import wrappers_explained
from engine.training.evaluation import require_metric
from engine.training.run import TrainingRun
from engine.training.supervised import SupervisedTask

log = logging.getLogger(__name__)


def train(request: RunRequest, parsed: Parsed | None = None) -> RunFolder:
    """Do whatever the run still needs, and return its folder. A caller may have `parsed` it."""
    log_to_stderr(logging.ERROR if is_other_rank() else logging.INFO)
    with contextlib.ExitStack() as stack:
        stack.enter_context(project.importing_from(request.sources))
        parsed = parsed or parse(request.layers)
        parsed.warn_of_dropped_keys()
        config = load_when_free(parsed, request.run_dir)
        config = config.model_copy(update={"sweep": Sweep()}) if request.sweep_dir else config

        folder = RunFolder(request.run_dir.resolve()) if request.run_dir else None
        decision = decide(folder, config)
        # A sweep sends its trials itself, and rank 0 sends for all ranks.
        is_tracking = not request.sweep_dir and not is_other_rank()
        require_clients(() if request.sweep_dir else config.tracking.send_to)
        if folder and decision.action == "complete":
            log.info(f"{folder.path} is already complete.")
            if is_tracking:
                _track_completed(folder, decision)
            return folder

        config = decision.config
        check_saves(config)
        # A trial that begins takes the sweep's share of the cores, whatever a parent had.
        earlier = {} if request.sweep_dir and not decision.saved else decision.resolved
        placement = choose_devices(config.hardware, request.cores, earlier, request.sweep_dir)

        task = new_task(config)
        if placement.devices > 1:
            require_shared_loop(task)
        if config.train.branch_from and not isinstance(task, SupervisedTask):
            raise InputError(f"The {config.task} task trains in its own way, so it cannot branch.")
        if isinstance(task, ScriptTask):
            placement = replace(placement, strategy="single")  # It starts any ranks by itself.
        checksum = _prepare(request, task, decision.checksum)
        if folder and decision.action == "finish":
            _finish(request, task, folder, replace(placement, devices=1, strategy="single"))
            if is_tracking:
                _track_completed(folder, decision)
            return folder

        if isinstance(task, SupervisedTask) and not placement.starts_ranks:
            with importing_quickly(freeze=True):  # Or else the first optimizer does, more slowly.
                importlib.import_module(entry_points.OPTIMIZER_IMPORT)
        folder = _meet_in_folder(folder, config, placement)
        copy = None if ranks.rank() else stack.enter_context(claimed(request, folder, decision))
        copy = Path(str(ranks.gather(copy)[0]))
        if copy != project.CODE:
            stack.enter_context(project.importing_from(copy))
        stack.enter_context(Sending(folder, config.tracking.send_to if is_tracking else ()))
        if placement.starts_ranks:
            stack.enter_context(amend_after_ranks(folder))

        while True:  # An attempt that runs out of memory may be followed by another.
            decision = replace(decision, checksum=checksum)
            fit = partial(_fit, type(task), request, folder, decision, placement, copy)
            try:
                spawn.on_each_rank(placement, config, fit) if placement.starts_ranks else fit()
                return folder
            except RetryWithLessMemory as retry:
                if ranks.world_size() > 1:  # This is a rank, and its launcher must start them all.
                    how = f"--resume {folder.path}, or torchrun's --max-restarts"
                    raise RetryWithLessMemory(f"{retry}\nThat takes new ranks: {how}.") from None
                log.warning(retry)
            memory.free_unused()
            decision = decide(folder, config)


def _prepare(request: RunRequest, task: Task, checksum: str | None) -> str | None:
    """Prepare the data unless the sweep has, check that it is the same, and return its checksum."""
    if isinstance(task, ScriptTask) and request.sweep_dir:
        sweeping.require_unchanged(task.config)
    elif request.sweep_dir:
        shared_data.require_same_resources(request)
    key = prepare.data_key(task.config)
    checksum = checksum or request.prepared.get(key)
    if checksum or key not in request.prepared:
        with shared_data.blaming_the_sweep(request):
            checksum = prepare.prepare(task, checksum)
    if request.first_data and not checksum and not isinstance(task, SupervisedTask):
        shared_data.require_same(request, task.config, shared_data.of_files(task.config))
    return checksum


def _meet_in_folder(folder: RunFolder | None, config: Config, placement: Placement) -> RunFolder:
    """Join any ranks that a launcher has started, and agree on a folder if none was named."""
    if placement.ranks > 1 and under_torchrun():
        ranks.join(placement.device, config.hardware.rank_timeout_seconds)
    if folder is None:
        path = None if ranks.rank() else new_folder(config.output_dir, config.task)
        folder = RunFolder(Path(str(ranks.gather(path)[0])))
    ranks.barrier()  # Every rank has read the folder before rank 0 writes in it.
    os.environ[RUN_VARIABLE] = str(folder.path)
    return folder


def _track_completed(folder: RunFolder, decision: Decision) -> None:
    """Rename, tag or send a run that needs no more training."""
    assert decision.saved
    tracking = decision.config.tracking
    if dict(tracking) != dict(decision.saved.tracking):
        with folder.owned():
            folder.write_tracking(tracking)
    if tracking.send_to:
        with folder.owned(), Sending(folder, tracking.send_to) as sending:
            sending.has_trained = False


def require_shared_loop(task: Task) -> None:
    """Refuse several devices for a task with a training procedure of its own."""
    if not isinstance(task, SupervisedTask | ScriptTask):
        raise InputError(f"The {task.config.task} task trains in its own way, on one device only.")


def _fit(
    task_type: type[Task],
    request: RunRequest,
    folder: RunFolder,
    decision: Decision,
    placement: Placement,
    copy: Path,
) -> None:
    """Run the task's `fit` on this rank. Only rank 0 writes in the folder."""
    is_writer, config = ranks.rank() == 0, decision.config
    with contextlib.ExitStack() as stack:
        if is_writer:
            stack.enter_context(log_to_file(folder.log_file))
            run_record = record.RunRecord(request, folder, decision, placement, copy)
            stack.enter_context(run_record)
            stack.enter_context(stop.on_continue(locks.verify))
            warn_of_surprises(config)
        stop.check()
        ranks.barrier()  # the folder is ours
        advice = memory.TO_TRAIN_WITH_LESS if issubclass(task_type, SupervisedTask) else ""
        try:
            with memory.explained(advice), ranks.timeouts_explained(), wrappers_explained():
                run, task = _new_run(config, folder, placement), task_type(config)
                if is_writer:
                    run.curves.on_write = run_record.tick
                    run = replace(run, on_data=partial(shared_data.require_same, request, config))
                pinned = request.init_checksums.get(str(config.train.init_from))
                run = replace(run, rungs=request.rungs, init_checksum=pinned)
                metrics = dict(task.fit(run) or {})
                if defines(task, "fit"):  # the shared loop sees to this itself
                    require_metric(config.select.metric, list(metrics))
                if is_writer and not request.sweep_dir:
                    metrics |= task.finish(run, metrics)
        except SystemExit as leaving:
            raise RunError(f"The task called sys.exit({leaving.code!r}).") from None
        if is_writer:
            run_record.complete(metrics, not (request.sweep_dir and defines(task, "finish")))


def _finish(request: RunRequest, task: Task, folder: RunFolder, placement: Placement) -> None:
    """Run `Task.finish` for a sweep's winner. If it fails, the trial keeps its score."""
    with folder.owned(), log_to_file(folder.log_file), memory.explained():
        metrics = scalars(folder.record()["metrics"])
        run = _new_run(task.config, folder, placement)
        run.curves.rewind(read_rows(folder.path))  # what it logs replaces nothing
        metrics = {**metrics, **task.finish(run, metrics)}
        copy = code.save(folder.path, request.sources) if request.sources else project.CODE
        record.finished(folder, metrics, copy, task.config.task)


def _new_run(config: Config, folder: RunFolder, placement: Placement) -> TrainingRun:
    # A program may be forked from this process, which must then have no threads and no CUDA.
    is_script = project.is_script(config.task)
    device = placement.device if is_script else str(activate_device(placement, config))
    curves = Curves(folder.path, is_writer=ranks.rank() == 0)
    notes = folder if curves.is_writer else None
    return TrainingRun(folder.path, device, placement.threads, placement, curves, notes)
