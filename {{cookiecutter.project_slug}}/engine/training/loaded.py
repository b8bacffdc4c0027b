"""Using a trained run. Everything comes from its folder, wherever that is now."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from engine.config import changes
from engine.config.layers import Layer
from engine.config.sections import Config, Hardware
from engine.errors import InputError, RunError
from engine.run.folder import RunFolder
from engine.training import memory, ranks
from engine.training.local_ranks import on_each_rank
from engine.training.placement import Placement, occupy, place
from engine.training.preparation import prepare
from engine.training.task import Task, find_task, load_task


class LoadedRun:
    """What `load_run` returns."""

    def __init__(self, task: Task, folder: RunFolder) -> None:
        self._task = task
        self.config: Any = task.config
        """The config that the run was trained with."""
        self.metrics: dict[str, float] = folder.record().get("metrics", {})
        """Its final metrics; empty until it has completed."""
        self.model: Any = _load_model(task, folder)
        """Its best model, on the CPU and in evaluation mode."""

    def predict(self, inputs: Sequence[str | os.PathLike[str]]) -> list[dict[str, Any]]:
        """The rows that predict.py writes for these inputs. It runs where `model` is."""
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        return [dict(row) for row in self._task.predict(self.model, [str(x) for x in inputs])]


def load_run(dir: str | os.PathLike[str]) -> LoadedRun:
    folder = RunFolder(Path(dir).expanduser())
    return LoadedRun(load_task(folder.saved_layers()), folder)


def evaluate_run(folder: RunFolder, split: str, overrides: Sequence[str]) -> Mapping[str, float]:
    task = _task_for_here(folder, overrides, "data.path")
    config = task.config
    placement = place(config.hardware)
    prepare(task, folder.record().get("data"))
    if ranks.under_torchrun() and placement.ranks > 1:
        ranks.join(placement.device)
    return on_each_rank(
        placement, config.task, partial(_evaluate, folder, config, placement, split)
    )


def _evaluate(
    folder: RunFolder, config: Config, placement: Placement, split: str
) -> Mapping[str, float]:
    task = find_task(config.task)(config)
    with memory.explained():
        return task.evaluate(_placed_model(task, folder, placement), split)


def predict_rows(
    runs: Mapping[str, RunFolder], key: str | None, inputs: Sequence[str], overrides: Sequence[str]
) -> Iterator[Mapping[str, Any]]:
    """With a `key`, there is a run for each of its values. Otherwise there is one."""
    tasks = {value: _task_for_here(run, overrides, "data.*") for value, run in runs.items()}
    task = next(iter(tasks.values()))
    try:
        placement = place(task.config.hardware)
    except RunError:  # every GPU is full
        placement = place(Hardware(device="cpu"))
    with memory.explained():
        models = {value: _placed_model(tasks[value], run, placement) for value, run in runs.items()}
        yield from task.predict(task.combine(key, models) if key else [*models.values()][0], inputs)


def _task_for_here(folder: RunFolder, overrides: Sequence[str], data_keys: str) -> Task:
    """The run's task, on one device of this machine unless the overrides say otherwise."""
    layers = folder.saved_layers()
    saved = load_task(layers).config
    device = "cpu" if saved.hardware.device == "cpu" else "auto"
    here = (
        f"hardware={{device: {device}, devices: 1, strategy: auto, threads: auto, wait_seconds: 0}}"
    )
    task = load_task([*layers, *map(Layer, [here, *overrides])])
    free = ["loader.*", "hardware.*", data_keys]
    advice = f"This command can change {', '.join(free)} only, and never data.name."
    changed = changes.diff(saved, task.config)
    changes.refuse_changes(changed, [] if "data.name" in changed else free, folder.path, advice)
    return task


def _placed_model(task: Task, folder: RunFolder, placement: Placement) -> Any:
    device = occupy(placement, task.config)
    model = _load_model(task, folder)
    return model.to(device) if isinstance(model, nn.Module) else model


def _load_model(task: Task, folder: RunFolder) -> Any:
    if not folder.is_finished():
        raise InputError(
            f"{folder.path} is a trial without its final model, which a sweep makes at its end and "
            "for its winners only. To make it: "
            + shlex.join(["python", "train.py", "--resume", str(folder.path)])
        )
    return task.load_model(folder.path)
