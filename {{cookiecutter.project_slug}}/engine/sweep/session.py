"""From a plan to a finished sweep: the checks, the folder, the trials and the report."""

import contextlib
import logging
import os
import platform
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.errors import InputError, Interrupted, RunError
from engine.process import stop
from engine.process.calls import call
from engine.process.launcher import TORCH, Launcher
from engine.run.folder import new_folder
from engine.run.job import Job
from engine.sweep import capacity
from engine.sweep.display import first_error, log_leaderboard
from engine.sweep.driver import Driver
from engine.sweep.folder import FAILURES, SweepFolder, shown
from engine.sweep.plan import Plan, Point
from engine.sweep.samplers import Sampler

log = logging.getLogger(__name__)

# What a trial would otherwise import for itself, each time.
_PRELOAD = (
    "engine.training.session",
    "engine.training.preflight",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
    "threadpoolctl",
    "torch.utils.serialization",
)


def sweep(plan: Plan, job: Job, folder: SweepFolder | None, retry_failed: bool) -> dict[str, Any]:
    """Returns the result for stdout."""
    with contextlib.ExitStack() as stack:
        if continuing := bool(folder and folder.record()):
            assert folder
            stack.enter_context(folder.owned())
            plan = _continuing(folder, plan)
        elif folder:
            folder.refuse_foreign()
        preload = [*TORCH, *_PRELOAD, f"tasks.{plan.config.task}"]
        launcher = stack.enter_context(Launcher(preload if plan.settings.start == "fork" else ()))
        needs = _check(launcher, plan, dry=False)
        select, prepared = needs.pop("select"), needs.pop("prepared")
        trials = plan.points * len(plan.seeds)
        room = capacity.divide(plan.settings, trials, **needs, data_mb=_data_mb(launcher, plan))
        folder = folder or SweepFolder(
            new_folder(plan.config.output_dir, f"{plan.config.task}-sweep")
        )
        if not continuing:
            stack.enter_context(folder.owned())
            if folder.record():
                raise InputError(f"Another sweep has just taken {folder.path}.")
        if job.originals and not (folder.path / "original").exists():
            folder.save_originals(job.originals)
        log.info(f"Sweeping in {folder.path}.")
        owner = {"host": platform.node(), "pid": os.getpid()}
        folder.update(
            **owner, select=select.model_dump(), seeds=len(plan.seeds), **plan.to_record()
        )
        job = replace(job, layers=plan.layers, originals=folder.originals(), sweep_dir=folder.path)
        driver = Driver(folder, plan, select, room, replace(job, prepared=prepared), retry_failed)
        driver.run(launcher)
        log_leaderboard(driver.standings(), select)
        resume = shlex.join(["python", "sweep.py", "--resume", str(folder.path)])
        if stop.requested():
            log.info(f"Stopped: {Interrupted(stop.requested())}. Continue with:\n  {resume}")
            stop.check()
        call(launcher, "engine.sweep.report:write_report", folder.path)
        log.info(f"Results are in {folder.path}: report.html, results.csv, best.yaml, trials/.")
        return _outcome(driver, resume)


def _continuing(folder: SweepFolder, plan: Plan) -> Plan:
    saved = Plan.from_record(folder.record())
    trials = folder.trials()
    plan.refuse_unless_continuing(saved, len(trials), folder.path)
    for trial in trials.values():
        if trial.status == "running":  # the last driver's supervisor may still be ending it
            with trial.folder.owned(wait_seconds=10):
                pass
    return plan


def _check(launcher: Launcher, plan: Plan, dry: bool) -> dict[str, Any]:
    """In a disposable child, since it takes the task's code and with it torch."""
    points = [plan.overrides(point) for point in plan.points_to_check()]
    try:
        needs: dict[str, Any] = call(
            launcher, "engine.training.preflight:check_sweep", plan.layers, points, dry
        )
    except ChildProcessError as error:
        raise RunError(
            f"Importing or preparing the {plan.config.task} task failed. {error}"
        ) from None
    return needs


def _data_mb(launcher: Launcher, plan: Plan) -> float:
    layers = [*plan.layers, *plan.overrides(next(plan.corners()))]
    target = "engine.training.preflight:memory_with_data"
    try:
        return float(call(launcher, target, layers, timeout=plan.settings.timeout))
    except InputError:
        raise
    except (Exception, SystemExit):  # the first trial will meet it too, and record it properly
        return 0.0


def _outcome(driver: Driver, resume: str) -> dict[str, Any]:
    trials = [driver.trials[number] for number in sorted(driver.trials)]
    failed = [trial for trial in trials if trial.status in FAILURES]
    if not any(trial.status == "completed" for trial in trials):
        left = f", so the other {len(driver.waiting)} were not started" if driver.waiting else ""
        raise RunError(
            f"{len(failed)} trial(s) failed and none completed{left}. "
            f"{first_error((failed or trials)[0])}\nOnce that is fixed: {resume} --retry-failed"
        )
    if failed:
        log.warning(f"{len(failed)} trial(s) failed. To run them again: {resume} --retry-failed")
    if unfinished := sum(trial.status == "interrupted" for trial in trials):
        log.warning(f"{unfinished} trial(s) were stopped from outside. To finish them: {resume}")
    best = None
    if driver.best:
        trial = driver.best.trials[0]
        best = {
            "run": str(trial.folder.path),
            "point": {key: shown(text) for key, text in trial.point.items()},
            driver.select.metric: driver.best.mean,
            "spread": driver.best.spread,
        }
    return {"sweep": str(driver.folder.path), "best": best}


def planned_trials(plan: Plan, folder: SweepFolder | None) -> Iterator[str]:
    """For --dry-run: validates as a sweep does, and gives a line for each trial."""
    trials = folder.trials() if folder else {}
    if folder and folder.record():
        plan.refuse_unless_continuing(Plan.from_record(folder.record()), len(trials), folder.path)
    with Launcher() as launcher:
        _check(launcher, plan, dry=True)
    known: dict[int, Point] = {n // len(plan.seeds): trial.point for n, trial in trials.items()}
    sampler = Sampler(plan, known.values())
    for index in range(plan.points):
        if index in known or plan.settings.sampler != "tpe":
            point = known.get(index) or sampler.point(index)
            words = [f"{key}={text}" for key, text in point.items()]
        else:
            words = [f"{layer.text} (TPE's choice)" for layer in plan.space]
        for repeat, seed in enumerate(plan.seeds):
            number = index * len(plan.seeds) + repeat
            yield " ".join(
                [f"trial {number}:", *words, *([] if seed is None else [f"seed={seed}"])]
            )


def existing(path: Path) -> SweepFolder:
    folder = SweepFolder(path.absolute())
    if not folder.record():
        hint = " It is a run: use train.py --resume." if (path / "run.json").exists() else ""
        raise InputError(f"{path} is not a sweep folder: it has no sweep.json.{hint}")
    return folder
