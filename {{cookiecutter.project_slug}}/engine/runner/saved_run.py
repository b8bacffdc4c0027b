"""Using a trained run. Everything comes from its folder, wherever that is now.

The commands call these functions with the run's `RunCode` active.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from engine.config import changes
from engine.config.layers import Layer
from engine.config.load import parse
from engine.config.sections import Hardware
from engine.errors import InputError, RunError
from engine.process.request import under_torchrun
from engine.runner.loading import load_when_free
from engine.runner.prepare import prepare
from engine.runner.run_code import Choice, RunCode
from engine.runner.spawn import on_each_rank
from engine.storage.folders import RunFolder
from engine.task.base import Task, defines
from engine.task.discovery import load_config, new_task
from engine.training.data.fingerprint import warn_of_other_data
from engine.training.devices import choosing, memory, ranks
from engine.training.supervised import SupervisedTask


class LoadedRun:
    """Gives a trained run's config, metrics and model. `load_run` returns it."""

    def __init__(self, folder: RunFolder, code: RunCode) -> None:
        with code.active():
            task, model = open_run(folder, code.layers(folder))
        self._task, self._code = task, code
        self.config: Any = task.config
        """The config that the run was trained with."""
        self.metrics: dict[str, float] = metrics_of(task, folder)
        """Its final metrics, which are empty until it has completed, or a kept model's own."""
        self.model: Any = model
        """Its best model, on the CPU and in evaluation mode."""

    def predict(self, inputs: Sequence[str | os.PathLike[str]]) -> list[dict[str, Any]]:
        """Return the rows that predict.py would write. The model runs on the device it is on."""
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        with self._code.active():
            return [dict(row) for row in self._task.predict(self.model, [str(x) for x in inputs])]


def load_run(dir: str | os.PathLike[str], code: Choice = None) -> LoadedRun:
    """Open a run folder, or one of its checkpoints, with its saved code.

    It needs no data. `code="new"` takes today's code, and `code="saved"` takes even someone else's.
    """
    folder = RunFolder.named(Path(dir).expanduser())
    return LoadedRun(folder, RunCode([folder], code))


def metrics_of(task: Task, folder: RunFolder) -> dict[str, float]:
    """Return the metrics of the model that the task has loaded."""
    holder = (
        task._saved if isinstance(task, SupervisedTask) and folder.checkpoint else folder.record()
    )
    return dict(holder.get("metrics", {}))


def open_run(folder: RunFolder, layers: list[Layer]) -> tuple[Task, Any]:
    """Return a run's task, and its best model on the CPU."""
    task = new_task(load_config(parse(layers)))
    return task, _load_model(task, folder)


def evaluate_run(
    folder: RunFolder, layers: list[Layer], split: str, overrides: Sequence[str]
) -> Mapping[str, float]:
    """Score a run's best model on a split, for evaluate.py."""
    task = _task_for_here(folder, layers, overrides)
    config = task.config
    placement = choosing.choose_devices(config.hardware)
    is_named = any(word.startswith(("data.", "data=")) for word in overrides)
    trained_on = folder.record().get("data")
    checksum = prepare(task, None if is_named else trained_on)
    if trained_on and checksum != trained_on and not isinstance(task, SupervisedTask):
        warn_of_other_data(split)
    if under_torchrun() and placement.ranks > 1:
        ranks.join(placement.device, config.hardware.rank_timeout_seconds)

    def evaluate() -> Mapping[str, float]:
        with memory.explained():
            task = new_task(config)
            if isinstance(task, SupervisedTask):
                task._has_other_data = is_named
            return task.evaluate(_placed_model(task, folder, placement), split)

    return on_each_rank(placement, config, evaluate)


def predict_rows(
    runs: Mapping[str, RunFolder],
    saved: Mapping[RunFolder, list[Layer]],
    key: str | None,
    inputs: Sequence[str],
    overrides: Sequence[str],
) -> Iterator[Mapping[str, Any]]:
    """Yield predict.py's rows from one run or, with a `key`, from a run for each of its values."""
    tasks = {value: _task_for_here(run, saved[run], overrides) for value, run in runs.items()}
    task = next(iter(tasks.values()))
    try:
        placement = choosing.choose_devices(task.config.hardware)
    except RunError:  # every GPU is full
        placement = choosing.choose_devices(Hardware(device="cpu"))
    with memory.explained():
        models = {value: _placed_model(tasks[value], run, placement) for value, run in runs.items()}
        yield from task.predict(task.combine(key, models) if key else [*models.values()][0], inputs)


def _task_for_here(folder: RunFolder, saved: list[Layer], overrides: Sequence[str]) -> Task:
    """Return the run's task, on one device of this machine unless the overrides say otherwise."""
    stored = parse(saved)
    device = "cpu" if stored.engine.hardware.device == "cpu" else "auto"
    here = f"device: {device}, devices: 1, strategy: auto, threads: auto, wait_seconds: 0"
    layers = [*stored.layers, *map(Layer, [f"hardware={{{here}}}", *overrides])]
    task = new_task(load_when_free(parse(layers)))
    free = ["loader.*", "hardware.*", "data.*"]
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
    if isinstance(task, SupervisedTask) and not defines(task, "load_model"):
        task._checkpoint = folder.checkpoint
    elif folder.checkpoint:
        raise InputError(f"The {task.config.task} task loads its own model, so give its folder.")
    return task.load_model(folder.path)
