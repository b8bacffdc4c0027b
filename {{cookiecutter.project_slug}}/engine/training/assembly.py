"""Putting a task's data, model and evaluator together, for a run, a sweep's check or doctor.py."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from engine.task.supervised import SupervisedHooks
from engine.training import checks
from engine.training.data.datasets import Datasets
from engine.training.data.fingerprint import Fingerprint, recognise
from engine.training.evaluation import Evaluator
from engine.training.model import new_model


class Parts(NamedTuple):
    """These are what a task trains with. The model is on its device, in training mode."""

    datasets: Datasets
    fingerprint: Fingerprint
    model: nn.Module
    evaluator: Evaluator


def assemble(
    task: SupervisedHooks, device: torch.device, saved: dict[str, Any], run_dir: Path | None = None
) -> Parts:
    """Load the data and build the model, or continue with what last.pt has `saved` of them."""
    datasets = Datasets(task)
    fingerprint = recognise(datasets, saved.get("data", {}))
    task.info = saved.get("info", task.info)
    checks.check_task(datasets)
    model, kept_in_eval = new_model(datasets, saved.get("model"), run_dir)
    if "model" not in saved:
        checks.check_new_model(datasets, model, device, run_dir)
    model.to(device)
    if task.config.hardware.channels_last:
        model.to(memory_format=torch.channels_last)
    return Parts(datasets, fingerprint, model, Evaluator(task, model, kept_in_eval))
