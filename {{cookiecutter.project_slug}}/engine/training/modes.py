"""Switching between training and evaluation, through the model's own `train()` and `eval()`."""

import contextlib
import logging
from collections.abc import Collection, Iterator

import torch
from torch import nn

from engine.training.devices.precision import tf32

log = logging.getLogger(__name__)


def start_training(model: nn.Module) -> set[nn.Module]:
    """Put a new model in training mode, and return the submodules that stay out of it.

    Those are the ones that `build_model` left in evaluation mode inside a model that is training.
    One that the model's own `train()` keeps there is not among them: that method decides.
    """
    left = {module for module in model.modules() if not module.training and model.training}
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


def restore(model: nn.Module, names: Collection[str]) -> None:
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


def warn_if_left_in_eval(model: nn.Module, kept: Collection[nn.Module]) -> None:
    """Name the submodules that learn without their dropout or their batch statistics."""
    named: list[str] = []
    for name, module in model.named_modules():
        if module in kept and not name.startswith(tuple(f"{each}." for each in named)):
            learns = any(parameter.requires_grad for parameter in module.parameters())
            kinds = [k for m in module.modules() if m in kept for k in type(m).__mro__]
            if learns and any(map(_depends_on_mode, kinds)):
                named.append(name)
    if named:
        log.warning(
            f"build_model() left {', '.join(named[:8])}{' and more' if named[8:] else ''} in "
            "evaluation mode, so it learns with its dropout off, its norm statistics fixed and any "
            "adapter merged, which then cannot learn. Pretrained models often arrive so. If that "
            "is not meant, call .train() on it there."
        )


def _depends_on_mode(kind: type) -> bool:
    overrides_train = "train" in vars(kind) and kind is not nn.Module
    return overrides_train or "Dropout" in kind.__name__ or "Norm" in kind.__name__
