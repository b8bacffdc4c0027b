"""Checks that need the task's code: a sweep's, which run in a child process, and doctor.py's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from engine.config import changes, load, variants
from engine.config.layers import Layer, merge
from engine.config.sections import Config, Hardware
from engine.errors import InputError, refuse_all
from engine.hardware import budget
from engine.process.request import SweepCheck
from engine.runner import shared_data
from engine.runner.loading import load_at_once, reserve_gpus
from engine.runner.prepare import data_key, prepare, preparing
from engine.script import sweeping
from engine.script.config import ScriptConfig
from engine.storage.logs import log_to_stderr
from engine.storage.scratch import temporary_folder
from engine.task.base import Task, defines
from engine.task.discovery import config_type, find_task, new_task
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import init_from
from engine.training.data import datasets, fingerprint
from engine.training.devices import claims
from engine.training.devices.choosing import activate_device, choose_devices, torch_build
from engine.training.loop import Trainer
from engine.training.optim import optimizers
from engine.training.run import silent_run

log = logging.getLogger(__name__)

MAX_MISTAKES = 20


def find_values(layers: list[Layer], key: str) -> tuple[str, list[str]]:
    """Ask the task for the values of a `sweep.for_each` key, and for the key that picks one."""
    log_to_stderr()
    with preparing(task := new_task(load_at_once(load.parse(layers)))):
        picking, values = task.values_of(key)
    return picking, list(dict.fromkeys(map(str, values)))


def find_shape(layers: list[Layer], choices: variants.Choices, keys: list[str]) -> dict[str, Any]:
    """Ask the task's config class which keys are conditional, and which swept values are equal."""
    return variants.shape(config_type(_task_type(layers)), choices, keys)


def find_own_point(layers: list[Layer], keys: list[str]) -> dict[str, str]:
    """Return the config's own values of the swept keys, with the task's defaults."""
    try:
        config = load.resolve(layers, config_type(_task_type(layers)))
    except InputError as error:
        raise InputError(f"sweep.include_base needs a config that runs as is.\n{error}") from None
    return changes.as_typed(config.model_dump(mode="json"), keys)


def _task_type(layers: list[Layer]) -> type[Task]:
    parsed = load.parse(layers)
    reserve_gpus(parsed)
    return find_task(parsed.engine.task)


def check_sweep(
    layers: list[Layer],
    points: Sequence[tuple[str, list[Layer]]],
    dry: bool,
    earlier: dict[str, Any],
) -> SweepCheck | None:
    """Validate every point and prepare their data. A `dry` check ends after validating.

    Each point comes with its group. `earlier` is the record of a sweep that has begun.
    """
    log_to_stderr()
    task_type = _task_type([*layers, *points[0][1]])
    declared, tree = config_type(task_type), merge(layers, [])
    configs, mistakes = [], []
    for _, point in points:
        try:
            configs.append(load.resolve(point, declared, onto=tree))
        except InputError as error:
            mistakes += str(error).splitlines()
    refuse_all(list(dict.fromkeys(mistakes))[:MAX_MISTAKES])
    if earlier:  # the task's defaults may have changed since the sweep began
        then = load.resolve([Layer(earlier["first_config"], "sweep.json", is_file=True)], declared)
        free = [*changes.MOVABLE, "sweep.*", "output_dir"]
        advice = "Its trials would not compare. Set the old values again, or start a new sweep."
        changes.refuse_changes(changes.diff(then, configs[0]), free, "The sweep", advice)
    for config in {repr(each.optim): each for each in configs if each.optim.args}.values():
        check_optim(task_type(config))
    if scripts := [config for config in configs if isinstance(config, ScriptConfig)]:
        sweeping.check(scripts)
    load.check_saves(configs[0])
    load.warn_of_surprises(configs[0])
    by_optimizer = {config.optim.name: p for config, (_, p) in zip(configs, points, strict=True)}
    for point in by_optimizer.values():
        load.parse([*layers, *point]).warn_of_dropped_keys()
    if dry:
        return None
    prepared: dict[str, str | None] = {}
    skipped: dict[str, str] = {}
    usable = set()
    for (group, _), config in zip(points, configs, strict=True):
        try:
            if data_key(config) not in prepared and group not in skipped:
                prepared[data_key(config)] = prepare(task_type(config))
            usable.add(group)
        except InputError as error:  # such as a group that is too small: the others can go on
            if group in usable:  # then the point is at fault
                raise
            skipped[group] = str(error)
    if len(skipped) == len({group for group, _ in points}):
        raise InputError(next(iter(skipped.values())))
    checksum = next(filter(None, prepared.values()), None)
    fingerprint.refuse_other_checksum(checksum, earlier.get("checksum"))
    gpu_count = _count_gpus(configs[0])
    devices, cores = map(max, zip(*(_needs(config, gpu_count) for config in configs), strict=True))
    first, select = load.to_yaml(configs[0]), configs[0].select
    every = configs[0].train.eval_every_epochs if issubclass(task_type, SupervisedHooks) else None
    starts = {config.train.init_from for config in configs}
    init_checksums = {str(path): init_from.checksum(path) for path in starts if path}
    eval_batch_size = _shared_eval_batch_size(task_type(configs[0]), configs)
    if earlier:  # Its trials so far have gone by these.
        init_checksums |= earlier["init_checksums"]
        eval_batch_size = earlier["eval_batch_size"]
    needs = gpu_count, devices, cores
    return SweepCheck(
        first, select, prepared, checksum, skipped, *needs, every, eval_batch_size, init_checksums
    )


def _shared_eval_batch_size(task: Task, configs: list[Config]) -> int | None:
    """Return the smallest batch size, if the trials would otherwise validate on other batches."""
    sizes = {config.loader.batch_size for config in configs if not config.loader.eval_batch_size}
    return min(sizes) if isinstance(task, SupervisedHooks) and len(sizes) > 1 else None


def check_optim(task: Task) -> None:
    """Refuse `optim.args` that the optimizer does not take, unless the task builds its own."""
    if isinstance(task, SupervisedHooks) and not defines(task, "build_optimizer"):
        optimizers.check(task.config.optim)


def _needs(config: Config, gpu_count: int) -> tuple[int, int]:
    """Return the devices and the cores without which a trial would crowd the others."""
    hardware, workers = config.hardware, config.loader.num_workers
    devices = max(1, gpu_count) if hardware.devices == "all" else hardware.devices
    threads = 1 if hardware.threads == "auto" else hardware.threads
    return devices, devices * (threads + (0 if workers == "auto" else workers))


def try_data(
    layers: list[Layer], data: dict[str, Any], has_checksum: bool, sweep_dir: Path
) -> tuple[float, dict[str, Any]]:
    """Assemble the task on the CPU, which downloads once and shows mistakes before any trial.

    `data` is the sweep's fingerprint so far. Returns the memory that this took, and the reference
    for the trials' data.
    """
    log_to_stderr(logging.WARNING)
    task = new_task(load_at_once(load.parse(layers)))
    placement = choose_devices(Hardware(device="cpu", threads=1), sweep_dir=sweep_dir)
    activate_device(placement, task.config)
    if isinstance(task, SupervisedHooks):
        with temporary_folder() as folder:
            try:
                same = partial(fingerprint.refuse_other_data, then=data)
                trainer = Trainer(task, replace(silent_run(folder, placement), on_data=same))
                loaded, data = trainer.datasets, trainer.fingerprint
            except InputError:
                raise
            except Exception:  # the model may need a GPU; if not, the first trial shows the bug
                data = fingerprint.recognise(loaded := datasets.Datasets(task), data)
        if not loaded.has_validation:
            problem = 'load_data() gave no "val" set, so the trials have no score to go by'
            if task.config.sweep.sampler == "tpe" or task.config.sweep.pruner:
                raise InputError(f"{problem}, which tpe and a pruner need.")
            log.warning(f"{problem}.")
    elif task.config.train.branch_from:
        raise InputError(f"The {task.config.task} task trains in its own way, so it cannot branch.")
    elif not has_checksum:
        fingerprint.refuse_other_data(now := shared_data.of_files(task.config), data)
        data = data or now  # without the caches that trials have added since
    return budget.peak_memory_mb(), shared_data.reference(task.config, data)


def _count_gpus(config: Config) -> int:
    hardware = config.hardware
    if config.sweep.backend == "slurm":  # this machine's say nothing
        return config.slurm.gpus
    if hardware.device in ("cpu", "mps"):
        return int(hardware.device == "mps")
    if not (count := claims.count_with_room(hardware, torch_build())):
        claims.claim(hardware, torch_build())  # says why; raises if a GPU was asked for
    return count or int(torch.mps.is_available())
