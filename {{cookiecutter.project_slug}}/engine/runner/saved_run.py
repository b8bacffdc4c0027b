"""Using a trained run. Everything comes from its folder, wherever that is now."""

import logging
import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from engine.config import changes
from engine.config.layers import Layer
from engine.config.load import parse
from engine.config.project import is_script
from engine.config.sections import Hardware
from engine.errors import InputError, RunError, listed
from engine.process.request import is_other_rank, under_torchrun
from engine.runner.loading import load_when_free
from engine.runner.prepare import prepare
from engine.runner.spawn import on_each_rank
from engine.storage import code
from engine.storage.folders import RunFolder
from engine.storage.sources import current_sources
from engine.task.base import Task
from engine.task.discovery import load_config, new_task
from engine.training.devices import choosing, memory, ranks

log = logging.getLogger(__name__)


class LoadedRun:
    """Gives a trained run's config, metrics and model. `load_run` returns it."""

    def __init__(self, task: Task, model: Any, folder: RunFolder) -> None:
        self._task = task
        self.config: Any = task.config
        """The config that the run was trained with."""
        self.metrics: dict[str, float] = folder.record().get("metrics", {})
        """Its final metrics; empty until it has completed."""
        self.model: Any = model
        """Its best model, on the CPU and in evaluation mode."""

    def predict(self, inputs: Sequence[str | os.PathLike[str]]) -> list[dict[str, Any]]:
        """Return the rows that predict.py would write. The model runs on the device it is on."""
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        return [dict(row) for row in self._task.predict(self.model, [str(x) for x in inputs])]


def load_run(dir: str | os.PathLike[str]) -> LoadedRun:
    """Open a run folder. This needs the task's code, but not its data."""
    folder = RunFolder(Path(dir).expanduser())
    return LoadedRun(*open_run(folder), folder)


def open_run(folder: RunFolder) -> tuple[Task, Any]:
    """Return a run's task, and its best model on the CPU."""
    config = load_config(parse(folder.saved_layers()))
    _warn_of_edits([folder], config.task)
    task = new_task(config)
    return task, _load_model(task, folder)


def _warn_of_edits(folders: Collection[RunFolder], task: str) -> None:
    """Say if today's code, or the config in a folder, is not what the model was trained with."""
    for edits in filter(None, (folder.config_edits() for folder in folders)):
        log.warning(edits)
    if is_script(task):  # which has no model that code could load
        return
    copies = {folder.saved_code(name) for folder in folders for name in folder.code_history()}
    if None in copies:
        log.warning("The run's saved code is missing, so today's cannot be compared with it.")
    today = current_sources() if any(copies) else {}
    for copy in sorted(filter(None, copies)):
        if edited := code.differences(code.read(copy), today, task):
            log.warning(
                f"The code has changed in {listed(edited)} since {copy} trained this run. "
                "Today's is used. The commands in that folder use its own."
            )


def evaluate_run(folder: RunFolder, split: str, overrides: Sequence[str]) -> Mapping[str, float]:
    """Score a run's best model on a split, for evaluate.py."""
    task = _task_for_here(folder, overrides, "data.path")
    config = task.config
    if not is_other_rank():
        _warn_of_edits([folder], config.task)
    placement = choosing.choose_devices(config.hardware)
    prepare(task, folder.record().get("data"))
    if under_torchrun() and placement.ranks > 1:
        ranks.join(placement.device, config.hardware.rank_timeout_seconds)

    def evaluate() -> Mapping[str, float]:
        with memory.explained():
            task = new_task(config)
            return task.evaluate(_placed_model(task, folder, placement), split)

    return on_each_rank(placement, config, evaluate)


def predict_rows(
    runs: Mapping[str, RunFolder], key: str | None, inputs: Sequence[str], overrides: Sequence[str]
) -> Iterator[Mapping[str, Any]]:
    """Yield predict.py's rows from one run or, with a `key`, from a run for each of its values."""
    tasks = {value: _task_for_here(run, overrides, "data.*") for value, run in runs.items()}
    task = next(iter(tasks.values()))
    _warn_of_edits(runs.values(), task.config.task)
    try:
        placement = choosing.choose_devices(task.config.hardware)
    except RunError:  # every GPU is full
        placement = choosing.choose_devices(Hardware(device="cpu"))
    with memory.explained():
        models = {value: _placed_model(tasks[value], run, placement) for value, run in runs.items()}
        yield from task.predict(task.combine(key, models) if key else [*models.values()][0], inputs)


def _task_for_here(folder: RunFolder, overrides: Sequence[str], data_keys: str) -> Task:
    """Return the run's task, on one device of this machine unless the overrides say otherwise."""
    stored = parse(folder.saved_layers())
    device = "cpu" if stored.engine.hardware.device == "cpu" else "auto"
    here = f"device: {device}, devices: 1, strategy: auto, threads: auto, wait_seconds: 0"
    layers = [*stored.layers, *map(Layer, [f"hardware={{{here}}}", *overrides])]
    task = new_task(load_when_free(parse(layers)))
    free = ["loader.*", "hardware.*", data_keys]
    advice = f"This command can change {', '.join(free)} only, and never data.name."
    changed = changes.diff(stored.resolve(type(task.config)), task.config)
    changes.refuse_changes(changed, [] if "data.name" in changed else free, folder.path, advice)
    return task


def _placed_model(task: Task, folder: RunFolder, placement: choosing.Placement) -> Any:
    device = choosing.activate_device(placement, task.config)
    model = _load_model(task, folder)
    return model.to(device) if isinstance(model, nn.Module) else model


def _load_model(task: Task, folder: RunFolder) -> Any:
    folder.require_checkpoints()
    if not folder.is_finished():
        raise InputError(
            f"{folder.path} is a trial without its final model, which a sweep makes at its end and "
            "for its winners only. To make it: "
            + shlex.join(["python", "train.py", "--resume", str(folder.path)])
        )
    return task.load_model(folder.path)
