"""From a plan to a finished sweep: the checks, the folder, the trials and the report."""

import contextlib
import logging
import math
import os
import platform
import shlex
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from engine.config.project import task_module
from engine.errors import InputError, Interrupted, RunError
from engine.hardware import gpus
from engine.process import entry_points, stop
from engine.process.calls import call
from engine.process.launcher import Launcher
from engine.process.request import RunRequest, SweepCheck
from engine.script import program, sweeping
from engine.script.config import ScriptConfig
from engine.slurm import submit
from engine.storage import code, folders
from engine.storage.scratch import temporary_folder
from engine.sweep import outcome
from engine.sweep.backends import base, capacity, local, slurm
from engine.sweep.driver import SCORED, Driver
from engine.sweep.records.trials import SweepFolder, Trial, shown
from engine.sweep.reporting import Reporter
from engine.sweep.search.plan import MAX_GRID, Plan
from engine.sweep.search.resuming import continuing
from engine.sweep.search.samplers import samplers_for
from engine.tracking.sending import Sending

log = logging.getLogger(__name__)


def sweep(
    plan: Plan, request: RunRequest, folder: SweepFolder | None, retry_failed: bool, finish: bool
) -> dict[str, Any]:
    """Start or continue a sweep, or `finish` it with what it has. Returns the result for stdout."""
    with contextlib.ExitStack() as stack:
        saved = folder.record() if folder else {}
        if on_slurm := plan.settings.backend == "slurm":
            submit.require(plan.config, folder.path if folder else plan.config.output_dir)
            if plan.config.slurm.nodes > 1:
                raise InputError("A trial runs on one node, so slurm.nodes must be 1 in a sweep.")
        earlier: dict[str, Any] = {}
        if folder and saved:
            stack.enter_context(folder.owned())
            trials = list(folder.trials().values())
            plan, earlier = _continuing(folder, plan, trials)
            for trial in trials:  # the last driver's supervisor may still be ending some
                if trial.status == "running" and not on_slurm:
                    trial.folder.refuse_live(wait_seconds=10)
        else:
            folder = stack.enter_context(_new_sweep(folder, plan))
        copy = code.save(folder.path, request.sources)
        launcher = stack.enter_context(Launcher(_preload(plan, copy), copy))
        plan, checked = _check(launcher, plan, earlier, dry=False)
        skipped = checked.skipped
        for group, reason in skipped.items():
            log.warning(f"{plan.group_key}={shown(group)} is left out: {reason}")
        groups = [group for group in plan.groups if group not in skipped]
        data_mb, first_data = _try_data(launcher, plan, groups[0], earlier, checked, folder.path)
        total = plan.trials // len(plan.groups) * len(groups)
        backend: base.Backend = local.LocalBackend(launcher, plan.settings)
        backend = slurm.SlurmBackend(plan.config, copy) if on_slurm else backend
        room = capacity.divide(plan.settings, total, checked, data_mb)

        if not saved:
            folder.save_originals(request.originals)
        if not earlier:  # no trial has learned from the data that these describe
            shutil.rmtree(folder.path / "fingerprints", ignore_errors=True)
        log.info(f"Sweeping in {folder.path}.")
        record = {"host": platform.node(), "pid": os.getpid(), "select": dict(checked.select)}
        record |= {"first_config": checked.first_config, "checksum": checked.checksum}
        record["data"] = first_data.get("fingerprint", earlier.get("data", {}))
        record |= {"eval_batch_size": checked.eval_batch_size}
        record |= {"init_checksums": checked.init_checksums}
        record |= {"code": copy.name, "git": request.provenance["git"]}
        record["resumes"] = _resumes(folder, copy, plan.config.task)
        record["id"] = saved.get("id") or folders.new_id()
        record["tracking"] = plan.config.tracking.labels(saved.get("tracking", {}))
        folder.update(**record, skipped=skipped, ended=False, **plan.to_record())
        request = replace(request, originals=folder.originals(), sources={})
        request = replace(request, sweep_dir=folder.path, prepared=checked.prepared)
        request = replace(request, first_data=first_data, init_checksums=checked.init_checksums)
        deadline = time.monotonic() + (
            0 if finish else 60 * (plan.settings.max_minutes or math.inf)
        )
        reporter = Reporter(launcher, folder.path)
        driver = Driver(
            folder, plan, checked, room, request, retry_failed, deadline, reporter.refresh
        )
        sending = stack.enter_context(Sending(folder, plan.config.tracking.send_to, copy))
        driver.run(backend)
        sending.has_trained = driver.has_started_any

        outcome.log_best(driver)
        resume = shlex.join(["python", "sweep.py", "--resume", str(folder.path)])
        if stop.requested():
            log.info(f"Stopped: {Interrupted(stop.requested())}. Continue with: {resume}")
            if any(trial.status in SCORED for trial in driver.trials.values()):
                log.info(f"Or end it with what it has: {resume} --finish")
            reporter.stop()
            stop.check()
        has_ended = driver.is_late() or len(driver.settled()) == driver.total
        folder.update(ended=has_ended)
        reporter.finish(has_ended)
        return outcome.result(driver, resume)


def _resumes(folder: SweepFolder, copy: Path, task: str) -> list[dict[str, Any]]:
    """Return the sweep's record of changes to its code, the engine's included."""
    resumes, earlier = folder.record().get("resumes", []), folder.saved_code()
    names = code.differences(code.read(earlier), code.read(copy), task) if earlier else []
    if not earlier or not names:
        return list(resumes)
    change = {"earlier_code": earlier.name, "code": copy.name, "changed_files": names}
    return [*resumes, change | {"trials_begun": len(folder.numbers())}]


def _preload(plan: Plan, copy: Path) -> list[str]:
    """Return what the warm process imports, so that no trial has to."""
    names = [*entry_points.TRIAL_IMPORTS, task := task_module(plan.config.task)]
    names += [name for each in scripts_of(plan) for name in program.libraries(each.script)]
    if gpus.has_driver():  # the launcher then leaves out the task itself
        names += program.libraries_of(task, copy)
    return list(dict.fromkeys(names)) if plan.settings.start == "fork" else []


def scripts_of(plan: Plan) -> list[ScriptConfig]:
    """With `task: script`, return a config for each choice in the space, and each group."""
    first = next(plan.grid.corners())
    points = [*islice(plan.corners(), 100), *(plan.whole(at, first) for at in plan.other_places())]
    stacks = ([*plan.base, *plan.overrides(point)] for point in points)
    return sweeping.configs_of(plan.config.task, stacks)


@contextlib.contextmanager
def _new_sweep(folder: SweepFolder | None, plan: Plan) -> Iterator[SweepFolder]:
    """Own a new sweep's folder, and remove it again if the checks fail."""
    place = folder.path if folder else plan.config.output_dir.resolve() / "new"
    missing = [path for path in place.parents if not path.exists()]
    existed = bool(folder) and place.exists()
    label = f"{plan.config.task}-sweep"
    folder = folder or SweepFolder(folders.new_folder(plan.config.output_dir, label))
    with folder.owned():
        if folder.record():
            raise InputError(f"Another sweep has just taken {folder.path}.")
        for copy in code.copies(folder.path):  # of a start that was killed
            shutil.rmtree(copy)
        try:
            yield folder
        finally:
            if not folder.record():
                folder.clear(keeping_folder=existed)
                with contextlib.suppress(OSError):
                    for parent in missing:
                        parent.rmdir()


def _continuing(
    folder: SweepFolder, plan: Plan, trials: list[Trial]
) -> tuple[Plan, dict[str, Any]]:
    """Return the plan to go on with, and the record that new trials must match, if any trained."""
    saved = folder.record()
    begun = max((trial.index + 1 for trial in trials), default=0)
    plan = continuing(plan, saved, begun, folder.path)
    seeds = {trial.seed for trial in trials if trial.confirms is not None}
    fresh_seeds = len(seeds - set(plan.settings.seeds or ()))
    if plan.settings.confirm_seeds < fresh_seeds:
        raise InputError(
            f"{folder.path} has confirmed points on {fresh_seeds} fresh seed(s), and none with "
            "fewer could beat them. Keep sweep.confirm_seeds, or start a new sweep."
        )
    return plan, saved if any(trial.has_progress() for trial in trials) else {}


def _check(launcher: Launcher, plan: Plan, earlier: Any, dry: bool) -> tuple[Plan, SweepCheck]:
    """Find the groups and check the points in child processes, since that imports the task."""
    try:
        if not earlier:
            plan.refuse_too_many()
        if plan.lacks_shape():
            layers = [*plan.base, *plan.overrides(next(plan.corners()))]
            shape = call(launcher, entry_points.FIND_SHAPE, layers, plan.choices, plan.keys)
            plan = plan.knowing(shape=shape)
        if plan.lacks_groups():
            layers = [*plan.base, *plan.overrides(next(plan.corners()))]
            found = call(launcher, entry_points.FIND_VALUES, layers, plan.settings.for_each)
            plan = plan.knowing(found=found)
            plan.refuse_too_many()
        if plan.settings.include_base and plan.own_point is None:
            apart = plan.overrides(plan.whole(plan.locate(0), {}))
            layers, keys = [*plan.base, *apart], list(plan.dimensions)
            plan = plan.knowing(own_point=call(launcher, entry_points.FIND_OWN_POINT, layers, keys))
        points = [(group, plan.overrides(point)) for group, point in plan.points_to_check()]
        return plan, call(launcher, entry_points.CHECK_SWEEP, plan.base, points, dry, earlier)
    except ChildProcessError as error:
        raise RunError(f"Importing or preparing tasks/{plan.config.task} failed. {error}") from None


def _try_data(
    launcher: Launcher, plan: Plan, group: str, earlier: Any, checked: SweepCheck, folder: Path
) -> Any:
    point = plan.updated(plan.first_point) | ({plan.group_key: group} if plan.group_key else {})
    layers = [*plan.base, *plan.overrides(point)]
    arguments = layers, earlier.get("data", {}), bool(checked.checksum), folder
    try:
        return call(launcher, entry_points.TRY_DATA, *arguments, timeout=plan.settings.timeout)
    except InputError:
        raise
    except Exception:  # the first trial will meet it too, and record it properly
        return 0.0, {}


def planned_trials(plan: Plan, request: RunRequest, folder: SweepFolder | None) -> Iterator[str]:
    """Validate as a sweep does, and yield a line for each trial, for --dry-run."""
    trials = folder.trials() if folder else {}
    earlier: dict[str, Any] = {}
    if folder and folder.record():
        plan, earlier = _continuing(folder, plan, list(trials.values()))
    with (
        temporary_folder() as scratch,
        Launcher((), code.save(scratch, request.sources)) as launcher,
    ):
        plan, _ = _check(launcher, plan, earlier, dry=True)
    for trial in trials.values():
        trial.point = plan.updated(trial.point)
    samplers = samplers_for(plan, trials.values(), None)
    numbers = {plan.place_of(trial): number for number, trial in trials.items()}
    taken = set(trials)
    sweep_dir = folder.path if folder else plan.config.output_dir.absolute() / "SWEEP"
    for place in map(plan.locate, range(min(plan.trials, MAX_GRID))):
        number = numbers[place] if place in numbers else plan.new_number(place, taken)
        taken.add(number)
        sampler, seed = samplers[place.group], place.seed
        is_open = plan.settings.sampler == "tpe" and place.position not in sampler.points
        point = plan.whole(place, {} if is_open else sampler.point(place.position))
        words = [f"{key}={text}" for key, text in point.items()]
        if is_open:
            words += [f"{plan.sources[key].text} (TPE's choice)" for key in plan.dimensions]
            point = next(plan.corners()) | point
        yield " ".join([f"trial {number}:", *words, *([] if seed is None else [f"seed={seed}"])])
        for config in sweeping.configs_of(
            plan.config.task, [plan.base + plan.overrides(point, seed)]
        ):
            run_dir = sweep_dir / "trials" / str(number)
            line = sweeping.command_line(config, run_dir, request.sources)
            yield f"  for example: {line}" if is_open else f"  {line}"
    if plan.trials > MAX_GRID:
        yield f"and {plan.trials - MAX_GRID:,} more"
    if plan.settings.confirm_seeds:
        yield f"and then the best points on {plan.settings.confirm_seeds} fresh seed(s)"


def existing(path: Path) -> SweepFolder:
    if not folders.is_sweep(path):
        hint = " It is a run: use train.py --resume." if (path / "run.json").exists() else ""
        raise InputError(f"{path} is not a sweep folder: it has no sweep.json.{hint}")
    return SweepFolder(path.resolve())
