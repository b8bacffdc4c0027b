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
from engine.sweep.folder import FAILURES, SweepFolder, Trial, shown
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
        saved = folder.record() if folder else {}
        earlier: dict[str, Any] = {}
        if folder and saved:
            stack.enter_context(folder.owned())
            plan, earlier = _continuing(folder, plan, _trials_at_rest(folder))
        elif folder:
            folder.refuse_foreign()
        preload = [*TORCH, *_PRELOAD, f"tasks.{plan.config.task}"]
        launcher = stack.enter_context(Launcher(preload if plan.settings.start == "fork" else ()))
        checked = _check(launcher, plan, earlier, dry=False)
        data_mb, data = _try_data(launcher, plan, earlier)
        needs = {key: checked[key] for key in ("cores", "devices", "gpus")}
        room = capacity.divide(plan.settings, plan.trials, **needs, data_mb=data_mb)

        label = f"{plan.config.task}-sweep"
        folder = folder or SweepFolder(new_folder(plan.config.output_dir, label))
        if not saved:
            stack.enter_context(folder.owned())
            if folder.record():
                raise InputError(f"Another sweep has just taken {folder.path}.")
            folder.save_originals(job.originals)
        log.info(f"Sweeping in {folder.path}.")
        folder.update(
            host=platform.node(),
            pid=os.getpid(),
            select=checked["select"].model_dump(),
            first_config=checked["config"],
            data=data,
            **plan.to_record(),
        )
        job = replace(job, layers=plan.layers, originals=folder.originals())
        job = replace(job, sweep_dir=folder.path, prepared=checked["prepared"])
        driver = Driver(folder, plan, checked["select"], room, job, retry_failed)
        driver.run(launcher)

        log_leaderboard(driver.standings(), driver.select)
        resume = shlex.join(["python", "sweep.py", "--resume", str(folder.path)])
        if stop.requested():
            log.info(f"Stopped: {Interrupted(stop.requested())}. Continue with: {resume}")
            stop.check()
        call(launcher, "engine.sweep.report:write_report", folder.path)
        return _outcome(driver, resume)


def _continuing(
    folder: SweepFolder, plan: Plan, trials: list[Trial]
) -> tuple[Plan, dict[str, Any]]:
    """The plan to go on with, and the record that new trials must match once any has trained."""
    saved = folder.record()
    plan = plan.continuing(Plan.from_record(saved), len(trials), folder.path)
    return plan, saved if any(trial.has_progress() for trial in trials) else {}


def _trials_at_rest(folder: SweepFolder) -> list[Trial]:
    """Once the last driver's supervisor has ended those that were running."""
    trials = list(folder.trials().values())
    for trial in trials:
        if trial.status == "running":
            with trial.folder.owned(wait_seconds=10):
                pass
    return trials


def _check(launcher: Launcher, plan: Plan, earlier: dict[str, Any], dry: bool) -> Any:
    """In a disposable child, since it takes the task's code and with it torch."""
    points = [plan.overrides(point) for point in plan.points_to_check()]
    target = "engine.training.preflight:check_sweep"
    try:
        return call(launcher, target, plan.layers, points, dry, earlier.get("first_config"))
    except ChildProcessError as error:
        raise RunError(f"Importing or preparing tasks/{plan.config.task} failed. {error}") from None


def _try_data(launcher: Launcher, plan: Plan, earlier: dict[str, Any]) -> Any:
    layers, data = [*plan.layers, *plan.overrides(next(plan.corners()))], earlier.get("data", {})
    target = "engine.training.preflight:try_data"
    try:
        return call(launcher, target, layers, data, timeout=plan.settings.timeout)
    except InputError:
        raise
    except Exception:  # the first trial will meet it too, and record it properly
        return 0.0, data


def _outcome(driver: Driver, resume: str) -> dict[str, Any]:
    trials = [driver.trials[number] for number in sorted(driver.trials)]
    failed = [trial for trial in trials if trial.status in FAILURES]
    if not any(trial.status == "completed" for trial in trials):
        left = f"{len(driver.waiting)} were not started (sweep.give_up_after). To go on: {resume}\n"
        raise RunError(
            f"{len(failed)} trial(s) failed and none completed. "
            f"{first_error((failed or trials)[0])}\n{left if driver.waiting else ''}"
            f"After a fix in the code: {resume} --retry-failed"
        )
    if failed:
        log.warning(f"{len(failed)} trial(s) failed. To run them again: {resume} --retry-failed")
    if unfinished := sum(trial.status == "interrupted" for trial in trials):
        log.warning(f"{unfinished} trial(s) were stopped from outside. To finish them: {resume}")
    best = None
    if not driver.best:
        log.warning(f"No trial has a finite {driver.select.metric}, so none is the best.")
    names = f"report.html, results.csv, {'best.yaml, ' if driver.best else ''}trials/"
    log.info(f"Results are in {driver.folder.path}: {names}.")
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
    earlier: dict[str, Any] = {}
    if folder and folder.record():
        plan, earlier = _continuing(folder, plan, list(trials.values()))
    with Launcher() as launcher:
        _check(launcher, plan, earlier, dry=True)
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
