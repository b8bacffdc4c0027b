"""Building a task's model: seeded, in the right mode, and with its first or its saved weights."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from engine.errors import InputError
from engine.task.supervised import SupervisedHooks
from engine.training import modes
from engine.training.data import seeding
from engine.training.data.datasets import Datasets
from engine.training.init_from import init_from


def new_model(
    datasets: Datasets, saved: Mapping[str, Tensor] | None, run_dir: Path | None
) -> tuple[nn.Module, set[nn.Module]]:
    """Return the model to train, on the CPU, and its submodules that stay in evaluation mode."""
    task = datasets.task
    seeding.reseed(task.config.seed, "model")
    model = task.build_model()
    kept_in_eval = modes.start_training(model)
    modes.warn_if_left_in_eval(model, kept_in_eval)
    if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        with seeding.preserved():
            inputs = datasets.without_trace(datasets.example).inputs
        with modes.inferring(model, kept_in_eval):
            task.forward(model, inputs)  # lazy layers learn their sizes
    if saved is not None:
        _load_weights(model, saved, run_dir)
    elif task.config.train.init_from:
        init_from(model, task.config.train.init_from)
    return model, kept_in_eval


def rebuild(task: SupervisedHooks, weights: Mapping[str, Tensor], run_dir: Path) -> nn.Module:
    """Return a trained model in evaluation mode. It needs no data."""
    with torch.random.fork_rng(devices=[]):
        model = task.build_model()
    modes.start_training(model)  # it was saved so, which matters to an adapter that merges
    _load_weights(model, weights, run_dir)
    model.eval()
    return model


def _load_weights(model: nn.Module, weights: Mapping[str, Tensor], run_dir: Path | None) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        message = f"The model's code has changed since {run_dir} was trained. {error}"
        raise InputError(message) from None


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter."""
    return next(model.parameters()).device


def has_batch_norm(model: nn.Module) -> bool:
    """Tell whether the model has a layer that cannot train on a single sample."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
