"""The optimizers and schedulers that a task builds itself, and the keys that they overrule."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from engine.config import changes
from engine.errors import InputError, listed
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import optimizers
from engine.training.groups import Groups

log = logging.getLogger(__name__)


def build_optimizers(task: SupervisedHooks, model: nn.Module, groups: Groups) -> dict[str, Any]:
    """Return the task's optimizers by name. A single one has the name ""."""
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError("The model has no parameter to train.")
    if groups.penalised(optimizers.sparse_tables(model)):
        raise InputError("Sparse gradients cannot have an l2 penalty. Set sparse=False.")
    if not defines(task, "build_optimizer"):
        return _by_name(optimizers.from_config(model, task.config.optim, groups))

    vars(task)["_groups"] = groups  # for `super().build_optimizer`
    with watching(task, "optim") as read:
        built = _by_name(task.build_optimizer(model))
    place = f"tasks/{task.config.task}: build_optimizer()"
    if not built or not all(isinstance(each, Optimizer) for each in built.values()):
        raise InputError(f"{place} must give an optimizer, or a dict of them. Or rename your own.")
    if any(isinstance(each, LBFGS) for each in built.values()):
        raise InputError(f"{place}: LBFGS needs a closure, which the shared loop does not give.")
    updated = set(optimizers.parameters_of(*built.values()))
    if not updated <= set(model.parameters()):
        raise InputError(
            f"{place} has a parameter that is not the model's. Make it part of the model, so that "
            "it is moved, saved and shared between ranks."
        )
    if left := [n for n, p in model.named_parameters() if p.requires_grad and p not in updated]:
        log.warning(f"{place} leaves out {listed(left)}, which will not learn.")

    # The step applies these with any optimizer.
    read |= {"l2", "match", "frozen", "frozen_epochs"}
    read |= {"exempt_bias_and_norm"} if groups.penalised(updated) else set()
    idle = set_keys(task.config.optim, "optim", read | {"groups"})
    if "groups" not in read:
        for name, group in task.config.optim.groups.items():
            idle += set_keys(group, f"optim.groups.{name}", read - {"weight_decay"})
    warn_of_idle_keys("build_optimizer", idle)
    return built


def _by_name(built: Any) -> dict[str, Any]:
    """A pair such as Muon's inside a task's dict gets dotted names, as in `generator.muon`."""
    return changes.flatten(dict(built)) if isinstance(built, Mapping) else {"": built}


@contextlib.contextmanager
def watching(task: SupervisedHooks, name: str) -> Iterator[set[str]]:
    """Collect the keys of a section that the task reads during the block."""
    config, read = task.config, set[str]()
    section = getattr(config, name)

    def get(watched: object, key: str) -> Any:
        read.update(type(section).model_fields if key == "__dict__" else [key])
        return object.__getattribute__(watched, key)

    kind: Any = type(type(section).__name__, (type(section),), {"__getattribute__": get})
    task.config = config.model_copy(update={name: kind.model_construct(**dict(section))})
    read.clear()
    try:
        yield read
    finally:
        task.config = config


def set_keys(section: Any, prefix: str, read: set[str]) -> list[str]:
    """Return the keys that were not read, though they differ from their defaults."""
    keys = section.model_dump(exclude_defaults=True).keys() - {"name"}
    keys |= {"name"} if getattr(section, "name", "adam") not in ("adam", "constant") else set()
    return [f"{prefix}.{key}" for key in sorted(keys - read)]


def warn_of_idle_keys(hook: str, keys: list[str]) -> None:
    """Report keys that are set and have no effect."""
    if keys:
        log.warning(f"The task's {hook}() does not read {', '.join(keys)}, so that has no effect.")
