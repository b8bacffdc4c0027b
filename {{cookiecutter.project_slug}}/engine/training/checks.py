"""Mistakes in a task that can be found before training, without a trace on what will train."""

import contextlib
import copy
import inspect
import logging
import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchinfo
from torch import nn

from engine.errors import InputError
from engine.process import forks
from engine.storage import files
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import checkpoint, modes, snapshot, splitting
from engine.training.data import batch, seeding
from engine.training.data.datasets import Datasets
from engine.training.devices import ranks
from engine.training.evaluation import CPU, Evaluator, Sums, require_metric

log = logging.getLogger(__name__)


def check_task(datasets: Datasets) -> None:
    """Check what the task declares, and compare it with what the config asks for."""
    task, config, name = datasets.task, datasets.task.config, datasets.task.config.task
    checkpoint.portable(task.info, f"tasks/{name}: self.info")  # refuses what would not load
    if not isinstance(task.splittable, bool):
        raise InputError(f"tasks/{name}: splittable must be True or False. Rename your own.")
    try:
        if defines(task, "loss_count"):
            inspect.signature(task.loss_count).bind("inputs", "targets")
    except TypeError:
        raise InputError(
            f"tasks/{name}: the engine calls loss_count(inputs, targets). Rename your own."
        ) from None
    if task.splittable:
        return
    limit = config.hardware.micro_batch
    each = math.ceil(config.loader.batch_size / ranks.world_size())
    if limit != "auto" and (limit < each or datasets.source):
        raise InputError(
            f"hardware.micro_batch would cut batches, and tasks/{config.task} has splittable = "
            "False. Set it to auto, and lower loader.batch_size if memory is short."
        )
    if ranks.world_size() > 1:
        log.warning(
            f"The task has splittable = False, and each rank computes its loss on {each} of a "
            f"batch's {config.loader.batch_size} samples. That is another loss than one device's."
        )


def check_new_model(
    datasets: Datasets, model: nn.Module, device: torch.device, run_dir: Path | None
) -> None:
    """Try the evaluation of a model that is still on the CPU, and write summary.txt."""
    task, is_writer = datasets.task, run_dir is not None and ranks.rank() == 0

    def look(device: torch.device) -> str:
        table = summarize_model(task, model, datasets.example().inputs) if is_writer else ""
        _check_evaluation(datasets, model.to(device))
        model.cpu()
        return table

    if (table := forks.in_fork(lambda: look(CPU))) is None:
        # It has failed, and shows why here; or it needs the GPU, or was too slow without it.
        with snapshot.Snapshot(task, model).restoring(), seeding.preserved():
            table = look(device)
    if run_dir and is_writer:
        files.write_text(run_dir / "summary.txt", table)


def _check_evaluation(datasets: Datasets, model: nn.Module) -> None:
    """Evaluate a few samples, to find a faulty `measure` or a misspelt metric."""
    task = datasets.task
    if task.config.hardware.micro_batch != "auto" and not datasets.example().can_be_cut():
        log.warning(f"hardware.micro_batch has no effect: {splitting.UNCUT}.")
    if defines(task, "score"):  # only a whole pass would tell
        return
    evaluator, size = Evaluator(task, model), datasets.size("val")
    step = task.config.loader.eval_batch_size or task.config.loader.batch_size

    def measured(split: str, batches: Iterable[range]) -> Sums:
        sums = Sums(task.config.task)
        for indices in (batch.BatchIndices(split, 0, np.array(rows)) for rows in batches):
            evaluator.measure(indices, datasets[indices], sums)
        return sums

    def whole(split: str) -> Sums:
        rows = range(datasets.size(split))
        return measured(split, (rows[start : start + step] for start in rows[::step]))

    with modes.inferring(model):
        values = measured("val", [range(min(2 if task.splittable else step, size))]).values()
        if task.splittable and any(each.dim() > 1 for each in values.values()):
            try:  # do the values' lengths follow the batch's padding?
                starts = {min(start, max(0, size - 2)) for start in (0, 2, size // 2, size)}
                measured("val", [range(size)[start : start + 2] for start in starts])
            except InputError:  # they do, so only the real batches can tell
                for split in sorted(datasets.splits.keys() - {"train"}):
                    whole(split)
        names = None
        # Two samples may be too few, as for an AUC. A real bug will show again.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            names = list(task.summarize(values))
        metric = task.config.select.metric
        if names is not None and metric.removeprefix("val/") not in ["loss", *names]:
            if names != list(values):  # they may be named after the classes that were seen
                names = list(task.summarize(whole("val").values()))
            require_metric(metric, [f"val/{name}" for name in ["loss", *names]])


def summarize_model(task: SupervisedHooks, model: nn.Module, inputs: Any) -> str:
    """Return torchinfo's table, from a copy of the model. It never fails for want of a table."""
    try:
        twin = copy.deepcopy(model).eval()  # torchinfo changes the modes of submodules
        calls = []  # what the model itself is called with, after the task's forward()
        hook = twin.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            task.forward(twin, inputs)
            hook.remove()
            args, kwargs = calls[0]
            data, kwargs = (args, kwargs) if args else (kwargs, {})
            table = torchinfo.summary(twin, input_data=data, device="cpu", verbose=0, **kwargs)
        return f"{table}\n"
    except Exception as error:
        count = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
        return f"{model}\n\nTotal params: {count:,}\ntorchinfo could not trace it: {error}\n"
