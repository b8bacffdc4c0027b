"""A sweep's checks that need the task's code. They run in a child, away from the driver."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from engine.config import changes
from engine.config.layers import Layer, merge
from engine.config.load import check_engine_keys, check_saves, resolve, to_yaml, warn_of_surprises
from engine.config.sections import Config, Hardware
from engine.errors import InputError
from engine.hardware import budget, claims, gpus
from engine.run.job import Checked
from engine.run.logs import log_to_stderr
from engine.training.batches import Reader
from engine.training.fingerprint import Fingerprint, fingerprint, refuse_other_data
from engine.training.inference import CPU
from engine.training.model import check_new_model, new_model
from engine.training.placement import occupy, place, torch_build
from engine.training.preparation import data_key, prepare, preparing, refuse_other_checksum
from engine.training.supervised import SupervisedTask
from engine.training.task import config_type, find_task, load_task

MAX_MISTAKES = 20


def find_values(layers: list[Layer], key: str) -> tuple[str, list[str]]:
    """For `sweep.for_each`."""
    log_to_stderr()
    with preparing(task := load_task(layers)):
        picking, values = task.values_of(key)
    return picking, list(dict.fromkeys(map(str, values)))


def check_sweep(
    layers: list[Layer],
    points: Sequence[tuple[str, list[Layer]]],
    dry: bool,
    earlier: dict[str, Any],
) -> Checked | None:
    """Validate every point and prepare their data. A `dry` check ends after validating.

    Each point comes with its group. `earlier` is the record of a sweep that has begun.
    """
    log_to_stderr()
    task_type = find_task(check_engine_keys([*layers, *points[0][1]]).task)
    declared, tree = config_type(task_type), merge(layers, [])
    configs, mistakes = [], []
    for _, point in points:
        try:
            configs.append(resolve(point, declared, onto=tree))
        except InputError as error:
            mistakes += str(error).splitlines()
    if mistakes:
        raise InputError("\n".join(list(dict.fromkeys(mistakes))[:MAX_MISTAKES]))
    if earlier:  # the task's defaults may have changed since the sweep began
        then = resolve([Layer(earlier["first_config"], "sweep.json", is_file=True)], declared)
        free = [*changes.MOVABLE, "sweep.*", "output_dir"]
        advice = "Its trials would not compare. Set the old values again, or start a new sweep."
        changes.refuse_changes(changes.diff(then, configs[0]), free, "The sweep", advice)
    check_saves(configs[0])
    warn_of_surprises(configs[0])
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
    refuse_other_checksum(checksum, earlier.get("checksum"))
    gpu_count = _count_gpus(configs[0])
    needs = [_needs(config, gpu_count) for config in configs]
    return Checked(
        first_config=to_yaml(configs[0]),
        select=configs[0].select,
        prepared=prepared,
        checksum=checksum,
        skipped=skipped,
        gpus=gpu_count,
        devices=max(devices for devices, _ in needs),
        cores=max(cores for _, cores in needs),
    )


def _needs(config: Config, gpu_count: int) -> tuple[int, int]:
    """The devices and the cores without which a trial would crowd the others."""
    hardware, workers = config.hardware, config.loader.num_workers
    devices = max(1, gpu_count) if hardware.devices == "all" else hardware.devices
    threads = 1 if hardware.threads == "auto" else hardware.threads
    return devices, devices * (threads + (0 if workers == "auto" else workers))


def try_data(layers: list[Layer], earlier: Fingerprint) -> tuple[float, Fingerprint]:
    """Load the data and build the model on the CPU: it downloads once, and shows mistakes.

    Returns the memory that this took, and the data's fingerprint.
    """
    log_to_stderr(logging.WARNING)
    task, data = load_task(layers), earlier
    occupy(place(Hardware(device="cpu", threads=1)), task.config)
    if isinstance(task, SupervisedTask):
        reader = Reader(task)
        refuse_other_data(data := fingerprint(reader), earlier)
        try:
            check_new_model(reader, new_model(reader, None, None)[0], CPU, None)
        except InputError:
            raise
        except Exception:  # perhaps it needs a GPU; if not, the first trial will show the bug
            pass
    return budget.peak_memory_mb(), data


def _count_gpus(config: Config) -> int:
    hardware = config.hardware
    if config.sweep.backend == "slurm":  # this machine's say nothing
        return config.slurm.gpus
    if hardware.device in ("cpu", "mps"):
        return int(hardware.device == "mps")
    cards = claims.usable(hardware, gpus.survey(), torch_build())
    if not cards:
        claims.claim(hardware, torch_build())  # says why; raises if a GPU was asked for
        return int(torch.mps.is_available())
    return max(1, sum(card.free_mb >= hardware.min_free_mb for card in cards))
