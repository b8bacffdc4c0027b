"""A task's model: building it with its first or its saved weights, and switching its mode."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from engine.errors import InputError
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import frozen
from engine.training.checkpoints.init_from import init_from
from engine.training.data import seeding
from engine.training.data.datasets import Datasets
from engine.training.devices.precision import tf32


class NewModel(NamedTuple):
    """Holds the model to train, on the CPU, and what is known of it as it was built."""

    model: nn.Module
    kept_in_eval: set[nn.Module]  # the submodules that stay in evaluation mode
    checksums: dict[str, int]  # of its weights, if checkpoints may leave some out


def new_model(datasets: Datasets, saved: Mapping[str, Any], run_dir: Path | None) -> NewModel:
    """Build the model, with the weights of a `saved` checkpoint or of `train.init_from`."""
    task = datasets.task
    model, kept_in_eval = _built(task)
    checksums = {} if task.config.train.save_frozen else frozen.checksums(model)
    if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        with seeding.preserved():
            inputs = datasets.without_trace(datasets.example).inputs
        with inferring(model, kept_in_eval):
            task.forward(model, inputs)  # lazy layers learn their sizes
    if saved:
        _load_weights(model, saved, run_dir)
    elif task.config.train.init_from:
        init_from(model, task.config.train.init_from)
    return NewModel(model, kept_in_eval, checksums)


def rebuild(task: SupervisedHooks, saved: Mapping[str, Any], run_dir: Path) -> nn.Module:
    """Return a checkpoint's model in evaluation mode. It needs no data."""
    with seeding.preserved():
        model, _ = _built(task)
    _load_weights(model, saved, run_dir)
    model.eval()
    return model


def whole_weights(task: SupervisedHooks, saved: Mapping[str, Any], model: nn.Module) -> Any:
    """Return a checkpoint's whole state dict, beside a model that has been in use."""
    with contextlib.suppress(frozen.OtherWeights):  # They have been thawed, or merged into.
        return frozen.whole_weights(saved, model)
    return frozen.whole_weights(saved, untrained(task))


def untrained(task: SupervisedHooks) -> nn.Module:
    """Return the model that the run began with, and leave no trace on the task."""
    builder = type(task)(task.config)
    builder.info, builder.run = task.info, task.run
    with seeding.preserved():
        return _built(builder)[0]


def _built(task: SupervisedHooks) -> tuple[nn.Module, set[nn.Module]]:
    """Return the same first model each time, in training mode, as checkpoints have it."""
    seeding.reseed(task.config.seed, "model")
    model = task.build_model()
    return model, start_training(model, task.config.train.keep_eval_modes)


def _load_weights(model: nn.Module, saved: Mapping[str, Any], run_dir: Path | None) -> None:
    try:
        model.load_state_dict(frozen.whole_weights(saved, model))
    except RuntimeError as error:
        message = f"The model's code has changed since {run_dir} was trained, or its keys. {error}"
        raise InputError(message) from None


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter or buffer. Without any, that is the CPU."""
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def start_training(model: nn.Module, keep_all: bool) -> set[nn.Module]:
    """Put a new model in training mode, and return the submodules that stay out of it.

    Those are the parts that `build_model` left in evaluation mode and that have nothing to learn,
    or with `keep_all` all such parts. What the model's own `train()` keeps there is its own affair.
    """
    left = {module for module in model.modules() if not module.training and model.training}
    if not keep_all:
        learning = [each for each in left if any(p.requires_grad for p in each.parameters())]
        left -= {inner for each in learning for inner in each.modules()}
    model.train()
    kept = {module for module in left if module.training}
    _keep_in_eval(model, kept)
    return kept


def _keep_in_eval(model: nn.Module, kept: Collection[nn.Module]) -> None:
    _set_modes([(module, module.training and module not in kept) for module in model.modules()])


def _set_modes(wanted: list[tuple[nn.Module, bool]]) -> None:
    for module, training in wanted:  # parents come first, and each call also sets the children
        if module.training != training:
            module.train(training)


def in_eval(model: nn.Module) -> list[str]:
    """Return the names of the submodules in evaluation mode, which a task's hook may change."""
    return [name for name, module in model.named_modules() if not module.training]


def restore_modes(model: nn.Module, names: Collection[str]) -> None:
    """Put the modules of these names in evaluation mode, and all others in training mode."""
    _set_modes([(module, name not in names) for name, module in model.named_modules()])


@contextlib.contextmanager
def inferring(model: nn.Module, kept: Collection[nn.Module] | None = None) -> Iterator[None]:
    """Evaluate without gradients or TF32, and then return to the mode that the model was in.

    The submodules in `kept` stay in evaluation mode if they are in it. By default, all do.
    """
    was_training = model.training
    kept = {module for module in (model.modules() if kept is None else kept) if not module.training}
    model.eval()
    try:
        with torch.no_grad(), tf32(False):
            yield
    finally:
        if was_training:
            # A hook may release one of them by calling its `train()`, but not by the model's.
            kept = kept if model.training else {module for module in kept if not module.training}
            model.train()
            _keep_in_eval(model, kept)
